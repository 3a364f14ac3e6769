"""One module's quantised matrix: which tensors hold it, checked from the files' headers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from narrowgauge._bounds import WIDTH_MULTIPLE
from narrowgauge._formats import FORMATS, NVFP4_BLOCK
from narrowgauge._qtensor import PER_BLOCK, PER_ROW, PER_TENSOR, Block, scale_shape
from narrowgauge.checkpoint._files import Tensors
from narrowgauge.checkpoint._scheme import PER_MX_BLOCK, PER_MX_GROUP, Format, Scheme, UnsupportedError
from narrowgauge.checkpoint._words import weights_shape, zeros_shape

MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}

WEIGHTS = ("weight_packed", "qweight", "weight")
_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# Outputs and the KV cache stay in 16 bits, so their scales have no use.
UNUSED_LEAVES = ("output_scale", "output_zero_point", "k_scale", "v_scale", "q_scale", "kv_scale")
# That only a quantised module has. A norm or a router may have a "scale".
QUANTISED_LEAVES = {"weight_packed", "qweight", *_SCALES} - {"scale"}
BIASES = ("bias", "e_score_correction_bias")  # the second is a router's, and not added to its outputs
_KNOWN = {
    "weight_packed",
    "weight",
    *_SCALES,
    *_INPUT_SCALES,
    *_ZERO_POINTS,
    *UNUSED_LEAVES,
    "weight_shape",
    *BIASES,
}
_WIDE_FLOATS = ("BF16", "F16", "F32", "F64")
# For each storage: the leaves that may hold it, and for each dtype the weights in one element.
STORAGE = {
    "e4m3": (("weight",), {"F8_E4M3": 1}),
    "int4": (("weight",), {"I8": 2, "U8": 2}),
    "int4-bytes": (("weight",), {"I8": 1}),
    "int4-words": (("weight_packed",), {"I32": 8}),
    **dict.fromkeys(("int4-awq", "int4-gptq", "int4-gptq_v2"), (("qweight",), {"I32": 8})),
    "int8-bytes": (("weight",), {"I8": 1}),
    "int8-words": (("weight_packed",), {"I32": 4}),
    **dict.fromkeys(("int8-gptq", "int8-gptq_v2"), (("qweight",), {"I32": 4})),
    "e2m1": (("weight_packed", "weight"), {"U8": 2, "I8": 2}),
}
_NVFP4_DEPTH = 32  # rows start on 16-byte boundaries
_HALF_SCALES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Matrix:
    """The names of a matrix's tensors, or of a stack of matrices', known to fit its scheme."""

    scheme: Scheme
    shape: tuple[int, ...]
    block: Block
    weight: str
    scale: str
    scale_dtype: torch.dtype  # once it is read
    input_scale: str | None
    bias: str | None = None
    pieces: tuple[str, ...] = ()  # of a stack that is not stored whole: equal runs of its rows, in order
    transposed: bool = False  # its weights and scales are stored [..., K, N]
    zero: str | None = None  # GPTQ stores zero points even where the scheme has none
    global_scale: str | None = None

    @property
    def format(self) -> str:
        return self.scheme.format

    @property
    def nbytes(self) -> int:
        weights = math.prod(self.shape) // FORMATS[self.format].values_per_element
        each = self.scale_dtype.itemsize + self.scheme.zero_points
        return weights + each * math.prod(scale_shape(self.shape, self.block))

    @property
    def description(self) -> str:
        scheme = self.scheme
        weights = describe_weights(self.format, self.block) + " with zero points" * scheme.zero_points
        inputs = "FP8" if scheme.takes_fp8 else "16-bit"
        published = {"unquantised": "16-bit", "fp4": "FP4"}.get(scheme.inputs, "FP8")
        scaling = "" if not scheme.takes_fp8 else "static " if self.input_scale else "dynamic "
        note = "" if published == inputs else f" (published with {published} inputs)"
        return f"{weights}, {scaling}{inputs} inputs{note}"


def describe_weights(format: str, block: Block) -> str:
    if block == NVFP4_BLOCK:
        return "NVFP4"
    if format != "int4" and block in (PER_MX_GROUP, PER_MX_BLOCK):
        return (
            "MXFP4" if format == "e2m1" else "MXFP8" + (" in 32 x 32 blocks" if block == PER_MX_BLOCK else "")
        )
    names = {PER_TENSOR: "per tensor", PER_ROW: "per channel", PER_BLOCK: "in 128 x 128 blocks"}
    elements = "FP8" if format == "e4m3" else format.removesuffix("-packed")
    return f"{elements} {names.get(block, f'in groups of {block[1]}')}"


def is_quantised(tensors: Tensors, module: str) -> bool:
    leaves = tensors.leaves.get(module, set())
    if leaves & QUANTISED_LEAVES:
        return True
    return "weight" in leaves and is_narrow(tensors, f"{module}.weight")


def is_narrow(tensors: Tensors, name: str) -> bool:
    return tensors.header(name).dtype not in _WIDE_FLOATS


def scheme_for(tensors: Tensors, format: Format, module: str, weight: str, dtype: str) -> Scheme:
    try:
        return format.scheme_of(module, dtype)
    except UnsupportedError as error:
        raise tensors.error(weight, f"is quantised, but by {format.file.name} {error}") from None


def find_matrix(tensors: Tensors, format: Format, module: str) -> Matrix:
    leaves = tensors.leaves.get(module, set())
    weight = f"{module}.{next((leaf for leaf in WEIGHTS if leaf in leaves), 'weight')}"
    header = tensors.header(weight)
    if not is_quantised(tensors, module):
        raise tensors.error(weight, f"is stored as {header.dtype}, not quantised")
    scheme = scheme_for(tensors, format, module, weight, header.dtype)

    holders, packing = STORAGE[scheme.storage]
    if (
        (leaf := weight.rpartition(".")[2]) not in holders
        or header.dtype not in packing
        or len(header.shape) != 2
    ):
        raise tensors.error(
            weight,
            f"is {header.dtype} {list(header.shape)}; by {format.file.name} the module's {' or '.join(holders)} "
            f"must be a matrix of {' or '.join(packing)}",
        )
    _refuse_other_tensors(tensors, module, scheme)
    shape = (header.shape[0], header.shape[1] * packing[header.dtype])
    if scheme.is_qweight:
        shape = weights_shape(scheme.storage, header.shape)
    if 0 in shape:
        raise tensors.error(weight, f"has shape {list(header.shape)}, so it is empty")
    if "weight_shape" in leaves and (stated := tensors.read(f"{module}.weight_shape").tolist()) != [*shape]:
        raise tensors.error(f"{module}.weight_shape", f"is {stated}, but {leaf} holds {[*shape]}")
    check_depth(tensors, weight, shape[1], scheme)
    if "g_idx" in leaves:
        _require_consecutive_groups(tensors, f"{module}.g_idx", scheme, shape[1])

    spellings = ("scales",) if scheme.is_qweight else _SCALES
    scale = find_one(tensors, [f"{module}.{leaf}" for leaf in spellings], weight)
    bias = f"{module}.bias" if "bias" in leaves else None
    if bias:
        check_bias(tensors, bias, shape[:1])
    block = scale_block(tensors, scale, scheme, shape, scheme.is_qweight)
    global_scale = None
    if scheme.is_nvfp4:
        global_scale = find_one(tensors, [f"{module}.{_global_leaf(scheme)}"], weight)
        check_single_values(tensors, global_scale, 1)
    return Matrix(
        scheme,
        shape,
        block,
        weight,
        scale,
        held_scale_dtype(tensors, scale, scheme),
        _find_input_scale(tensors, weight, scheme),
        bias,
        transposed=scheme.is_qweight,
        zero=_find_zero(tensors, weight, scheme, stored_grid(scheme, shape, block)),
        global_scale=global_scale,
    )


def check_bias(tensors: Tensors, bias: str, shape: tuple[int, ...]) -> None:
    if is_narrow(tensors, bias) or tensors.header(bias).shape != shape:
        found, wanted = tensors.header(bias), " x ".join(map(str, shape))
        raise tensors.error(bias, f"is {found.dtype} {list(found.shape)}; it must be {wanted} floats")


def check_depth(tensors: Tensors, weight: str, depth: int, scheme: Scheme) -> None:
    multiple = (
        scheme.block[1] if scheme.block and scheme.block not in (PER_BLOCK, PER_ROW) else WIDTH_MULTIPLE
    )
    multiple = depth_multiple(scheme, multiple)
    if depth % multiple:
        raise tensors.error(
            weight, f"has rows of {depth} weights; they must be a multiple of {multiple} long"
        )


def depth_multiple(scheme: Scheme, usual: int) -> int:
    return _NVFP4_DEPTH if scheme.is_nvfp4 else usual


def find_one(tensors: Tensors, spellings: list[str], weight: str) -> str:
    """The one of a scale's names that the checkpoint uses."""
    found = [name for name in spellings if name in tensors]
    if not found:
        others = " or ".join(name.rpartition(".")[2] for name in spellings[1:])
        raise tensors.error(
            spellings[0],
            f"is missing{f' (nor is there {others})' if others else ''}; {weight} needs it",
            weight,
        )
    if len(found) > 1:
        raise tensors.error(found[0], f"and {found[1]} are both there; {weight} must have only one")
    return found[0]


