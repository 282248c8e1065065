"""Tasks for developers. They run in the current environment, after ``pip install -e ".[dev]"``."""

import os
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "docs", "tests"]


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the import contract."""
    session.run(sys.executable, "-m", "ruff", "check")
    session.run(sys.executable, "-m", "ruff", "format", "--check")
    session.run(sys.executable, "-m", "mypy")
    session.run(sys.executable, "-c", "from importlinter.cli import lint_imports_command as main; main()")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site in build/docs. A broken link between pages is an error."""
    session.run(sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "docs", "build/docs")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests and the example notebooks. Arguments after ``--`` go to pytest."""
    session.run(
        sys.executable, "-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *session.posargs
    )


@nox.session
def bench(session: nox.Session) -> None:
    """Measure vegseg beside its peers. Arguments after ``--`` choose the benchmarks."""
    pip_install = ("-m", "pip", "install", "--quiet")
    session.run(sys.executable, *pip_install, "monai", "nvidia-ml-py", "pylandstats", "torchgeo")
    # orthority needs an older OpenCV, which would replace vegseg's, so it gets an environment of its own.
    scripts = Path(".nox/orthority/bin").absolute()
    session.run(sys.executable, "-m", "venv", scripts.parent)
    session.run(scripts / "python", *pip_install, "orthority")
    path = os.pathsep.join([os.environ["PATH"], str(scripts)])
    session.run(sys.executable, "tests/benchmarks/run.py", *session.posargs, env={"PATH": path})
