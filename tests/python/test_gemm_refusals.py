"""Promise 9 for products and the masked layer: bad input is refused by name and value, and nothing is written."""

import pytest
import torch

import narrowgauge as ng
from support.calls import quantized, random_weight
from support.checks import assert_right, assert_same_bits, refused
from support.gemms import OPERATIONS, QUANTIZED_KINDS, random_operation
from support.memory import column_major, framed, is_poison, laid_out, misaligned, sliced

GROUPS = {"grouped": "offsets", "banded": "band_groups", "masked": "counts", "masked_moe": "counts"}
WITH_OUT = [*QUANTIZED_KINDS, "masked_moe"]
RANK = r"rank \d|\d axes"


def small(device, operation, pair="group_block"):
    """N = 48 and K = 128. There are 5 rows, or 4 groups of up to 5."""
    return random_operation(device, operation, pair, 5, 48, 128)


def assert_refused(call, bad, argument, value):
    """`bad` is `call` with one thing wrong."""
    # A column-major `out` is computed elsewhere and copied back, and that copy must not happen either.
    for out in (None, call.poisoned_out(), column_major(call.poisoned_out())):
        with refused(argument, value):
            bad.run(out)
        assert out is None or is_poison(out)


def weight_like(call, layout="block", **sizes):
    shape = {"n": 48, "k": 128} | sizes
    return random_weight((*call.b.shape[:-2], shape["n"], shape["k"]), call.device, layout)


def per_column(value):
    return quantized(value.dequantize(), (-1, 1))


@pytest.mark.parametrize("kind", QUANTIZED_KINDS)
@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("a", "None", lambda c: {"a": None}),
        ("a", "float32", lambda c: {"a": c.a.dequantize()}),
        ("a", "int4", lambda c: {"a": random_weight(c.a.shape, c.device, "int4")}),
        ("a", "block", lambda c: {"a": per_column(c.a)}),
        ("a", RANK, lambda c: {"a": sliced(c.a, None)}),
        ("b", "Tensor", lambda c: {"b": c.b.data}),
        ("(a|b)", "144", lambda c: {"b": weight_like(c, k=144)}),
        ("b", "block", lambda c: {"b": per_column(c.b)}),
        ("b", RANK, lambda c: {"b": sliced(c.b, None)}),
        ("b", "stride|contiguous", lambda c: {"b": laid_out(c.b, column_major)}),
        ("b", "16", lambda c: {"b": laid_out(c.b, misaligned)}),
        ("b", "16", lambda c: {"b": laid_out(c.b, lambda data: framed(data, 8))}),
        ("b", "16", lambda c: {"b": laid_out(weight_like(c, "int4"), lambda data: framed(data, 8))}),
        ("b", "meta", lambda c: {"b": c.b.to("meta")}),
        (
            "K",
            "120",
            lambda c: {"a": random_weight((*c.a.shape[:-1], 120), c.device), "b": weight_like(c, k=120)},
        ),
        ("out_dtype", "float64", lambda c: {"out_dtype": torch.float64}),
        ("out_dtype", "e4m3", lambda c: {"out_dtype": torch.float8_e4m3fn}),
        ("out_dtype", "bf16", lambda c: {"out_dtype": "bf16"}),
        ("options", "dict", lambda c: {"options": {"max_sms": 1}}),
        ("plan", "no such plan", lambda c: {"options": ng.Options(plan="no such plan")}),
    ],
)
def test_bad_operands(device, argument, value, change, kind):
    call = small(device, kind)
    assert_refused(call, call.but(**change(call)), argument, value)


@pytest.mark.parametrize("kind", ["dense", "linear", "grouped"])
@pytest.mark.parametrize(
    ("value", "change"),
    [
        ("47", lambda bias: bias[1:]),
        (r"\[1\]", lambda bias: bias[:1]),
        (RANK, lambda bias: bias.expand(4, 5, 48)),
        ("float64", lambda bias: bias.double()),
        ("int32", lambda bias: bias.int()),
        ("meta", lambda bias: bias.to("meta")),
        ("float", lambda bias: 1.0),
    ],
)
def test_bad_bias(device, value, change, kind):
    call = small(device, kind)
    assert_refused(call, call.but(bias=change(torch.ones(48, device=device))), "bias", value)