def check_scale_dtype(tensors: Tensors, scale: str, scheme: Scheme) -> None:
    header = tensors.header(scale)
    if scheme.is_nvfp4 and header.dtype != "F8_E4M3":
        raise tensors.error(scale, f"has dtype {header.dtype}; NVFP4's scales must be F8_E4M3")
    if not header.is_float and not ((scheme.exponent_scales or scheme.is_mx) and header.dtype == "U8"):
        raise tensors.error(scale, f"has dtype {header.dtype}; a scale must be a float of 8 bits or more")


def held_scale_dtype(tensors: Tensors, scale: str, scheme: Scheme) -> torch.dtype:
    """float32, except for groups of 32 or fewer, where that would add a tenth or more to the memory."""
    if scheme.is_nvfp4:
        return torch.float8_e4m3fn
    if scheme.is_mx:
        return torch.float8_e8m0fnu
    stored = _HALF_SCALES.get(tensors.header(scale).dtype, torch.float32)
    return stored if scheme.block == PER_MX_GROUP else torch.float32


def with_one_scale_dtype(matrices: list[Matrix]) -> list[Matrix]:
    """So that joining their scales rounds none."""
    if len({matrix.scale_dtype for matrix in matrices}) == 1:
        return matrices
    return [replace(matrix, scale_dtype=torch.float32) for matrix in matrices]


