"""Prepares .venv with the named dependency groups of pyproject.toml, and makes the checkout importable there.

Only missing packages are installed, so no network is needed where everything is present. If the Python that
runs this has a recent enough torch, .venv sees that Python's packages too.
"""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

try:
    import tomllib
except ImportError:
    sys.exit("error: a checkout needs Python 3.11 or later; name one with `make PYTHON=...`")

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
GROUPS: dict[str, list[str]] = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
PROGRAMS = ("cmake", "ninja")  # any copy on PATH will do

LAUNCHER = """#!/bin/sh
exec "$(dirname "$0")/python" -m narrowgauge "$@"
"""


def release(text: str) -> tuple[int, ...]:
    found = re.search(r"\d+(\.\d+)*", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def is_installed(requirement: str) -> bool:
    name, _, minimum = requirement.partition(">=")
    if name in PROGRAMS:
        program = shutil.which(name, path=f"{VENV_PYTHON.parent}:{os.environ['PATH']}")
        if program is None:
            return False
        version = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
        return bool(version) and release(version) >= release(minimum)
    try:
        return release(importlib.metadata.version(name)) >= release(minimum)
    except importlib.metadata.PackageNotFoundError:
        return False


def share_packages() -> None:
    """Lets .venv see this Python's packages, if they hold a torch that .venv would otherwise download."""
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(VENV)}))
    torch = next(requirement for requirement in GROUPS["build"] if requirement.startswith("torch"))
    if packages.exists() and not (packages / "torch").exists() and is_installed(torch):
        # --system-site-packages would skip them if this Python is itself a virtual environment.
        folders = [*site.getsitepackages(), site.getusersitepackages()]
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in sys.path if folder in folders]
        (packages / "outer-packages.pth").write_text("".join(lines))


def link_checkout() -> None:
    # Sorts before outer-packages.pth, so the checkout wins over an installed narrowgauge.
    (Path(sysconfig.get_path("purelib")) / "narrowgauge.pth").write_text(f"{ROOT / 'python'}\n")
    launcher = VENV_PYTHON.with_name("narrowgauge")
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)


def pip_install(requirements: list[str]) -> bool:
    pip = [sys.executable, "-m", "pip"]
    if importlib.util.find_spec("pip") is None and subprocess.call([sys.executable, "-m", "ensurepip"]) != 0:
        return False
    options = [
        "--disable-pip-version-check",
        "--retries=2",
        f"--constraint={ROOT / 'scripts/constraints.txt'}",
    ]
    return subprocess.call([*pip, "install", *options, *requirements]) == 0


def install(group: str) -> None:
    missing = [requirement for requirement in GROUPS[group] if not is_installed(requirement)]
    if not missing or pip_install(missing):
        return
    problem = f"could not install {', '.join(missing)}"
    if group == "build":
        sys.exit(f"error: {problem}")
    print(f"warning: {problem}; carrying on without", file=sys.stderr)


def main(groups: list[str]) -> None:
    if Path(sys.prefix).resolve() != VENV.resolve():
        if not VENV_PYTHON.exists():
            print(f"Creating {VENV}", flush=True)
            venv.create(VENV, symlinks=True)
        share_packages()
        os.execv(VENV_PYTHON, [str(VENV_PYTHON), __file__, *groups])
    for group in groups:
        install(group)
    link_checkout()


if __name__ == "__main__":
    main(sys.argv[1:])
