"""Fails if a CUDA source was not compiled, if a kernel spills registers, or if ptxas serialised its wgmma.

Reads the reports that scripts/keep_report left beside the objects of a build folder.
"""

import argparse
import json
import re
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

FUNCTION = re.compile(r"Function properties for (\S+)")
SPILLS = re.compile(r"(\d+) bytes spill stores, (\d+) bytes spill loads")
SERIALISED = re.compile(r"\bC75\d\d\b|wgmma.*seriali[sz]ed")
REGISTERS = re.compile(r"Used (\d+) registers")


def faults_in(report: str) -> list[str]:
    if "ptxas info" not in report:
        return ["has no ptxas report; it must be compiled with -Xptxas -v"]
    faults = []
    function = "a function"
    for line in report.splitlines():
        if named := FUNCTION.search(line):
            function = named[1]
        if (spills := SPILLS.search(line)) and (int(spills[1]) or int(spills[2])):
            faults.append(f"{function} spills registers: {spills[0]}")
        if SERIALISED.search(line):
            faults.append(line.strip())
    return faults


def compiled_reports(build: Path) -> dict[Path, str]:
    """Each CUDA source of the build, with what the compiler said about it."""
    reports: dict[Path, str] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.suffix == ".cu":
            command = shlex.split(entry["command"])
            report = Path(entry["directory"], command[command.index("-o") + 1] + ".report")
            if report.exists():
                reports[source] = reports.get(source, "") + report.read_text()
    return reports


def check(build: Path, sources: Path) -> list[str]:
    reports = compiled_reports(build)
    faults = []
    for source in sorted(sources.resolve().rglob("*.cu")):
        name = source.relative_to(sources.resolve())
        if source not in reports:
            faults.append(f"{name}: was not compiled")
            continue
        faults += [f"{name}: {fault}" for fault in faults_in(reports[source])]
        if registers := [int(count) for count in REGISTERS.findall(reports[source])]:
            print(f"{name}: {len(registers)} kernels, at most {max(registers)} registers")
    if not any(REGISTERS.search(report) for report in reports.values()):
        faults.append(f"{build} holds no compiled kernel")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder that `make build` has brought up to date")
    faults = check(parser.parse_args().build, ROOT / "src")
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
