"""`Experts` holds a checkpoint's tensors as they are, and `shard` splits them without changing a value."""

import dataclasses
import math

import pytest
import torch

import narrowgauge as ng
from support.calls import SCHEMES, random_call, random_experts, random_weight, static_scales, unit_call
from support.checks import (
    assert_accurate_under_every_plan,
    assert_rows_under_every_plan,
    assert_same_bits,
    refused,
)
from support.memory import bits, tensors_in


def test_it_holds_the_tensors_themselves_and_is_frozen():
    gate_up, down = random_weight((2, 32, 48), "cpu"), random_weight((2, 48, 16), "cpu")
    experts = ng.Experts(gate_up, down)
    assert experts.gate_up is gate_up and experts.down is down
    assert (experts.activation, experts.limit, experts.input_scales) == ("silu", None, (None, None))
    with pytest.raises(dataclasses.FrozenInstanceError):
        experts.limit = 7.0


@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_can_be_moved_between_slots_in_place(device, scheme):
    call = unit_call(device, scheme=scheme)
    assert_rows_under_every_plan(call, 1.5)
    for tensor in tensors_in(call.experts.down):
        bits(tensor)[0] = bits(tensor)[3]
    bits(call.experts.down.data)[1] = 0
    assert_rows_under_every_plan(call, 2)


@pytest.mark.parametrize("values", [[256, 640], [64, 64, 128, 128, 256, 256]], ids=["192-wide", "64-wide"])
def test_shards_that_cut_a_scale_block(device, values):
    call = unit_call(device, [[0, 0]], intermediate=384)
    call.experts.down.scale[:] = torch.tensor([1, 2, 4], device=device) / 256
    for rank, value in enumerate(values):
        assert_rows_under_every_plan(call.but(experts=call.experts.shard(rank, len(values))), value)


@pytest.mark.parametrize(
    ("scheme", "intermediate", "world"),
    [
        *(("block", *split) for split in [(256, 1), (256, 2), (768, 4), (1408, 2), (144, 3), (320, 8)]),
        *((scheme, *split) for scheme in ("row", "tensor") for split in [(256, 2), (144, 3), (144, 6)]),
        ("row_tensor", 48, 16),
        ("tensor_row", 320, 2),
        *(("int4", *split) for split in [(256, 2), (384, 2), (384, 6), (128, 16)]),
        *(("int4g64", *split) for split in [(384, 2), (192, 2), (192, 64)]),
        *((scheme, 288, 2) for scheme in ("int4g32", "mxfp4", "mxfp8_mxfp8b32")),
    ],
)
def test_shards_add_up_to_the_layer(device, scheme, intermediate, world):
    # With a static scale, the hidden activations round alike however they are grouped, so the sum is exact.
    call = random_call(device, experts=3, intermediate=intermediate, scheme=scheme)
    call = call.with_experts(activation="gelu", limit=2.0, input_scales=static_scales(device, 0.02, 0.01))
    shards = [call.but(experts=call.experts.shard(rank, world)) for rank in range(world)]
    torch.testing.assert_close(
        sum(shard.expected() for shard in shards), call.expected(), rtol=1e-9, atol=1e-9
    )
    whole_blocks = max(call.experts.down.block[1], 16)
    assert all(shard.experts.down.shape[2] % whole_blocks == 0 for shard in shards)
    assert_accurate_under_every_plan(shards[-1])


def test_a_shard_is_padded_only_to_the_blocks_that_it_touches():
    experts = random_experts("cpu", 1, 16, 1536)
    assert [experts.shard(rank, 8).down.shape[2] for rank in range(8)] == [256] * 8
    assert experts.shard(1, 4).down.shape[2] == 384
    for scheme, width in [("int4", 256), ("int4g64", 192), ("row", 192), ("tensor", 192), ("mxfp4", 192)]:
        experts = random_experts("cpu", 1, 128, 1536, scheme)
        assert [experts.shard(rank, 8).down.shape[2] for rank in range(8)] == [width] * 8, scheme


def test_a_shard_of_packed_experts(device):
    call = random_call(device, intermediate=384, scheme="int4")
    gate_up, down = (ng.pack_int4(w.data, w.scale) for w in (call.experts.gate_up, call.experts.down))
    shard = call.with_experts(gate_up=gate_up, down=down).experts.shard(1, 2)
    assert_same_bits(call.but(experts=shard).run(), call.but(experts=call.experts.shard(1, 2)).run())


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_shard_is_a_copy(scheme, world):
    experts = random_experts("cpu", 2, 128, 256, scheme)
    shard = experts.shard(0, world)
    for whole, part in [(experts.gate_up, shard.gate_up), (experts.down, shard.down)]:
        assert part.data.untyped_storage().data_ptr() != whole.data.untyped_storage().data_ptr()
        assert part.scale.untyped_storage().data_ptr() != whole.scale.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    ("argument", "value", "rank", "world"),
    [
        ("rank", "2", 2, 2),
        ("rank", "-1", -1, 2),
        ("world", "0", 0, 0),
        ("world", "3", 0, 3),
        ("rank", "0.5", 0.5, 2),
    ],
)
def test_shard_refusals(argument, value, rank, world):
    with refused(argument, value):
        random_experts("cpu", 1, 16, 256).shard(rank, world)


@pytest.mark.parametrize(
    "scheme",
    [
        "block_row",
        "tensor_block",
        "int4_block",
        "row_int4",
        "int4_int4g64",
        "mxfp4_int4g32",
        "mxfp8_row",
        "group",
        "band",
        "slab",
    ],
)
def test_weights_of_different_kinds_or_in_other_blocks_are_refused(scheme):
    with refused("(gate_up|down)", "block|format"):
        random_experts("cpu", 2, 256, 256, scheme)


def weight(*shape, device="cpu"):
    return random_weight(shape, "cpu").to(device)


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("gate_up", "Tensor", {"gate_up": torch.ones(2, 32, 48)}),
        ("gate_up", "32, 48", {"gate_up": weight(32, 48)}),
        ("gate_up", "3, 32, 48", {"gate_up": weight(3, 32, 48)}),
        ("gate_up", "2, 16, 48", {"gate_up": weight(2, 16, 48)}),
        ("down", "2, 16, 48", {"down": weight(2, 16, 48)}),
        ("down", "meta", {"down": weight(2, 48, 16, device="meta")}),
        ("H", "40", {"gate_up": weight(2, 32, 40), "down": weight(2, 40, 16)}),
        ("I", "24", {"gate_up": weight(2, 48, 48), "down": weight(2, 48, 24)}),
        ("activation", "relu", {"activation": "relu"}),
        ("limit", "0", {"limit": 0.0}),
        ("limit", "-7", {"limit": -7.0}),
        ("limit", "nan", {"limit": math.nan}),
        ("input_scales", "None", {"input_scales": (None,)}),
        ("input_scales", r"\[2, 1\]", {"input_scales": (torch.ones(2, 1), None)}),
        ("input_scales", "float64", {"input_scales": (None, torch.ones(1).double())}),
        ("input_scales", "meta", {"input_scales": (torch.ones(1, device="meta"), None)}),
    ],
)
def test_refusals(argument, value, change):
    with refused(argument, value):
        ng.Experts(**{"gate_up": weight(2, 32, 48), "down": weight(2, 48, 16)} | change)
