"""Random cases of the calls that have no plans: the quantisers, `act_and_mul` and `route`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge._bounds import MAX_EXPERTS
from narrowgauge._qtensor import Block
from narrowgauge.selftest import reference
from narrowgauge.selftest.calls import summary
from narrowgauge.selftest.checks import Check, element_check, guard_check, same_bits_check, unwritten_check
from narrowgauge.selftest.draws import activation_settings, route_settings, usual_sizes
from narrowgauge.selftest.memory import Slots, bits, column_major, misaligned, padded, unchanged
from narrowgauge.selftest.operands import ACTIVATIONS, BLOCKS, FP8_LAYOUTS, random_values, sent
from narrowgauge.selftest.reference import E4M3
from narrowgauge.selftest.trial import Trial

_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
_ALL_BLOCKS = [(rows, columns) for rows, columns in itertools.product((1, 128, -1), repeat=2)]

# FP32's error, as a share of the result or of gate * up: a GELU's tail is the difference of two numbers near 1.
_ACTIVATION_ERROR = 2e-6
_ROUTER_ERROR = 1e-5


def quantize_case(trial: Trial) -> list[Check]:
    x = _values(trial, _shape(trial)) * trial.pick(1.0, 1e-6, 3e3)
    block = trial.pick(*BLOCKS.values(), *BLOCKS.values(), *_ALL_BLOCKS)
    given, counts, live = _with_counts(trial, x)
    settings: dict[str, Any] = {"amax_limit": trial.pick(None, None, 1.3), "pow2": trial.chance(0.3)}
    if trial.chance(0.25):
        scale = reference.dynamic_scale(x, block)
        settings = {"scale": scale * (torch.rand_like(scale) + 0.25)}
    out, slots = _quantized_out(trial, x.shape, block)
    _call(trial, ng.quantize, given, block=block, counts=counts, out=out, **settings)

    data, scale = reference.quantize(x, block, **settings)
    wrong_scales = (bits(out.scale) != bits(scale)) & _live_scales(live, block)
    wrong_data = (bits(out.data) != bits(data)) & live[..., None]
    return [
        *(guard_check(slot.strays()) for slot in slots),
        unwritten_check(out.data, live),
        element_check("scales differ from the formula", wrong_scales, out.scale, scale),
        element_check("values differ from the formula", wrong_data, out.data, data),
    ]


def int4_case(trial: Trial) -> list[Check]:
    group = trial.pick(128, 64, 32)
    w = _values(trial, _shape(trial, group)) * trial.pick(1.0, 1e-6, 3e3)
    result = _call(trial, ng.quantize_int4, _at_any_strides(trial, w), group=group)
    out = Slots(1, result.data.shape, torch.int8, trial.device)
    packed = _call(trial, ng.pack_int4, result.data, scale=result.scale, out=out.tensors[0])

    values, scale = reference.quantize_int4(w, group)
    nibbles = reference.to_nibbles(values)
    exact, unpacked = reference.dequantize(nibbles, scale, (1, group)), packed.dequantize(torch.float64)
    return [
        same_bits_check("quantize_int4's scales differ from the formula", result.scale, scale),
        same_bits_check("quantize_int4's values differ from the formula", result.data, nibbles),
        guard_check(out.strays()),
        element_check("packing changed values", unpacked != exact, unpacked, exact),
    ]


def mxfp4_case(trial: Trial) -> list[Check]:
    w = _values(trial, _shape(trial, reference.MX_GROUP)) * trial.pick(1.0, 1e-6, 3e3, 1e-38)
    result = _call(trial, ng.quantize_mxfp4, _at_any_strides(trial, w))

    data, scale = reference.quantize_mxfp4(w)
    values, wanted = reference.from_e2m1(result.data), reference.from_e2m1(data)
    return [
        same_bits_check("quantize_mxfp4's scales differ from the formula", bits(result.scale), bits(scale)),
        element_check("quantize_mxfp4's values differ from the formula", values != wanted, values, wanted),
    ]


def activation_case(trial: Trial) -> list[Check]:
    shape = _shape(trial)
    gate_up = _values(trial, (*shape[:-1], 2 * shape[-1])) * trial.pick(1, 3)
    given, counts, live = _with_counts(trial, gate_up)
    block = trial.pick(None, None, None, ng.PER_GROUP, ng.PER_GROUP, *FP8_LAYOUTS.values())
    settings = activation_settings(trial, trial.pick(*ACTIVATIONS), trial.pick(None, None, 1.5))
    out: Tensor | ng.QTensor
    if block is None:
        slots = [Slots(1, shape, gate_up.dtype, trial.device, trial.pick(0, 0, 16, 1))]
        out = slots[0].tensors[0]
    else:
        out, slots = _quantized_out(trial, shape, block)
    _call(trial, ng.act_and_mul, given, block=block, counts=counts, out=out, **settings)
    return [
        *(guard_check(slot.strays()) for slot in slots),
        unwritten_check(slots[0].tensors[0], live),
        *activation_checks(out, gate_up, live, **settings),
    ]


def activation_checks(
    result: Tensor | ng.QTensor, gate_up: Tensor, live: Tensor, **settings: Any
) -> list[Check]:
    """That the live rows were computed in FP32 and rounded once. The other rows of `gate_up` are zero."""
    gate, up = gate_up.double().chunk(2, dim=-1)
    exact = reference.activate(gate, up, **settings)
    slack = _ACTIVATION_ERROR * torch.maximum((gate * up).abs(), exact.abs())
    checks = []
    scale: Tensor | float
    if isinstance(result, Tensor):
        values, scale, kind = result, 1.0, torch.finfo(result.dtype)
    else:
        block = result.block
        # Scales taken from a result that was first rounded to 16 bits would be a hundred times further off.
        wanted = reference.dynamic_scale(exact, block).double()
        allowed = reference.dynamic_scale(slack, block) + 2.0**-22 * wanted
        checks.append(_near("scales", result.scale, wanted, allowed, _live_scales(live, block)))
        values, kind = reference.dequantize(result.data, result.scale, block), torch.finfo(E4M3)
        scale = reference.scale_of_each_element(result.scale.double(), exact.shape, block)
    # Half of the step between the neighbours of the exact value.
    magnitudes = (exact.abs() / scale).clamp(min=kind.smallest_normal)
    binade = magnitudes / (2 * torch.frexp(magnitudes).mantissa)
    return [
        *checks,
        _near("values", values, exact, binade * scale * kind.eps / 2 + 2 * slack, live[..., None]),
    ]


def route_case(trial: Trial) -> list[Check]:
    # In groups of two or three, the sigmoids of x and -x often add up to a tie that rounding breaks.
    groups = trial.pick(1, 1, 8, trial.size(16))
    experts = groups * trial.size(MAX_EXPERTS // groups, 1 if groups == 1 else 4)
    logits = torch.randn(trial.size(usual_sizes(trial).side), experts, device=trial.device)
    logits = _at_any_strides(trial, logits.to(trial.pick(*_DTYPES)))
    settings = route_settings(trial, experts, groups)
    if settings["bias"] is not None:
        settings["bias"] = _at_any_strides(trial, settings["bias"])
    weights, ids = _call(trial, ng.route, logits, **settings)

    wanted_weights, wanted_ids, too_close = reference.route(logits, **settings)
    clear, ordered = ~too_close[:, None], ids.sort(dim=1).values
    return [
        element_check("ids name no expert", (ids < 0) | (ids >= experts)),
        element_check("ids repeat", ordered[:, 1:] == ordered[:, :-1]),
        element_check("not the best experts", (ids != wanted_ids) & clear, ids, wanted_ids),
        _near("weights", weights, wanted_weights, _ROUTER_ERROR * wanted_weights, clear),
    ]


def _call(trial: Trial, function: Any, first: Tensor, **keywords: Any) -> Any:
    given = "".join(f"; {name} {summary(value)}" for name, value in keywords.items() if value is not None)
    trial.subject = f"{function.__name__}({summary(first)}{given})"
    trial.runs += 1
    return function(first, **keywords)


def _near(what: str, actual: Tensor, exact: Tensor, allowed: Tensor, counted: Tensor) -> Check:
    wrong = ~((actual.double() - exact).abs() <= allowed) & counted
    return element_check(f"{what} are too far from float64", wrong, actual, exact)


def _shape(trial: Trial, step: int | None = None) -> tuple[int, ...]:
    sizes, step = usual_sizes(trial), step or trial.pick(1, 16, 128)
    leading = (trial.size(6),) if trial.chance(0.5) else ()
    columns = trial.size(8 * sizes.side, step, step)
    return (
        *leading,
        trial.size(min(sizes.side, sizes.elements // (2 * math.prod(leading) * columns))),
        columns,
    )


def _values(trial: Trial, shape: Sequence[int]) -> Tensor:
    return random_values(shape, trial.device, trial.pick(*_DTYPES))


def _at_any_strides(trial: Trial, tensor: Tensor) -> Tensor:
    return trial.pick(unchanged, unchanged, padded, misaligned, column_major)(tensor)


def _with_counts(trial: Trial, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """The input for the library, its counts or None, and its live rows. The others become NaN there, and 0 in x."""
    rows = x.shape[-2]
    if x.dim() == 2 or trial.chance(0.4):
        return _at_any_strides(trial, x), None, torch.ones(x.shape[:-1], dtype=torch.bool, device=x.device)
    entries = [trial.pick(-1, 0, rows, rows + 1, trial.size(rows), trial.size(rows)) for _ in range(len(x))]
    counts = sent(entries, trial.pick(torch.int32, torch.int64), x.device)
    live = reference.live_rows(counts, rows)
    x.masked_fill_(~live[..., None], 0)
    return _at_any_strides(trial, x.masked_fill(~live[..., None], math.nan)), counts, live


def _live_scales(live: Tensor, block: Block) -> Tensor:
    """Those whose first row is live."""
    return live[..., :: live.shape[-1] if block[0] == -1 else block[0], None]


def _quantized_out(trial: Trial, shape: Sequence[int], block: Block) -> tuple[ng.QTensor, list[Slots]]:
    data = Slots(1, shape, E4M3, trial.device, trial.pick(0, 0, 16, 1))
    scale = Slots(1, reference.scale_shape(shape, block), torch.float32, trial.device, trial.pick(0, 1))
    return ng.QTensor(data.tensors[0], scale.tensors[0], block), [data, scale]
