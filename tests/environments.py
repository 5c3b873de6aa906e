"""Virtual environments for the checks that need many JAX releases. Needs uv on PATH."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(folder, python, *requirements):
    """The interpreter of the environment in `folder`, after `uv pip install REQUIREMENTS`."""
    interpreter = folder / "bin/python"
    if not interpreter.exists():
        subprocess.run(["uv", "venv", "-q", "--python", python, folder], check=True, timeout=300)
    install = ["uv", "pip", "install", "-q", "--python", interpreter, *requirements]
    subprocess.run(install, check=True, timeout=1200)
    return interpreter
