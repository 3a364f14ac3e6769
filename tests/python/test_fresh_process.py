"""Promise 7: a new process serves at once, with no compiler, no warm-up and no file written."""

import os
import subprocess
import sys

import pytest

SERVE = """
import sys, time
import torch
import narrowgauge as ng
from support.calls import unit_call
from support.gemms import random_gemm

def refuse_to_start_programs(event, args):
    assert event not in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"), (event, args)

device = torch.device(sys.argv[1])
call = unit_call(device, repeat=300, hidden=256, intermediate=192)
gemms = [random_gemm(device, "linear", pair, 300, 192, 256, data="ones") for pair in ("group_block", "row_int4")]
sys.addaudithook(refuse_to_start_programs)
assert (call.rows(0, 1).run() == 1.5).all()
for tokens in range(2, 301, int(sys.argv[2])):
    start = time.process_time()
    assert (call.rows(0, tokens).run().cpu() == 1.5).all(), tokens
    assert all((ng.linear(gemm.a[:tokens], gemm.b).cpu() == 256).all() for gemm in gemms), tokens
    assert time.process_time() - start < 1, f"the first call with {tokens} tokens paused"
print("served")
"""


@pytest.mark.whole_gpu("its processes have streams of their own")
def test_processes_start_together_with_no_compiler_and_a_read_only_home(device, tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("LD_", "CUDA_VISIBLE", "NVIDIA_", "NARROWGAUGE_BACKEND"))
    }
    environment |= dict.fromkeys(["HOME", "TMPDIR", "PATH"], str(home))
    environment |= {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "PYTHONDONTWRITEBYTECODE": "1",
        "OMP_NUM_THREADS": "1",
        "CUDA_DISABLE_PTX_JIT": "1",
        "CUDA_CACHE_DISABLE": "1",
    }
    # One process tries every batch size. Each GPU context takes seconds to make, so fewer start there.
    steps = [1] + [50] * (7 if device.type == "cpu" else 1)
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SERVE, device.type, str(step)],
            env=environment,
            cwd=home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for step in steps
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == 0 and "served" in output, output
    # Root may write to a read-only folder, so look as well.
    assert [path for path in home.rglob("*") if path.is_file()] == []


ON_A_NEW_THREAD = """
import os, threading
import torch
import narrowgauge as ng

torch.set_num_threads(1)
x, w = torch.randn(64, 512).bfloat16(), ng.quantize(torch.randn(256, 512), ng.PER_BLOCK)

def count_new_threads():
    before = len(os.listdir("/proc/self/task"))
    ng.linear(x, w)
    print(len(os.listdir("/proc/self/task")) - before)

threading.Thread(target=count_new_threads).start()
"""


def test_torchs_number_of_threads_holds_on_a_new_thread():
    environment = os.environ | {"OMP_NUM_THREADS": "4", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.check_output([sys.executable, "-c", ON_A_NEW_THREAD], env=environment, text=True) == "0\n"
    )
