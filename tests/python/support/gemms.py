"""`narrowgauge selftest`'s GEMMs, and the tests' own choices of them."""

import random

import torch

from narrowgauge.selftest.gemms import *  # noqa: F403
from narrowgauge.selftest.gemms import FUNCTIONS, OUT_DTYPES, counts_around, random_gemm, with_bias
from support.calls import GROUP_LAYOUTS, random_masked_call
from support.memory import column_major, laid_out, padded, transposed, unchanged

KINDS = list(FUNCTIONS)
QUANTIZED_KINDS = ["dense", "grouped", "banded", "masked"]
OPERATIONS = [*KINDS, "masked_moe"]

# Around the height of every tile.
ROWS = [1, 2, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 49, 63, 64, 65, 96, 127, 128, 129, 144, 145, 192, 193]
ROWS += [255, 256, 257, 385, 513]

# A pair names the layouts of a and of b; "fast" sets fast_accumulate. Each of these takes another main loop.
PAIRS_OF_32 = ["group_int4g32", "group_mxfp4", "group_mxfp8"]
PAIRS = ["group_block", "row_row", "tensor_tensor_fast", "tensor_int4", "group_int4g64", *PAIRS_OF_32]
WEIGHT_ONLY_PAIRS = ["bf16_int4g32", "bf16_int4z_fast", "bf16_nvfp4", "bf16_int8g128"]
MAIN_PAIRS = ["group_block", "row_row", "group_int4g64", *PAIRS_OF_32]


def random_operation(device, operation, pair, rows, n, k, *, data="whole"):
    """A GEMM, or a masked layer with H = k and I = n, whose tokens are FP8 beside weights in groups."""
    if operation != "masked_moe":
        return with_bias(random_gemm(device, operation, pair, rows, n, k, data=data))
    a_layout, scheme, *_ = pair.split("_")
    tokens = a_layout if scheme in GROUP_LAYOUTS else "bfloat16"
    counts = counts_around(rows)
    return random_masked_call(device, counts, hidden=k, intermediate=n, tokens=tokens, scheme=scheme)


def thinned(device, cases, on_cpu):
    """All of the cases on a GPU, and a sample of `on_cpu` of them on the CPU. Each test gets the same sample."""
    cases = list(cases)
    return (
        cases if device.type == "cuda" else random.Random(len(cases)).sample(cases, min(on_cpu, len(cases)))
    )


def varied_gemms(device, kind, pair, shapes, **options):
    """A GEMM of each (rows, N, K), with a seeded choice of dtypes, bias and strides, and poison where unused."""
    for rows, n, k in shapes:
        choice = random.Random(f"{kind} {pair} {rows} {n} {k}").choice
        call = random_gemm(
            device,
            kind,
            pair,
            rows,
            n,
            k,
            out_dtype=choice([torch.bfloat16, *OUT_DTYPES]),
            spare=choice([0, 0, 3]),
        )
        if choice([False, True]):
            call = with_bias(call, choice(OUT_DTYPES))
        if call.groups is not None:
            call = call.but(groups=call.groups.to(choice([torch.int32, torch.int64])))
        match choice(["contiguous", "DeepEP", "in poison"]):
            case "DeepEP":
                call = call.with_activations(laid_out(call.a, unchanged, transposed))
            case "in poison":
                call = call.with_layouts(padded, choice([padded, column_major]))
        yield call.with_unused_parts_poisoned().with_options(**options)
