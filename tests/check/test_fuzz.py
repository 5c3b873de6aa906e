import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(os.name != "posix", reason="the caps on time and memory need POSIX")
def test_random_modules_and_notebooks():
    count = int(os.environ.get("PMAP_COMPAT_FUZZ", 300))
    worker = subprocess.run(
        [sys.executable, "-m", "tests.check.fuzz", "0", str(count)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=60 + count,
    )
    assert worker.stdout == f"{count} programs\n", worker.stderr