def stored_grid(scheme: Scheme, shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """The shape of the stored scales of weights that run in `block`, with the outputs first."""
    return scale_shape(shape, (1, scheme.wide_group) if scheme.wide_group else block)


def scale_block(
    tensors: Tensors, scale: str, scheme: Scheme, shape: tuple[int, ...], transposed: bool = False
) -> Block:
    """The block that the scale's shape stands for, among those that the scheme allows."""

    def as_stored(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return (*sizes[:-2], sizes[-1], sizes[-2]) if transposed else sizes

    check_scale_dtype(tensors, scale, scheme)
    header = tensors.header(scale)
    grids = {
        block: as_stored(stored_grid(scheme, shape, block))
        for block in ([scheme.block] if scheme.block else [PER_TENSOR, PER_ROW])
    }
    for block, grid in grids.items():
        if header.shape == grid or (
            len(header.shape) != len(grid) and _squeezed(header.shape) == _squeezed(grid)
        ):
            return block
    wanted = " or ".join(str(list(grid)) for grid in grids.values())
    raise tensors.error(
        scale, f"has shape {list(header.shape)}; weights of shape {list(as_stored(shape))} need {wanted}"
    )


def require_alike(tensors: Tensors, matrices: list[Matrix]) -> None:
    """Refuses matrices that cannot serve as one. FP8 with one scale and with one for each row can."""
    first = matrices[0]
    for matrix in matrices:
        if _kind(matrix.scheme) != _kind(first.scheme):
            raise tensors.error(
                matrix.weight, f"is {matrix.description}, but {first.weight} is {first.description}"
            )
        if bool(matrix.input_scale) != bool(first.input_scale):
            lacking, other = (first, matrix) if matrix.input_scale else (matrix, first)
            raise tensors.error(
                lacking.weight, f"has no static input_scale, but there is {other.input_scale}"
            )


def require_shape(tensors: Tensors, matrix: Matrix, wanted: tuple[int, ...], beside: Matrix) -> None:
    if matrix.shape != wanted:
        raise tensors.error(
            matrix.weight,
            f"holds weights of shape {list(matrix.shape)}; beside {beside.weight} it must be {list(wanted)}",
        )


def _kind(scheme: Scheme) -> tuple[object, ...]:
    return scheme.format, scheme.block, scheme.zero_points, scheme.takes_fp8


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _global_leaf(scheme: Scheme) -> str:
    return "weight_global_scale" if scheme.global_divides else "weight_scale_2"


def _refuse_other_tensors(tensors: Tensors, module: str, scheme: Scheme) -> None:
    known = {"qweight", "scales", "qzeros", "g_idx", *UNUSED_LEAVES, *BIASES} if scheme.is_qweight else _KNOWN
    if scheme.is_nvfp4:
        known = known | {_global_leaf(scheme)}
    if scheme.inputs == "fp4":
        known = known | {"input_global_scale"}  # 16-bit inputs have no use for it
    for leaf in sorted(tensors.leaves[module] - known):
        what = "groups in activation order" if leaf.endswith("g_idx") else "a format that has this tensor"
        raise tensors.error(f"{module}.{leaf}", f"cannot be applied: narrowgauge does not run {what}")
    for leaf in tensors.leaves[module].intersection(_ZERO_POINTS[scheme.zero_points :]):
        points = tensors.read(f"{module}.{leaf}")
        # Some symmetric checkpoints store zeros. Packed into words, a stored 0 would mean -8.
        if points.dtype == torch.int32 or points.float().any():
            raise tensors.error(
                f"{module}.{leaf}", "cannot be applied: the settings have no such zero points"
            )


def _require_consecutive_groups(tensors: Tensors, name: str, scheme: Scheme, depth: int) -> None:
    header = tensors.header(name)
    if header.dtype not in ("I32", "I64") or header.shape != (depth,):
        raise tensors.error(name, f"is {header.dtype} {list(header.shape)}; it must be I32 [{depth}]")
    assert scheme.block is not None
    group = scheme.wide_group or scheme.block[1]
    if (tensors.read(name) != torch.arange(depth) // (group if group > 0 else depth)).any():
        raise tensors.error(
            name,
            f"cannot be applied: it is not in runs of group_size, {group}, "
            "and narrowgauge does not run groups in activation order",
        )


def _find_zero(tensors: Tensors, weight: str, scheme: Scheme, grid: tuple[int, ...]) -> str | None:
    name = f"{weight.rpartition('.')[0]}.{'qzeros' if scheme.is_qweight else _ZERO_POINTS[0]}"
    if not scheme.zero_points and not (scheme.is_qweight and name in tensors):
        return None
    header = tensors.header(find_one(tensors, [name], weight))
    dtype, shape = (
        ("I8", grid) if scheme.storage == "int4-bytes" else ("I32", zeros_shape(scheme.storage, *grid))
    )
    if header != (dtype, shape):
        raise tensors.error(name, f"is {header.dtype} {list(header.shape)}; it must be {dtype} {list(shape)}")
    return name


def _find_input_scale(tensors: Tensors, weight: str, scheme: Scheme) -> str | None:
    if not scheme.takes_fp8:
        return None
    module = weight.rpartition(".")[0]
    spellings = [f"{module}.{leaf}" for leaf in _INPUT_SCALES]
    parent, _, role = module.rpartition(".")
    if scheme.inputs == "static if stored" and role in MIXTRAL_NAMES:
        spellings.append(f"{parent}.{MIXTRAL_NAMES[role]}.input_scale")
    if scheme.inputs == "static" or (
        scheme.inputs == "static if stored" and any(n in tensors for n in spellings)
    ):
        name = find_one(tensors, spellings, weight)
        check_single_values(tensors, name, 1)
        return name
    return None


def check_single_values(tensors: Tensors, name: str, count: int) -> None:
    header = tensors.header(name)
    if not header.is_float or math.prod(header.shape) not in (1, count):
        each = f", or one for each of {count} experts" if count > 1 else ""
        raise tensors.error(name, f"is {header.dtype} {list(header.shape)}; it must be one float{each}")
