"""A program that captures some sequences of calls, and prints how many kernels of each may start early."""

import ctypes
import json

import torch

import narrowgauge as ng
from narrowgauge.selftest.driver import driver

PROGRAMMATIC = 1  # CUgraphDependencyType, in the third of an edge's eight bytes


def early_starts(steps):
    for step in steps:
        step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for step in steps:
            step()
        stream, graph = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_void_p()
        status, count = ctypes.c_int(), ctypes.c_size_t(64)
        driver(
            "cuStreamGetCaptureInfo_v2", stream, ctypes.byref(status), None, ctypes.byref(graph), None, None
        )
        sources, targets, edges = ((ctypes.c_uint64 * count.value)() for _ in range(3))
        driver("cuGraphGetEdges_v2", graph, sources, targets, edges, ctypes.byref(count))
    return bytes(edges)[2 : 8 * count.value : 8].count(PROGRAMMATIC)


def main():
    x = torch.randn(1, 512, device="cuda", dtype=torch.bfloat16)
    weights = ng.quantize(torch.randn(512, 512, device="cuda"), ng.PER_BLOCK)
    steps = {
        "ours": lambda: ng.linear(x, weights, options=ng.Options(plan="sm90-gemv")),
        "limited": lambda: ng.linear(x, weights, options=ng.Options(max_sms=8)),
        "foreign": x.neg_,
    }
    sequences = ["foreign ours", "foreign ours ours ours", "ours foreign ours", "limited ours"]
    print(json.dumps({text: early_starts([steps[name] for name in text.split()]) for text in sequences}))


if __name__ == "__main__":
    main()
