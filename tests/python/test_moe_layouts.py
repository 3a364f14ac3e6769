"""Promise 6: strides are honoured, offsets are 64-bit, and `out` may be `x` or `add`."""

import pytest
import torch

import narrowgauge as ng
from support.calls import BLOCKS, quantized, random_call, unit_call
from support.checks import (
    assert_accurate,
    assert_accurate_under_every_plan,
    assert_rows_equal,
    assert_rows_under_every_plan,
    assert_same_bits,
)
from support.memory import (
    bits,
    column_major,
    laid_out,
    misaligned,
    padded,
    relocated,
    sliced,
    surroundings_are_poison,
    unchanged,
)

small_and_large_batches = pytest.mark.parametrize("tokens", [5, 300])


@small_and_large_batches
@pytest.mark.parametrize(
    "layout", [pytest.param(padded, marks=pytest.mark.sanitize), misaligned, column_major]
)
@pytest.mark.parametrize(
    ("scheme", "block"),
    [("block", None), ("block", ng.PER_GROUP), ("row", None), ("int4g64", ng.PER_ROW), ("mxfp4", None)],
    ids=str,
)
def test_views_into_poison(device, scheme, block, layout, tokens):
    call = random_call(device, tokens=tokens, scheme=scheme)
    call = call.but(add=torch.randn_like(call.x), expert_map=torch.randperm(6, device=device))
    if block is not None:
        call = call.but(x=quantized(call.x, block))
    expected = call.expected()
    for plan, forced in call.with_layouts(layout).under_every_plan():
        out = layout(call.poisoned_out())
        assert forced.run(out) is out
        assert_accurate(out, expected, plan)
        assert surroundings_are_poison(out), f"plan {plan!r} wrote between the rows of out"


@small_and_large_batches
def test_broadcast_inputs(device, tokens):
    call = random_call(device, tokens=tokens)
    shared = {"x": call.x, "weights": call.weights, "ids": call.ids, "add": torch.randn_like(call.x)}
    for name, tensor in shared.items():
        assert_accurate_under_every_plan(call.but(**{name: tensor[:1].expand_as(tensor)}))


@pytest.mark.parametrize("scheme", ["block", "row", "int4", "mxfp4"])
def test_broadcast_scales(device, scheme):
    call = random_call(device, scheme=scheme)
    gate_up, x = call.experts.gate_up, quantized(call.x, BLOCKS["group"])
    gate_up = laid_out(gate_up, unchanged, lambda scale: scale[:1, :, :1].expand_as(scale))
    x = ng.QTensor(x.data, x.scale[:1].expand_as(x.scale), x.block)
    assert_accurate_under_every_plan(call.but(x=x).with_experts(gate_up=gate_up))


@small_and_large_batches
@pytest.mark.parametrize("scheme", ["block", "tensor", "int4"])
def test_every_other_expert_of_a_larger_layer(device, scheme, tokens):
    call = random_call(device, tokens=tokens, experts=12, scheme=scheme)
    gate_up, down = (sliced(w, slice(1, None, 2)) for w in (call.experts.gate_up, call.experts.down))
    assert_accurate_under_every_plan(call.but(ids=call.ids // 2).with_experts(gate_up=gate_up, down=down))


@small_and_large_batches
@pytest.mark.parametrize("hidden", [272, 2064])
@pytest.mark.parametrize("aliases", [("x",), ("add",), ("x", "add")], ids="+".join)
def test_out_may_be_x_or_add(device, aliases, hidden, tokens):
    call = random_call(device, tokens=tokens, hidden=hidden, intermediate=48)
    call = call.but(add=call.x if len(aliases) == 2 else torch.randn_like(call.x))
    for plan, forced in call.under_every_plan():
        out = getattr(call, aliases[0]).clone()
        forced.but(**dict.fromkeys(aliases, out)).run(out)
        assert_same_bits(out, forced.run(), plan)


@pytest.mark.parametrize("layout", [padded, column_major])
def test_out_may_be_a_strided_x(device, layout):
    call = random_call(device)
    x = layout(call.x)
    call.but(x=x, add=x).run(x)
    assert_accurate(x, call.but(add=call.x).expected())
    assert surroundings_are_poison(x)


@small_and_large_batches
def test_inputs_are_left_alone(device, tokens):
    call = random_call(device, tokens=tokens)
    call = call.but(add=torch.randn_like(call.x), expert_map=torch.randperm(6, device=device))
    gate_up, down = call.experts.gate_up, call.experts.down
    inputs = [call.x, call.weights, call.ids, call.add, call.expert_map]
    inputs += [gate_up.data, gate_up.scale, down.data, down.scale]
    before = [tensor.clone() for tensor in inputs]
    for plan, forced in call.under_every_plan():
        forced.run()
        for tensor, copy in zip(inputs, before, strict=True):
            assert_same_bits(tensor, copy, plan)


@pytest.mark.parametrize("bytes_apart", [2**30, 2**31])
@pytest.mark.parametrize("argument", ["x", "add", "out"])
def test_rows_past_2_31(device, argument, bytes_apart):
    call = unit_call(device, repeat=3)
    factors = torch.tensor([[1], [2], [3]], dtype=torch.bfloat16, device=device)
    tensors = {"x": call.x * factors, "add": call.x * factors, "out": call.poisoned_out()}
    tensors[argument] = relocated(tensors[argument], (bytes_apart // 2, 1))
    out = tensors.pop("out")
    for plan, forced in call.but(**tensors).under_every_plan():
        bits(out).fill_(-1)
        assert_rows_equal(forced.run(out), [1.5 + 1, 6 + 2, 13.5 + 3], plan)


@pytest.mark.parametrize("name", ["gate_up", "down"])
def test_experts_past_2_32(device, name):
    call = unit_call(device, [[0, 1], [2, 3]])
    weight = getattr(call.experts, name)
    far_apart = ng.QTensor(relocated(weight.data, (3 * 2**29, 128, 1)), weight.scale, weight.block)
    bits(far_apart.data)[3] = 0x40  # 2.0, so that an offset which wraps to another expert shows
    last = 4 * (4 if name == "gate_up" else 2)
    assert_rows_under_every_plan(call.with_experts(**{name: far_apart}), [1.5, (3 + last) / 2])
