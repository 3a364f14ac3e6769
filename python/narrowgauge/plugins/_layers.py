"""What both engines' layers need: bounds, exact scales, and their tensors and settings in our types."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from narrowgauge import PER_BLOCK, PER_GROUP, Experts, Options, QTensor, pack_int4
from narrowgauge._activation import ACTIVATIONS
from narrowgauge._bounds import MAX_EXPERTS, MAX_TOP_K, WIDTH_MULTIPLE
from narrowgauge._formats import MX_GROUP, NVFP4_BLOCK
from narrowgauge.compat._scales import by_row, unpack_exponents
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import names

BLOCK_FP8, SCALED_FP8, INT4 = "block FP8", "per-channel or per-tensor FP8", "W4A8"
MXFP4, MXFP8, NVFP4, W4A16 = "MXFP4", "MXFP8", "NVFP4", "W4A16"
GROUP_KINDS = (MXFP4, MXFP8, NVFP4, W4A16)  # only their MoE layers are taken over

EXPERT_TENSORS = ("w13_", "w2_")  # how both engines start their names; models may add others to a layer
GLOBAL_SCALE = "applied_global_scale"  # how the names of those that `nvfp4_global_scales` adds end
NVFP4_TENSORS = names(f"{GLOBAL_SCALE} input_global_scale input_scale weight_global_scale weight_scale_2")
MOST_BLOCK_TOKENS = 256  # moe_block's router is made for decode; prefill keeps the engine's

_WIDTH_UNITS = {INT4: PER_GROUP[1]} | dict.fromkeys(GROUP_KINDS, MX_GROUP)  # NVFP4 needs pairs of groups
_WEIGHT_ARGUMENTS = names("""
    actorder block_structure dynamic group_size num_bits observer observer_kwargs scale_dtype strategy symmetric
    type zp_dtype
""")
NOT_LOADED = torch.finfo(torch.float32).min  # both engines start a fused layer's scales from this
FLIP_SIGNS = 0x88 - 0x100  # of two nibbles that each had 8 added


def of_both_projections(tensors: Iterable[str]) -> frozenset[str]:
    return frozenset(projection + name for name in tensors for projection in EXPERT_TENSORS)


def width_obstacle(kind: str, **widths: int) -> str | None:
    unit = _WIDTH_UNITS.get(kind, WIDTH_MULTIPLE)
    return first(*((n % unit, f"{name} = {n} is not a multiple of {unit}") for name, n in widths.items()))


def routing_obstacle(experts: int, top_k: int) -> str | None:
    return first(
        (experts > MAX_EXPERTS, f"{experts} experts are more than {MAX_EXPERTS}"),
        (top_k > MAX_TOP_K, f"top-{top_k} is more than top-{MAX_TOP_K}"),
    )


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """They would not run if `moe_block` took the module's place."""
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


def unlike_routed(shared_down: Tensor, routed: Experts) -> bool:
    """Such a block FP8 shared expert would run after the routed experts, where an engine runs it beside them."""
    return (
        (routed.down.block, routed.activation, routed.limit) != (PER_BLOCK, "silu", None)
        or routed.down.shape[1:] != shared_down.shape
        or routed.down.shape[2] % PER_BLOCK[0] != 0
    )


def activation_obstacle(activation: str, limit: float | None, is_plain_glu: bool) -> str | None:
    return first(
        (activation not in ACTIVATIONS, f"their activation is {activation}"),
        (not is_plain_glu, "their activation is not act(gate) * up"),
        (limit is not None and activation != "silu", f"they have a SwiGLU limit beside {activation}"),
    )


def weight_only_obstacle(kind: str, dtype: torch.dtype) -> str | None:
    """Follows `has_kernels` in src/plan/sm90_kernels.hpp. Both engines hold W4A16's scales in the model's dtype."""
    if dtype == torch.float16 and kind != W4A16:
        return "their activations are float16, for which it has only slow kernels beside these weights"
    return None


def w4a16_obstacle(weights: Any) -> str | None:
    """`weights` is compressed-tensors' QuantizationArgs."""
    unknown = ", ".join(weights.model_dump(exclude_defaults=True).keys() - _WEIGHT_ARGUMENTS)
    return first(
        ((weights.type, weights.num_bits) != ("int", 4), "their weights are not int4"),
        (not weights.symmetric, "their weights have zero points"),
        (weights.group_size not in (32, 64, 128), "their scales do not cover groups of 32, 64 or 128"),
        (weights.actorder not in (None, "weight", "static"), "their groups are in activation order"),
        (unknown, f"it does not know {unknown}, set in {type(weights).__name__}"),
    )


