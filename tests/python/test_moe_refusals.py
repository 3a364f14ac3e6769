"""Promise 9: bad input is refused by name and value, before anything is written."""

import pytest
import torch

import narrowgauge as ng
from support.calls import quantized, random_experts, unit_call
from support.checks import assert_rows_equal, assert_same_bits, refused
from support.memory import column_major, framed, is_poison, laid_out, misaligned


def arguments_of(call):
    return dict(zip(["x", "experts", "weights", "ids"], call.args, strict=True))


def relaid_weight(name, layout):
    return lambda c: {"experts": c.with_experts(**{name: laid_out(getattr(c.experts, name), layout)}).experts}


# Each change is to a call with T = 3, top_k = 2 and H = I = 128.
@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("x", "None", lambda c: {"x": None}),
        ("x", "float32", lambda c: {"x": c.x.float()}),
        ("x", "e4m3", lambda c: {"x": quantized(c.x, ng.PER_ROW).data}),
        ("x", "112", lambda c: {"x": c.x[:, :112]}),
        ("x", "rank 1", lambda c: {"x": c.x[0]}),
        ("x", "rank 3", lambda c: {"x": c.x[None]}),
        ("x", "block", lambda c: {"x": quantized(c.x, (1, 1))}),
        ("experts", "tuple", lambda c: {"experts": (c.experts.gate_up, c.experts.down)}),
        ("experts", "1025", lambda c: {"experts": random_experts(c.device, 1025, 128, 16)}),
        ("gate_up", "stride|contiguous", relaid_weight("gate_up", column_major)),
        ("gate_up", "16", relaid_weight("gate_up", misaligned)),
        ("down", "stride|contiguous", relaid_weight("down", column_major)),
        ("down", "16", relaid_weight("down", lambda data: framed(data, 8))),
        ("weights", "list", lambda c: {"weights": [[0.5, 0.5]] * 3}),
        ("weights", "float64", lambda c: {"weights": c.weights.double()}),
        ("weights", "int32", lambda c: {"weights": c.ids}),
        ("weights", "3, 1", lambda c: {"weights": c.weights[:, :1]}),
        ("weights", "2, 2", lambda c: {"weights": c.weights[:2]}),
        ("ids", "float32", lambda c: {"ids": c.ids.float()}),
        ("ids", "int16", lambda c: {"ids": c.ids.short()}),
        ("ids", "2, 2", lambda c: {"ids": c.ids[:2], "weights": c.weights[:2]}),
        ("ids", "meta", lambda c: {"ids": c.ids.to("meta")}),
        ("top_k", "0", lambda c: {"ids": c.ids[:, :0], "weights": c.weights[:, :0]}),
        ("top_k", "33", lambda c: {"ids": c.ids.new_zeros(3, 33), "weights": c.weights.new_ones(3, 33)}),
        ("expert_map", "list", lambda c: {"expert_map": [0, 1, 2, 3]}),
        ("expert_map", "float32", lambda c: {"expert_map": c.weights[0]}),
        ("expert_map", "rank 2", lambda c: {"expert_map": c.ids}),
        ("expert_map", "length 0", lambda c: {"expert_map": c.ids[0, :0]}),
        ("routed_scale", "str", lambda c: {"routed_scale": "2.5"}),
        ("add", r"\bfloat16", lambda c: {"add": c.x.half()}),
        ("add", "1, 128", lambda c: {"add": c.x[:1]}),
        ("add", "float", lambda c: {"add": 1.0}),
        ("options", "dict", lambda c: {"options": {"max_sms": 1}}),
        ("plan", "no such plan", lambda c: {"options": ng.Options(plan="no such plan")}),
    ],
)
def test_bad_arguments(device, argument, value, change):
    call = unit_call(device, repeat=3)
    arguments = arguments_of(call) | change(call)
    # A misaligned `out` is computed elsewhere and copied back, and that copy must not happen either.
    for out in (None, call.poisoned_out(), misaligned(call.poisoned_out())):
        with refused(argument, value):
            ng.moe(**arguments, out=out)
        assert out is None or is_poison(out)
    assert_rows_equal(call.run(), 1.5)


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (r"\bfloat16", lambda out: out.view(torch.float16)),
        ("2, 128", lambda out: out[:2]),
        ("3, 64", lambda out: out[:, :64]),
        ("rank 3", lambda out: out[None]),
        ("stride|overlap|itself", lambda out: out[:1].expand(3, 128)),
        ("meta", lambda out: out.to("meta")),
        ("list", lambda out: [out]),
    ],
)
def test_bad_out(device, value, change):
    call = unit_call(device, repeat=3)
    out = call.poisoned_out()
    with refused("out", value):
        call.run(change(out))
    assert is_poison(out)


@pytest.mark.parametrize("shift", [128, 8, 1], ids=["a-row", "16-bytes", "an-element"])
@pytest.mark.parametrize("argument", ["x", "add"])
def test_out_may_not_partly_overlap_x_or_add(device, argument, shift):
    call = unit_call(device, repeat=3)
    memory = torch.ones(4 * 128, dtype=torch.bfloat16, device=device)
    with refused("out", argument):
        call.but(**{argument: memory[: 3 * 128].view(3, 128)}).run(
            memory[shift : shift + 3 * 128].view(3, 128)
        )
    assert (memory == 1).all()


@pytest.mark.parametrize("argument", ["gate_up", "down", "weights", "ids", "expert_map", "x"])
def test_out_may_not_overlap_another_input(device, argument):
    call = unit_call(device, repeat=3)
    out = torch.zeros_like(call.x)
    match argument:
        case "gate_up" | "down":
            out = getattr(call.experts, argument).data.view(torch.bfloat16).view(-1, 128)[-3:]
        case "weights":
            call = call.but(weights=out[:, -2:])
        case "ids":
            call = call.but(ids=out.view(torch.int32)[:, :2])
        case "expert_map":
            call = call.but(expert_map=out.view(torch.int32)[2, :4])
        case "x":
            data = out.view(torch.uint8)[:, :128].view(torch.float8_e4m3fn)
            call = call.but(x=ng.QTensor(data, torch.ones(3, 1, device=device), ng.PER_ROW))
    before = out.clone()
    with refused("out", argument):
        call.run(out)
    assert_same_bits(out, before)


@pytest.mark.parametrize("argument", ["x", "experts", "weights", "ids", "expert_map", "add", "out"])
def test_tensors_on_different_devices(gpu, argument):
    def arguments_on(device):
        call = unit_call(device, repeat=3)
        optional = {"expert_map": torch.arange(4, device=device), "add": call.x, "out": call.poisoned_out()}
        return arguments_of(call) | optional

    for device, stray in [(gpu, "cpu"), ("cpu", gpu)]:
        arguments = arguments_on(device) | {argument: arguments_on(stray)[argument]}
        with refused("(experts|gate_up)" if argument == "experts" else argument, "(?i:cpu|cuda)"):
            ng.moe(**arguments)
        assert is_poison(arguments["out"])


def test_too_many_routed_rows(device):
    call = unit_call(device, [[0] * 32])
    huge = {name: getattr(call, name).expand(2**26, -1) for name in ("x", "weights", "ids")}
    with refused("top_k", r"2\^31"):
        call.but(**huge).plans()
