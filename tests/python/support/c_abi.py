"""include/narrowgauge.h through ctypes, for tests that must own the workspace or the quantiser's output."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p

import torch

import narrowgauge as ng
from narrowgauge._library import library_path

FORMATS = {
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.float8_e4m3fn: 4,
    torch.int32: 5,
    torch.int64: 6,
    torch.int8: 7,  # two nibbles
    torch.uint8: 8,  # likewise
    torch.float8_e8m0fnu: 9,
}
INT8 = 10


def struct(**fields):
    """Every struct starts with its own size. Returns the type, and a function that makes a pointer to one."""
    kind = type("Struct", (ctypes.Structure,), {"_fields_": [("size", c_size_t), *fields.items()]})
    return POINTER(kind), lambda **values: ctypes.pointer(kind(size=ctypes.sizeof(kind), **values))


Tensor, new_tensor = struct(
    data=c_void_p,
    format=c_int32,
    rank=c_int32,
    shape=c_int64 * 3,
    strides=c_int64 * 3,
    scale=c_void_p,
    scale_strides=c_int64 * 3,
    block=c_int64 * 2,
    scale_format=c_int64,
    zero=POINTER(c_size_t),
    global_scale=POINTER(c_size_t),
)
_, new_context = struct(device=c_int32, stream=c_void_p, workspace=c_void_p, workspace_bytes=c_size_t)
Options, new_options = struct(
    batch_invariant=c_int32, fast_accumulate=c_int32, max_sms=c_int32, expected_rows=c_int32, plan=c_char_p
)
Extras, new_extras = struct(others=c_int64 * 8, weight_only=c_int64)
_, new_moe_args = struct(
    **dict.fromkeys(["x", "gate_up", "down", "weights", "ids", "expert_map", "add", "out"], Tensor),
    **dict.fromkeys(["token_scale", "hidden_scale", "routed_scale"], c_void_p),
    activation=c_int32,
    limit=c_float,
    options=Options,
    extras=Extras,
)
_, new_gemm_args = struct(
    **dict.fromkeys(["a", "b", "bias", "offsets", "counts", "band_groups", "out"], Tensor),
    a_scale=c_void_p,
    options=Options,
    add=Tensor,
    weight_only=c_int64,
)
_, new_masked_moe_args = struct(
    **dict.fromkeys(["x", "gate_up", "down", "counts", "out"], Tensor),
    **dict.fromkeys(["token_scale", "hidden_scale"], c_void_p),
    activation=c_int32,
    limit=c_float,
    options=Options,
    extras=Extras,
)
_, new_quantize_args = struct(
    x=Tensor,
    out=Tensor,
    counts=Tensor,
    static_scale=c_int32,
    pow2=c_int32,
    amax_limit=c_float,
    amax_floor=c_float,
)


@functools.cache
def library():
    loaded = ctypes.CDLL(str(library_path()))
    loaded.ng_last_error.restype = c_char_p
    return loaded


def invoke(function, *args):
    if getattr(library(), function)(*args) != 0:
        raise ValueError(library().ng_last_error().decode())


def describe(value, nibbles=True):
    if value is None:
        return None
    scales = {}
    if isinstance(value, ng.QTensor):
        scales = {
            "scale": value.scale.data_ptr(),
            "scale_strides": value.scale.stride(),
            "block": tuple(value.block),
            "scale_format": FORMATS[value.scale.dtype],
        }
        # A struct cannot name its own type in `struct`.
        scales |= {
            name: ctypes.cast(describe(table, nibbles=False), POINTER(c_size_t))
            for name, table in (("zero", value.zero), ("global_scale", value.global_scale))
            if table is not None
        }
        value, nibbles = value.data, value.format != "int8"
    shape, strides = tuple(value.shape), value.stride()
    if nibbles and value.dtype in (torch.int8, torch.uint8):
        shape, strides = (*shape[:-1], 2 * shape[-1]), (*(2 * stride for stride in strides[:-1]), 1)
    kind = INT8 if value.dtype == torch.int8 and not nibbles else FORMATS[value.dtype]
    layout = {"rank": value.dim(), "shape": shape, "strides": strides}
    return new_tensor(data=value.data_ptr(), format=kind, **layout, **scales)


def arguments(call, **tensors):
    """For a call with SiLU and dynamic scales, and no other options than these."""
    plan = call.options.plan and call.options.plan.encode()
    options = new_options(plan=plan, fast_accumulate=call.options.fast_accumulate)
    return {name: describe(value) for name, value in tensors.items()} | {"options": options}


def extras_of(call):
    return new_extras(weight_only=not call.experts.quantize_inputs)


def moe_args(call, out):
    tensors = {"x": call.x, "gate_up": call.experts.gate_up, "down": call.experts.down, "out": out}
    tensors |= {"weights": call.weights, "ids": call.ids, "expert_map": call.expert_map, "add": call.add}
    return new_moe_args(**arguments(call, **tensors), extras=extras_of(call))


def masked_moe_args(call, out):
    weights = {"gate_up": call.experts.gate_up, "down": call.experts.down}
    return new_masked_moe_args(
        **arguments(call, x=call.x, counts=call.counts, out=out, **weights), extras=extras_of(call)
    )


def gemm_args(call, out):
    name = {"grouped": "offsets", "masked": "counts", "banded": "band_groups"}.get(call.kind, "offsets")
    return new_gemm_args(
        **arguments(call, a=call.a, b=call.b, bias=call.bias, out=out, **{name: call.groups}),
        weight_only=call.weight_only,
    )


def operation_of(call, out):
    """The C ABI's name for a GEMM or a layer, and its arguments."""
    if call.function is ng.moe:
        return "moe", moe_args(call, out)
    if call.function is ng.masked_moe:
        return "masked_moe", masked_moe_args(call, out)
    return "gemm", gemm_args(call, out)


def quantize_args(x, out, counts=None):
    return new_quantize_args(x=describe(x), out=describe(out), counts=describe(counts))


def device_number(device):
    return -1 if device.type == "cpu" else torch.cuda.current_device()


def workspace_bytes(operation, args, device):
    size = c_size_t()
    invoke(f"ng_{operation}_workspace", args, device_number(device), ctypes.byref(size))
    return size.value


def plans(operation, args, device):
    text = c_char_p()
    invoke(f"ng_{operation}_plans", args, device_number(device), ctypes.byref(text))
    return text.value.decode().splitlines()


def run(operation, args, workspace):
    device = workspace.device
    context = new_context(
        device=device_number(device),
        stream=None if device.type == "cpu" else torch.cuda.current_stream().cuda_stream,
        workspace=workspace.data_ptr(),
        workspace_bytes=workspace.numel(),
    )
    invoke(f"ng_{operation}", args, context)
