"""Usage: tests/engines/run.py [sglang | vllm][==VERSION] [PYTEST_ARGUMENTS...]

Installs each engine, once, into an environment of its own in build-engines/, and runs its tests there.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[2]
VERSIONS = {"sglang": "0.5.23", "vllm": "0.35.0"}


def install(python: Path, requirement: str) -> None:
    venv.create(python.parents[1], symlinks=True, with_pip=True, clear=True)
    if shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", str(python)]
    else:
        installer = [str(python), "-m", "pip", "install", "--no-compile"]
    subprocess.run([*installer, requirement, "pytest"], check=True)


def link_checkout(packages: Path) -> None:
    """What an editable install would leave, without building the library a second time."""
    (packages / "narrowgauge.pth").write_text(f"{ROOT / 'python'}\n{ROOT / 'tests/python'}\n")
    record = packages / "narrowgauge-0.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: narrowgauge\nVersion: 0\n")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (record / "entry_points.txt").write_text("\n".join(lines))


def test(requirement: str, arguments: list[str]) -> int:
    engine, _, version = requirement.partition("==")
    version = version or VERSIONS[engine]
    folder = ROOT / "build-engines" / f"{engine}-{version}"
    python, stamp = folder / "bin/python", folder / "installed"
    if not stamp.exists():
        install(python, f"{engine}=={version}")
        stamp.touch()
    link_checkout(Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)})))
    tests = sorted(Path(__file__).parent.glob(f"test_{engine}*.py"))
    return subprocess.call([python, "-m", "pytest", "-p", "no:cacheprovider", *tests, *arguments], cwd=ROOT)


def main(arguments: list[str]) -> int:
    if arguments and arguments[0].partition("==")[0] in VERSIONS:
        return test(arguments[0], arguments[1:])
    return max([test(engine, arguments) for engine in VERSIONS])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