@pytest.mark.parametrize("operation", GROUPS)
@pytest.mark.parametrize(
    ("value", "change"),
    [
        (r"shape \[[34]\]", lambda groups: groups[1:]),
        (r"shape \[(8|10)\]", lambda groups: groups.repeat(2)),
        (RANK, lambda groups: groups[None]),
        ("float32", lambda groups: groups.float()),
        ("int16", lambda groups: groups.short()),
        ("meta", lambda groups: groups.to("meta")),
        ("list", lambda groups: groups.tolist()),
        ("None", lambda groups: None),
    ],
)
def test_bad_counts_and_offsets(device, value, change, operation):
    call = small(device, operation)
    out = call.poisoned_out()
    with refused(GROUPS[operation], value):
        call.function(*call.args[:2], change(call.args[2]), out=out)
    assert is_poison(out)


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("x", "None", lambda c: {"a": None}),
        ("x", "float32", lambda c: {"a": c.a.float()}),
        ("x", "QTensor", lambda c: {"a": quantized(c.a, ng.PER_GROUP)}),
        ("x", "112", lambda c: {"a": c.a[:, :112]}),
        ("x", r"\[\]|axes|axis|rank", lambda c: {"a": c.a[0, 0]}),
        ("w", "Tensor", lambda c: {"b": c.b.data}),
        ("w", RANK, lambda c: {"b": sliced(c.b, None)}),
        ("w", "stride|contiguous", lambda c: {"b": laid_out(c.b, column_major)}),
        ("input_scale", "float", lambda c: {"input_scale": 0.5}),
        ("input_scale", r"\[2\]", lambda c: {"input_scale": c.bias[:2]}),
        ("input_scale", "float64", lambda c: {"input_scale": c.bias[:1].double()}),
        ("input_scale", "meta", lambda c: {"input_scale": c.bias[:1].to("meta")}),
    ],
)
def test_bad_arguments_of_linear(device, argument, value, change):
    call = small(device, "linear")
    with refused(argument, value):
        call.but(**change(call)).run()


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("x", "None", lambda c: {"x": None}),
        ("x", "float32", lambda c: {"x": c.x.float()}),
        ("x", "112", lambda c: {"x": c.x[..., :112]}),
        ("x", "3, 5, 128", lambda c: {"x": c.x[:3]}),
        ("x", RANK, lambda c: {"x": c.x[0]}),
        ("x", "int4", lambda c: {"x": random_weight(c.x.shape, c.device, "int4")}),
        ("x", "block", lambda c: {"x": quantized(c.x, (1, 1))}),
        ("experts", "QTensor", lambda c: {"experts": c.experts.down}),
        ("plan", "no such plan", lambda c: {"options": ng.Options(plan="no such plan")}),
    ],
)
def test_bad_arguments_of_masked_moe(device, argument, value, change):
    call = small(device, "masked_moe")
    assert_refused(call, call.but(**change(call)), argument, value)


def test_a_and_b_have_as_many_groups_as_there_are_counts(device):
    call = small(device, "masked")
    assert_refused(call, call.but(a=sliced(call.a, slice(3))), "a", "3, 5, 128")


@pytest.mark.parametrize("kind", ["grouped", "masked"])
def test_too_many_groups(device, kind):
    call = random_operation(device, kind, "row_row", [1] * 1025, 1, 16)
    assert_refused(call, call, "b", "1025")


@pytest.mark.parametrize("operation", WITH_OUT)
@pytest.mark.parametrize(
    ("value", "change"),
    [
        ("int16", lambda out: out.view(torch.int16)),
        (r"shape \[(4|8|388|4, 4), (48|128)\]", lambda out: out[..., 1:, :]),
        ("32", lambda out: out[..., :32]),
        (RANK, lambda out: out[None]),
        ("stride|overlap|itself", lambda out: out[..., :1, :].expand_as(out)),
        ("meta", lambda out: out.to("meta")),
        ("list", lambda out: [out]),
    ],
)
def test_bad_out(device, value, change, operation):
    call = small(device, operation)
    out = call.poisoned_out()
    with refused("out", value):
        call.run(change(out))
    assert is_poison(out)


def test_out_must_agree_with_an_out_dtype_that_is_given(device):
    call = small(device, "dense")
    out = call.poisoned_out()
    with refused("out_dtype", "float32"):
        call.but(out_dtype=torch.float32).run(out)
    assert is_poison(out)


@pytest.mark.parametrize("operation", WITH_OUT)
def test_out_may_not_overlap_an_input(device, operation):
    call = small(device, operation, "group_int4")
    room = 2 * call.poisoned_out().nbytes
    for tensor in call.tensors():
        # The input moves to the start of a buffer, in which `out` begins at the input's last two bytes.
        memory = torch.zeros(tensor.nbytes + room, dtype=torch.uint8, device=device)
        tensor.set_(memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor))
        out = memory[tensor.nbytes - 2 :][: room // 2].view(torch.bfloat16).view(call.out_shape)
        before = memory.clone()
        with refused("out", "overlap"):
            call.run(out)
        assert_same_bits(memory, before)
    assert_right(call)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_tensors_on_different_devices(gpu, operation):
    calls = [small(gpu, operation), small(torch.device("cpu"), operation)]
    names = ["x", "experts", "counts"] if operation == "masked_moe" else ["a", "b", "groups", "bias"]
    for call, other in (calls, calls[::-1]):
        strays = [
            call.but(**{name: getattr(other, name)}) for name in names if getattr(other, name) is not None
        ]
        for stray in strays:
            assert_refused(call, stray, "device", "(?i:cpu|cuda)")
        if operation != "linear":
            with refused("out", "(?i:cpu|cuda)"):
                call.run(other.poisoned_out())
        assert_right(call)
