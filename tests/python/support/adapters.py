"""What the tests of compat and of the engines' plug-ins share."""

import functools

import torch

import narrowgauge as ng
from support import reference
from support.calls import quantized, random_values
from support.checks import GEMM_ROW_ERROR, row_errors
from support.streams import captured


def eager_and_replayed(device, work):
    """Yields what `work` returns when it is called, and on a GPU again after it has run as a CUDA graph."""
    yield work()
    if device.type == "cuda":
        results = []
        replay = captured(device, lambda: results.append(work()))
        replay()
        yield results[-1]


def watch_options(monkeypatch, *functions):
    """The list that gets the options of each call of these (module, name) functions, which still run."""
    seen = []

    def watched(call, *args, **kwargs):
        seen.append(kwargs["options"])
        return call(*args, **kwargs)

    for module, name in functions:
        monkeypatch.setattr(module, name, functools.partial(watched, getattr(module, name)))
    return seen


def random_activations(shape, device, block=ng.PER_GROUP):
    return quantized(random_values(shape, device), block)


def values_of(q):
    return reference.dequantize(q.data, q.scale, q.block)


def pair(q):
    return q.data, q.scale


def assert_product(out, expected):
    assert out.shape == expected.shape
    assert row_errors(out, expected).max() <= GEMM_ROW_ERROR


def interleaved(scale):
    """SGLang's W4A8 scales: with runs of p groups, (n, g) moves to (g // p, n p + g % p)."""
    experts, rows, groups = scale.shape
    run = 1 if groups % 4 else 4
    moved = scale.new_empty(experts, groups // run, rows * run, dtype=torch.bfloat16)
    for group in range(groups):
        moved[:, group // run, group % run :: run] = scale[:, :, group]
    return moved
