"""What both engines' layers need: bounds, exact scales, and their tensors and settings in our types."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from narrowgauge import PER_BLOCK, PER_GROUP, Options, QTensor, pack_int4
from narrowgauge._activation import ACTIVATIONS
from narrowgauge._bounds import MAX_EXPERTS, MAX_TOP_K, WIDTH_MULTIPLE
from narrowgauge.compat._scales import by_row
from narrowgauge.plugins._policy import first

BLOCK_FP8, SCALED_FP8, INT4 = "block FP8", "per-channel or per-tensor FP8", "W4A8"

_NOT_LOADED = torch.finfo(torch.float32).min  # both engines start a fused layer's scales from this
_FLIP_SIGNS = 0x88 - 0x100


def width_obstacle(kind: str, **widths: int) -> str | None:
    unit = PER_GROUP[1] if kind == INT4 else WIDTH_MULTIPLE
    return first(*((n % unit, f"{name} = {n} is not a multiple of {unit}") for name, n in widths.items()))


def routing_obstacle(experts: int, top_k: int) -> str | None:
    return first(
        (experts > MAX_EXPERTS, f"{experts} experts are more than {MAX_EXPERTS}"),
        (top_k > MAX_TOP_K, f"top-{top_k} is more than top-{MAX_TOP_K}"),
    )


def activation_obstacle(activation: str, limit: float | None, is_plain_glu: bool) -> str | None:
    return first(
        (activation not in ACTIVATIONS, f"their activation is {activation}"),
        (not is_plain_glu, "their activation is not act(gate) * up"),
        (limit is not None and activation != "silu", f"they have a SwiGLU limit beside {activation}"),
    )


def as_weight(kind: str, data: Tensor, scale: Tensor) -> QTensor:
    """Made anew for each call: engines replace, move and offload a layer's tensors at any time."""
    if kind == INT4:
        return QTensor(data, scale, (1, 2 * data.shape[-1] // scale.shape[-1]), "int4-packed")
    return QTensor(data, scale, PER_BLOCK) if kind == BLOCK_FP8 else by_row(data, scale)


def as_tokens(kind: str, data: Tensor, scale: Tensor) -> QTensor:
    """Activations that the engine has quantised, for weights of this kind."""
    return QTensor(data, scale, PER_GROUP) if kind == BLOCK_FP8 else by_row(data, scale)


def as_options(invariant: bool, max_sms: int | None, expected_rows: int | None) -> Options | None:
    if not (invariant or max_sms or expected_rows):
        return None
    return Options(batch_invariant=invariant, max_sms=max_sms, expected_rows=expected_rows or None)


def pack_in_place(weight: Tensor, scale: Tensor) -> Tensor:
    """The packed int8 view of signed nibbles, or of compressed-tensors' int32 words, which add 8 to each."""
    nibbles = weight.data.view(torch.int8)
    if weight.dtype == torch.int32:
        nibbles.bitwise_xor_(_FLIP_SIGNS)
    return pack_int4(nibbles, scale.data, out=nibbles).data


def scale_of_each_row(parts: Tensor, widths: Sequence[int]) -> Tensor:
    """[..., parts] to [..., sum of widths]. A part with no scale was stored fused with the one that has."""
    loaded = torch.where(parts == _NOT_LOADED, parts.amax(-1, keepdim=True), parts)
    return loaded.repeat_interleave(torch.tensor(widths, device=parts.device), dim=-1)


@contextmanager
def scales_kept_exact(layer: Any, store: Callable[[Any, str, Tensor], None]) -> Iterator[None]:
    """Around an engine's processing of a linear layer that has one scale for each fused part.

    The engine would round every part again, to the largest scale. It does not if the scales look as if the
    checkpoint were fused already, so it is shown a stand-in: graphs and aliases may hold the real ones.
    Afterwards each row gets its own part's scale, by `store`, which is the engine's way to set a parameter.
    """
    scale, widths = layer.weight_scale, layer.logical_widths
    layer.weight_scale = torch.nn.Parameter(torch.full_like(scale.data, _NOT_LOADED), requires_grad=False)
    try:
        yield
    finally:
        layer.weight_scale = scale
    store(
        layer, "weight_scale", scale_of_each_row(scale.data, widths)[None] if len(widths) > 1 else scale.data
    )
