"""The kernel check, on reports in ptxas's words."""

import json
import subprocess
from pathlib import Path

import pytest

from check_kernels import check, faults_in

CLEAN = """\
ptxas info    : 0 bytes gmem
ptxas info    : Compiling entry function '_Z4downv' for 'sm_90a'
ptxas info    : Function properties for _Z4downv
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 168 registers, used 2 barriers
ptxas info    : Compile time = 75.10 ms
"""
SPILLED = """\
ptxas info    : Function properties for _Z7gate_upv
    40 bytes stack frame, 40 bytes spill stores, 80 bytes spill loads
"""
SERIALISED = (
    "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to "
    "insufficient register resources for the wgmma pipeline in function '_Z4downv'\n"
)
IGNORED = "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored\n"


def test_clean_report_passes() -> None:
    assert faults_in(CLEAN) == []


@pytest.mark.parametrize(
    ("report", "fault"),
    [
        (CLEAN + SPILLED + CLEAN, "_Z7gate_upv spills registers"),
        (SERIALISED + CLEAN, "C7510"),
        (SERIALISED.replace("(C7510) ", "") + CLEAN, "serialized"),
        (CLEAN + IGNORED, "C7508"),
        ("", "-Xptxas -v"),
    ],
)
def test_fault_is_named(report: str, fault: str) -> None:
    (found,) = faults_in(report)
    assert fault in found


def compile_kernel(folder: Path, report: str, status: int = 0) -> subprocess.CompletedProcess[str]:
    """Builds kernel.cu through the launcher, with a compiler that only prints `report`."""
    (folder / "kernel.cu").touch()
    entry = {"directory": str(folder), "file": str(folder / "kernel.cu"), "command": "nvcc -o kernel.o"}
    (folder / "compile_commands.json").write_text(json.dumps([entry]))
    compiler = ["sh", "-c", f'printf %s "$0" >&2; exit {status}', report, "-o", "kernel.o"]
    launcher = str(Path(__file__).with_name("keep_report"))
    return subprocess.run([launcher, *compiler], cwd=folder, capture_output=True, text=True, check=False)


def test_fault_stays_until_its_source_is_recompiled(tmp_path: Path) -> None:
    assert "40 bytes spill stores" in compile_kernel(tmp_path, CLEAN + SPILLED).stderr
    assert len(check(tmp_path, tmp_path)) == 1
    assert compile_kernel(tmp_path, CLEAN).stderr == ""
    assert check(tmp_path, tmp_path) == []


def test_launcher_passes_on_a_failure(tmp_path: Path) -> None:
    result = compile_kernel(tmp_path, "kernel.cu(1): error\n", status=2)
    assert (result.returncode, result.stderr) == (2, "kernel.cu(1): error\n")


def test_source_left_out_of_the_build_fails(tmp_path: Path) -> None:
    compile_kernel(tmp_path, CLEAN)
    (tmp_path / "forgotten.cu").touch()
    assert check(tmp_path, tmp_path) == ["forgotten.cu: was not compiled"]


def test_build_without_kernels_fails(tmp_path: Path) -> None:
    (tmp_path / "compile_commands.json").write_text("[]")
    assert check(tmp_path, tmp_path) == [f"{tmp_path} holds no compiled kernel"]
