"""The project's checks. `nox --list` shows them; a bare `nox` runs those of CI."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests", "older", "differential", "wheel"]

ROOT = Path(__file__).parent.resolve()
LEGACY = "0.7.2"
EXAMPLE = str(ROOT / "examples/legacy_classifier.py")
LIBRARIES = {
    "0.10.2": "flax==0.11.2 optax==0.2.6 brax==0.13.0 mujoco==3.3.6 mujoco-mjx==3.3.6 "
    "numpyro==0.19.0 orbax-checkpoint==0.11.25 numpy==2.3.5",
    "0.12.1": "flax==0.12.12 optax==0.2.9 brax==0.14.2 numpyro==0.22.0 orbax-checkpoint==0.12.13",
}


def python(minor: int) -> str:
    """Python 3.minor from PATH or pyenv; failing that, this one if it is newer."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for path in [shutil.which(f"python3.{minor}"), *pyenv.glob(f"versions/3.{minor}.*/bin/python")]:
        # A pyenv shim is on PATH even when it cannot run.
        if path and subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return str(path)
    return sys.executable if sys.version_info >= (3, minor) else f"3.{minor}"


def on_jax(*versions: str, minor: int | None = None):
    def interpreter(version: str) -> str:
        return python(minor or (12 if version in ("0.11.2", "0.12.1") else 11))

    cases = [nox.param(interpreter(version), version, id=version) for version in versions]
    return nox.parametrize("python,jax", cases)


def install(session: nox.Session, jax: str, *more: str) -> None:
    session.install("-e", ".[test]", f"jax=={jax}", *more)


def legacy_python(session: nox.Session) -> str:
    """An interpreter with the legacy engine, beside the session's own."""
    folder = session.cache_dir / f"jax-{LEGACY}"
    interpreter = folder / "bin/python"
    if not interpreter.exists():
        session.run("python", "-m", "venv", str(folder))
    wanted = "-e", ".", f"jax=={LEGACY}"
    session.run(str(interpreter), "-m", "pip", "install", "-q", *wanted, external=True)
    return str(interpreter.absolute())


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all the code."""
    session.install("ruff==0.17.8")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session(python=python(12))
def types(session: nox.Session) -> None:
    """Run mypy on the package."""
    install(session, "0.12.1", "mypy==2.5.0")
    session.run("mypy")


@nox.session
@on_jax("0.10.2", "0.12.1")
def tests(session: nox.Session, jax: str) -> None:
    """Run the whole suite."""
    install(session, jax)
    session.run("python", "-m", "pytest", "-q", "-n", "2", *session.posargs)


@nox.session
@on_jax("0.4.38", LEGACY, "0.9.2", "0.11.2")
def older(session: nox.Session, jax: str) -> None:
    """Run a short suite. On 0.7.2 it checks the conformance answers against the legacy engine."""
    install(session, jax)
    paths = ["tests/helpers", "tests/install", "tests/baseline/test_recording.py"]
    paths += ["tests/conformance"] * (jax != "0.4.38")
    if jax == "0.11.2":  # Releases on both sides get the whole suite; this one has its own fault.
        paths = ["tests/conformance/test_arguments.py", "tests/engine/test_combining.py"]
    session.run("python", "-m", "pytest", "-q", "-n", "2", *paths, *session.posargs)


@nox.session
@on_jax("0.10.2", "0.12.1")
def differential(session: nox.Session, jax: str) -> None:
    """Compare the example and random programs with the legacy engine (`-- --count 5000`)."""
    install(session, jax)
    legacy = legacy_python(session)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = "--cpu-devices", "8", f"{scratch}/baseline", EXAMPLE
        session.run(legacy, "-m", "pmap_compat", "record", *arguments, external=True)
        session.run("pmap-compat", "compare", *arguments)
        compare = "python", "-m", "tests.differential.compare", "--legacy", legacy
        for devices in ("8", "3"):
            options = "--legacy-log", f"{scratch}/answers", "--devices", devices, "--count", "30"
            session.run(*compare, *options, *session.posargs)


@nox.session
def wheel(session: nox.Session) -> None:
    """Run the example outside the checkout, from a built wheel and from a git install."""
    with tempfile.TemporaryDirectory() as scratch:
        session.run("python", "-m", "pip", "wheel", "-q", "--no-deps", "-w", scratch, ".")
        script = shutil.copy(EXAMPLE, scratch)
        (built,) = Path(scratch).glob("*.whl")
        for source in (str(built), f"git+{ROOT.as_uri()}"):
            session.run("python", "-m", "pip", "uninstall", "-qy", "pmap-compat")
            session.install(source)
            with session.chdir(scratch):
                session.run("pmap-compat", "run", "--cpu-devices", "8", script)
                session.run("pmap-compat", "rule", "PM001", silent=True)
                typed = "import pkgutil; pkgutil.get_data('pmap_compat', 'py.typed')"
                session.run("python", "-c", typed)


@nox.session
@on_jax(*LIBRARIES, minor=12)
def libraries(session: nox.Session, jax: str) -> None:
    """Run short legacy programs on real Flax, Brax, NumPyro and Orbax releases."""
    install(session, jax, *LIBRARIES[jax].split())
    options = "--pmap-compat", "--pmap-aliases", "--pmap-cpu-devices=8"
    session.run("python", "-m", "pytest", "-q", *options, "tests/libraries/programs.py")


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz the notebook handling, the edits and the baseline reader at length."""
    session.install("-e", ".[test]")
    env = {"PMAP_COMPAT_FUZZ": "30000", "PMAP_COMPAT_FUZZ_CASES": "30000"}
    paths = "tests/lint/test_fuzz.py", "tests/baseline/test_fuzz.py"
    session.run("python", "-m", "pytest", "-q", *paths, env=env)


@nox.session
@on_jax("0.10.2", "0.12.1")
def benchmark(session: nox.Session, jax: str) -> None:
    """Measure speed, memory, growth and several processes; results go to build/benchmarks."""
    install(session, jax, "matplotlib")
    options = "--legacy", legacy_python(session), "--out", "build/benchmarks", *session.posargs
    session.run("python", "-m", "benchmarks.speed", *options)
    for module in ("memory", "growth", "processes"):
        session.run("python", "-m", f"benchmarks.{module}")
