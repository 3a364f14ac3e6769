"""Calls that wait behind a long kernel, as behind a collective. A matmul on another stream must finish meanwhile."""

import functools
import time
from collections.abc import Callable

import torch

import narrowgauge as ng
from narrowgauge.selftest.driver import has_pdl
from narrowgauge.selftest.gemms import random_gemm
from narrowgauge.selftest.layers import random_call
from narrowgauge.selftest.rival import holding_sms
from narrowgauge.selftest.streams import new_stream, synchronize
from narrowgauge.selftest.trial import Trial

ENVIRONMENT = {"NARROWGAUGE_EARLY_START": "0"}

_SIDE = 4096  # of the matmul, which then wants every SM
_HIDDEN = 2048


def run(trial: Trial) -> str | None:
    device = trial.device
    if not has_pdl(device):
        return None
    square = torch.randn(_SIDE, _SIDE, device=device, dtype=torch.bfloat16)
    calls = [
        *(random_call(device, tokens=tokens, hidden=_HIDDEN, intermediate=256) for tokens in (1, 64, 640)),
        *(random_gemm(device, "dense", "group_block", rows, _SIDE, 1024) for rows in (1, 1024)),
    ]
    works: dict[str, Callable[[], object]] = {str(call): call.run for call in calls}
    works["quantize"] = functools.partial(ng.quantize, square, ng.PER_GROUP)
    own, other = new_stream(device), new_stream(device)

    def matmul_seconds() -> float:
        start = time.perf_counter()
        with other:
            torch.mm(square, square)
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - start

    synchronize(device)
    matmul_seconds()
    delays = []
    with own:
        for name, work in works.items():
            trial.subject = name
            work()  # a first allocation may wait for the whole device
            with holding_sms(1, ahead=True) as still_held:
                alone = min(matmul_seconds() for _ in range(3))
                work()
                delays.append(min(matmul_seconds() for _ in range(3)) - alone)
                if not still_held():
                    return f"{name}\n    held up a matmul on another stream while it waited for its own"
            trial.runs += 1
    trial.notes.append(
        f"a waiting call delayed another stream's matmul by {1e3 * max(0, *delays):.3f} ms at most"
    )
    return None