def as_weight(kind: str, data: Tensor, scale: Tensor, global_scale: Tensor | None = None) -> QTensor:
    """Made anew for each call: engines replace, move and offload a layer's tensors at any time."""
    if kind == MXFP4:
        return QTensor(data.view(torch.uint8), scale.view(torch.float8_e8m0fnu), (1, MX_GROUP), "e2m1")
    if kind == NVFP4:
        return QTensor(data, scale, NVFP4_BLOCK, "e2m1", global_scale=global_scale)
    if kind == MXFP8:
        return QTensor(data, scale.view(torch.float8_e8m0fnu), (1, MX_GROUP))
    if kind in (INT4, W4A16):
        data = data.view(torch.int8)
        return QTensor(data, scale, (1, 2 * data.shape[-1] // scale.shape[-1]), "int4-packed")
    return QTensor(data, scale, PER_BLOCK) if kind == BLOCK_FP8 else by_row(data, scale)


def as_tokens(kind: str, data: Tensor, scale: Tensor) -> QTensor:
    """Activations that the engine has quantised, for weights of this kind."""
    if kind != BLOCK_FP8:
        return by_row(data, scale)
    if scale.dtype == torch.int32:  # DeepGEMM's UE8M0
        scale = unpack_exponents(scale, -(-data.shape[-1] // PER_GROUP[1]))
    return QTensor(data, scale, PER_GROUP)


def as_options(
    invariant: bool, max_sms: int | None, experts: Experts | None, expected_rows: int | None
) -> Options | None:
    # The engines' own weight-only kernels round the weights too, however narrow the layer.
    fast = experts is not None and not experts.quantize_inputs
    if not (invariant or fast or max_sms or expected_rows):
        return None
    return Options(invariant, fast, max_sms, expected_rows or None)


def pack_in_place(weight: Tensor, scale: Tensor) -> Tensor:
    """The packed int8 view of signed nibbles, or of compressed-tensors' int32 words, which add 8 to each."""
    nibbles = weight.data.view(torch.int8)
    if weight.dtype == torch.int32:
        nibbles.bitwise_xor_(FLIP_SIGNS)
    return pack_int4(nibbles, scale.data, out=nibbles).data


def scale_of_each_row(parts: Tensor, widths: Sequence[int]) -> Tensor:
    """[..., parts] to [..., sum of widths]. A part with no scale was stored fused with the one that has."""
    loaded = torch.where(parts == NOT_LOADED, parts.amax(-1, keepdim=True), parts)
    return loaded.repeat_interleave(torch.tensor(widths, device=parts.device), dim=-1)


def nvfp4_global_scales(layer: Any) -> Iterator[tuple[str, Tensor]]:
    """The names and values of the parameters that an NVFP4 layer's experts read their global scales from.

    Gate and up keep their own, where Marlin has one for both. What was loaded stays as it is.
    """
    width = layer.w13_weight_scale.shape[1] // 2
    for projection in ("w13", "w2"):
        divisor = getattr(layer, f"{projection}_weight_global_scale", None)  # compressed-tensors'
        scale = (getattr(layer, f"{projection}_weight_scale_2") if divisor is None else divisor).data
        scale = scale_of_each_row(scale, [width] * 2) if projection == "w13" else scale.clone()
        yield f"{projection}_{GLOBAL_SCALE}", scale if divisor is None else scale.reciprocal()


def static_scale_of_each_expert(loaded: Tensor) -> Tensor:
    """[E], or [E, 2] for gate and up, to float32 [E]. Both engines would keep only the largest.

    That still serves an expert whose scale is 0, because no token reached it in calibration.
    """
    scales = loaded.reshape(len(loaded), -1).abs().amax(1).float()
    return torch.where(scales == 0, scales.max(), scales)


@contextmanager
def scales_kept_exact(layer: Any, store: Callable[[Any, str, Tensor], None]) -> Iterator[None]:
    """Around an engine's processing of a linear layer that has one scale for each fused part.

    The engine would round every part again, to the largest scale. It does not if the scales look as if the
    checkpoint were fused already, so it is shown a stand-in: graphs and aliases may hold the real ones.
    Afterwards each row gets its own part's scale, by `store`, which is the engine's way to set a parameter.
    """
    scale, widths = layer.weight_scale, layer.logical_widths
    layer.weight_scale = torch.nn.Parameter(torch.full_like(scale.data, NOT_LOADED), requires_grad=False)
    try:
        yield
    finally:
        layer.weight_scale = scale
    store(
        layer, "weight_scale", scale_of_each_row(scale.data, widths)[None] if len(widths) > 1 else scale.data
    )
