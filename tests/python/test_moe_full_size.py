"""Layers of real models at their real sizes, which only a GPU runs in reasonable time."""

import pytest
import torch

from support.calls import random_call, rows_for, unit_call
from support.checks import assert_accurate_under_every_plan, assert_rows_equal

DEEPSEEK_V3_TP8 = {"experts": 256, "top_k": 8, "hidden": 7168, "intermediate": 256}
QWEN3_30B = {"experts": 128, "top_k": 8, "hidden": 2048, "intermediate": 768}
models = pytest.mark.parametrize("model", [DEEPSEEK_V3_TP8, QWEN3_30B], ids=["deepseek", "qwen3"])


pytestmark = pytest.mark.usefixtures("release_memory")


@models
@pytest.mark.parametrize("batch", [1, 16, 256, 4096])
def test_uniform_routing(gpu, model, batch):
    assert_accurate_under_every_plan(random_call(gpu, tokens=rows_for(batch), **model), batch)


@models
@pytest.mark.parametrize("scheme", ["row", "int4"])
def test_other_schemes(gpu, model, scheme):
    call = random_call(gpu, tokens=2048, scheme=scheme, **model)
    for batch in (1, 16, 256, 2048):
        assert_accurate_under_every_plan(call.rows(0, rows_for(batch)), batch)


@pytest.mark.parametrize(
    ("format", "model"),
    [
        ("int4g32", {"experts": 96, "top_k": 8, "hidden": 7168, "intermediate": 256}),
        ("mxfp4", {"experts": 64, "top_k": 6, "hidden": 4096, "intermediate": 512}),
        ("mxfp8", {"experts": 8, "top_k": 4, "hidden": 6144, "intermediate": 3072}),
    ],
    ids=["kimi-k2.5", "deepseek-v4-flash", "minimax-m3"],
)
def test_formats_in_groups_of_32(gpu, format, model):
    call = random_call(gpu, tokens=1024, scheme=format, **model)
    for batch in (1, 16, 1024):
        assert_accurate_under_every_plan(call.rows(0, rows_for(batch)), batch)


@models
def test_half_of_the_tokens_on_eight_experts(gpu, model):
    call = random_call(gpu, tokens=4096, **model)
    call.ids[::2] = torch.arange(8, device=gpu) * 13
    assert_accurate_under_every_plan(call)


def test_more_tokens_than_the_largest_workspace_holds(gpu):
    call = random_call(gpu, tokens=20_011, **DEEPSEEK_V3_TP8)
    assert_accurate_under_every_plan(call.but(add=torch.randn_like(call.x)))


@pytest.mark.parametrize(("tokens", "top_k"), [(56_000, 8), (300_000, 1)])
def test_more_than_2_31_elements(gpu, tokens, top_k):
    call = unit_call(gpu, [[expert] * top_k for expert in range(4)], repeat=tokens // 4, hidden=7168)
    for plan, forced in call.under_every_plan():
        out = forced.run(call.poisoned_out())
        assert_rows_equal(out, 0.5 * top_k * (call.ids[:, 0] + 1), plan)
