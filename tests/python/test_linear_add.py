"""`linear`'s `add` and `out`."""

import pytest
import torch

import narrowgauge as ng
from support.calls import random_values, random_weight
from support.checks import assert_same_bits, refused
from support.exact import assert_rows_within, each_plan, repeatably
from support.memory import Guarded, every_other


@pytest.mark.parametrize("quantize_inputs", [True, False])
@pytest.mark.parametrize(("rows", "n"), [(1, 256), (37, 131), (300, 520)])
def test_add_is_added_under_every_plan_and_may_be_out(device, rows, n, quantize_inputs):
    x, w, add = (
        random_values((rows, 256), device),
        random_weight((n, 256), device),
        random_values((rows, n), device),
    )
    settings = {"quantize_inputs": quantize_inputs}
    expected = ng.linear(x, w, **settings).double() + add
    for options in each_plan(ng.linear, x, w, add=add, **settings):
        out = Guarded(add.shape, add.dtype, device)
        assert ng.linear(x, w, add=add, out=out.tensor, options=options, **settings) is out.tensor
        assert out.intact()
        assert_rows_within(out.tensor, expected, 4e-3, options)
    eager = repeatably(device, lambda: ng.linear(x, w, add=every_other(add), **settings))
    assert_same_bits(ng.linear(x, w, add=add, out=add, **settings), eager)


def test_leading_axes_in_any_layout(device):
    x, module = random_values((2, 3, 128), device), ng.nn.Linear(random_weight((64, 128), device))
    add = random_values((2, 3, 64), device)
    expected = module(x.view(6, 128), add=add.view(6, 64)).view(2, 3, 64)
    assert_same_bits(module(x, add=add), expected)
    for out in (add.clone(), add.transpose(0, 1).contiguous().transpose(0, 1)):
        assert module(x, add=out, out=out) is out
        assert_same_bits(out, expected)
    assert_same_bits(torch.compile(module, fullgraph=True, backend="aot_eager")(x, add=add), expected)
    torch.compiler.reset()
    assert module(x[:, :0], add=add[:, :0]).shape == (2, 0, 64)


def test_refusals(device):
    x, w = random_values((4, 128), device), random_weight((128, 128), device)
    with refused("add", r"\[128\]"):
        ng.linear(x, w, add=x[0])
    with refused("out", "float32"):
        ng.linear(x, w, out=x.float())
    with refused("out", "overlaps"):
        ng.linear(x, w, out=x)
    longer = random_values((5, 128), device)
    with refused("add", "overlaps"):
        ng.linear(x, w, add=longer[1:], out=longer[:4])
