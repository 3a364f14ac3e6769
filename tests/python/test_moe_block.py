"""`Router`, `moe_block` and `nn.MoEBlock`."""

import dataclasses

import pytest
import torch

import narrowgauge as ng
from support import reference
from support.calls import random_experts, random_values, random_weight, whole_groups
from support.checks import assert_accurate, assert_same_bits, refused
from support.exact import assert_rows_within, each_plan, repeatably
from support.memory import Guarded, at_an_odd_offset, transposed

# The number of experts, top-k, the settings, and which biases there are.
ROUTERS = {
    "deepseek-v3": (256, 8, {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}, ["bias"]),
    "deepseek-v2": (
        160,
        6,
        {"groups": 8, "top_groups": 3, "group_scoring": "max", "renormalize": False, "scale": 16},
        [],
    ),
    "deepseek-v4": (384, 6, {"scoring": "sqrtsoftplus", "scale": 1.5}, ["bias"]),
    "kimi-k3": (896, 16, {"scoring": "sigmoid"}, ["bias"]),
    "gpt-oss": (32, 4, {}, ["logit_bias"]),
    "qwen3-next": (512, 10, {}, []),
    "llama-4": (16, 1, {"scoring": "sigmoid", "renormalize": False}, []),
    "small": (6, 2, {}, []),
}


def random_router(device, name, hidden, dtype=torch.bfloat16):
    count, top_k, settings, biases = ROUTERS[name]
    rows = {bias: torch.randn(count, device=device) / 8 for bias in biases}
    return ng.Router(
        (torch.randn(count, hidden, device=device) / hidden**0.5).to(dtype), top_k, **settings, **rows
    )


def route_with(route, router, logits):
    names = ("scoring", "renormalize", "bias", "groups", "top_groups", "scale", "group_scoring")
    logits = logits if router.logit_bias is None else logits + router.logit_bias
    return route(logits, router.top_k, **{name: getattr(router, name) for name in names})


def expected_block(x, experts, weights, ids, shared=None, shared_gate=None, expert_map=None, add=None):
    total = reference.moe(x, experts, weights, ids, expert_map=expert_map, add=add)
    if shared is None:
        return total
    factor = (
        torch.ones_like(total[:, 0]) if shared_gate is None else (x.double() @ shared_gate.double()).sigmoid()
    )
    return total + reference.moe(x, shared, factor[:, None], torch.zeros_like(ids[:, :1]))


def small_block(device, scheme="block", hidden=256, intermediate=128):
    hidden, intermediate = whole_groups(hidden, scheme), whole_groups(intermediate, scheme)
    experts, shared = (random_experts(device, count, hidden, intermediate, scheme) for count in (6, 1))
    gate = (torch.randn(hidden, device=device) / hidden**0.5).bfloat16()
    return random_router(device, "small", hidden), experts, {"shared": shared, "shared_gate": gate}


@pytest.mark.parametrize("name", ROUTERS)
def test_it_routes_as_route_does(device, name):
    router = random_router(device, name, 64)
    experts = random_experts(device, len(router.weight), 64, 64, "row")
    x, logits = random_values((70, 64), device), torch.randn(70, len(router.weight), device=device) * 2
    logits[0], logits[1], logits[2, ::3] = 0.5, torch.nan, 1.0
    out, weights, ids = ng.moe_block(x, router, experts, logits=logits, return_routing=True)
    same_weights, same_ids = route_with(ng.route, router, logits)
    assert_same_bits(ids, same_ids)
    assert_same_bits(weights, same_weights)
    assert out[1].isnan().all()
    assert ids[1].tolist() == list(range(router.top_k))

    finite = torch.arange(70, device=device) != 1
    true_weights, true_ids, close = route_with(reference.route, router, logits[finite])
    assert torch.equal(ids[finite][~close].long(), true_ids[~close])
    torch.testing.assert_close(weights[finite][~close].double(), true_weights[~close], rtol=1e-5, atol=0)
    assert_accurate(out[finite], reference.moe(x, experts, weights, ids)[finite])


@pytest.mark.parametrize(
    ("dtype", "router_dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.bfloat16),
    ],
)
@pytest.mark.parametrize(("count", "hidden"), [(250, 2064), (7, 48)])
def test_the_logits_are_fp32_at_any_batch(device, dtype, router_dtype, count, hidden):
    weight = (torch.randn(count, hidden, device=device) / hidden**0.5).to(router_dtype)
    router = ng.Router(
        weight,
        min(count, 32),
        scoring="sigmoid",
        renormalize=False,
        logit_bias=torch.randn(count, device=device).half(),
    )
    experts, nowhere = random_experts(device, 1, hidden, 64, "row"), torch.full((count,), -1, device=device)
    gate = torch.randn(hidden, device=device).to(router_dtype) / 32
    for tokens in (1, 17, 70, 300, 2100) if device.type == "cuda" else (1, 19):
        x = random_values((tokens, hidden), device, dtype)
        scores = (x.double() @ weight.double().T + router.logit_bias).sigmoid()
        for options in (None, ng.Options(batch_invariant=True), ng.Options(max_sms=5)):
            out, weights, ids = ng.moe_block(
                x,
                router,
                experts,
                shared=experts,
                shared_gate=gate,
                expert_map=nowhere,
                options=options,
                return_routing=True,
            )
            torch.testing.assert_close(weights.double(), scores.gather(1, ids.long()), rtol=1e-4, atol=0)
            torch.testing.assert_close(weights.double(), scores.topk(router.top_k).values, rtol=1e-4, atol=0)
        if tokens >= 70:
            assert_accurate(out, expected_block(x, experts, weights, ids, experts, gate, nowhere))


@pytest.mark.parametrize(
    "scheme", ["block", "row", "row_tensor", "int4", "int4g64", "int4g32", "mxfp4", "mxfp8", "nvfp4", "int8"]
)
def test_a_shared_expert_like_the_others_under_every_plan(device, scheme):
    router, experts, rest = small_block(device, scheme, 672, 288)
    x = random_values((140, router.weight.shape[1]), device)
    add = torch.randn_like(x) / 8
    for batch in (7, 140) if device.type == "cuda" else (140,):
        for options in each_plan(ng.moe_block, x[:batch], router, experts, **rest):
            out = Guarded(x.shape, x.dtype, device)
            results = [
                ng.moe_block(
                    rows, router, experts, **rest, add=added, out=into, options=options, return_routing=True
                )
                for rows, added, into in zip(
                    x.split(batch), add.split(batch), out.tensor.split(batch), strict=True
                )
            ]
            _, weights, ids = map(torch.cat, zip(*results, strict=True))
            assert out.intact()
            assert_accurate(out.tensor, expected_block(x, experts, weights, ids, **rest, add=add), options)


@pytest.mark.parametrize("batch", [4, 128])
@pytest.mark.parametrize(
    "kind",
    [
        "none",
        "no gate",
        "wider",
        "other format",
        "weight-only",
        "biases",
        "on the input",
        "own activation",
        "skewed scales",
        "one local",
    ],
)
def test_any_shared_expert_and_an_expert_map(device, kind, batch):
    router, experts, rest = small_block(device, "mxfp4")
    shared, expert_map = rest["shared"], torch.tensor([4, -1, 0, 1, 9, 2], device=device)
    match kind:
        case "none":
            rest = {}
        case "no gate":
            rest = {"shared": shared}
        case "wider":
            rest["shared"] = random_experts(device, 1, 256, 384, "mxfp4")
        case "other format":
            rest["shared"] = random_experts(device, 1, 256, 128)
        case "weight-only":
            rest["shared"] = dataclasses.replace(shared, quantize_inputs=False)
        case "biases":
            experts = dataclasses.replace(experts, biases=(None, torch.randn(6, 256, device=device) / 4))
        case "on the input":
            experts, rest = dataclasses.replace(experts, weight_on_input=True), {"shared": shared}
        case "own activation":
            rest["shared"] = ng.Experts(
                random_weight((1, 128, 256), device, "mxfp4"), shared.down, gated=False, activation="relu2"
            )
        case "skewed scales":
            moved = (
                dataclasses.replace(w, scale=at_an_odd_offset(w.scale)) for w in (shared.gate_up, shared.down)
            )
            rest["shared"] = ng.Experts(*moved)
        case "one local":
            experts = random_experts(device, 1, 256, 128, "mxfp4")
    x = random_values((128, 256), device)
    results = [
        ng.moe_block(rows, router, experts, **rest, expert_map=expert_map, return_routing=True)
        for rows in x.split(batch)
    ]
    out, weights, ids = map(torch.cat, zip(*results, strict=True))
    assert_accurate(out, expected_block(x, experts, weights, ids, **rest, expert_map=expert_map))


@pytest.mark.parametrize("tokens", [3, 90])
@pytest.mark.parametrize("intermediate", [128, 256])
def test_bits_repeat_and_nan_stays_in_its_token(device, tokens, intermediate):
    router, experts, rest = small_block(device, hidden=2048)
    rest["shared"] = random_experts(device, 1, 2048, intermediate)
    x, add = (random_values((tokens, 2048), device) for _ in range(2))
    eager = repeatably(device, lambda: ng.moe_block(x, router, experts, **rest, add=add))
    for alias in (0, 1):
        copies = x.clone(), add.clone()
        assert_same_bits(
            ng.moe_block(copies[0], router, experts, **rest, add=copies[1], out=copies[alias]), eager
        )

    invariant = {"options": ng.Options(batch_invariant=True), **rest}
    assert_same_bits(
        ng.moe_block(x[:1], router, experts, **invariant),
        ng.moe_block(x.repeat(30, 1), router, experts, **invariant)[:1],
    )

    clean = ng.moe_block(x, router, experts, **invariant)
    x[0, 5] = torch.nan
    assert_same_bits(ng.moe_block(x, router, experts, **invariant)[1:], clean[1:])
    # Otherwise a token's new experts may change the order of the others' sums.
    out = ng.moe_block(x, router, experts, **rest, add=add)
    assert out[0].isnan().all()
    assert_rows_within(out[1:], eager[1:].double(), 4e-3)


def test_strided_arguments_and_no_tokens(device):
    router, experts, rest = small_block(device)
    x = random_values((9, 256), device)
    expected = ng.moe_block(x, router, experts, **rest)
    other = dataclasses.replace(router, weight=transposed(router.weight))
    for gate in (rest["shared_gate"][None], at_an_odd_offset(rest["shared_gate"])[:, None]):
        assert_same_bits(
            ng.moe_block(transposed(x), other, experts, shared=rest["shared"], shared_gate=gate), expected
        )
    out, weights, ids = ng.moe_block(x[:0], router, experts, **rest, return_routing=True)
    assert (out.shape, weights.shape, ids.shape) == ((0, 256), (0, 2), (0, 2))


@pytest.mark.parametrize("return_routing", [False, True])
def test_the_module_loads_its_state_and_compiles(device, return_routing):
    def module():
        router, experts, rest = small_block(device)
        router = dataclasses.replace(
            router,
            scoring="sigmoid",
            bias=torch.randn(6, device=device),
            logit_bias=torch.randn(6, device=device),
        )
        return ng.nn.MoEBlock(router, experts, **rest)

    saved, loaded = module(), module().half()
    loaded.load_state_dict(saved.state_dict())
    compiled = torch.compile(loaded, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        x = random_values((tokens, 256), device)
        rest = {"add": x.flip(0), "return_routing": return_routing}
        expected = ng.moe_block(
            x,
            saved.router,
            saved.routed.experts,
            shared=saved.shared.experts,
            shared_gate=saved.shared_gate,
            **rest,
        )
        for run in (loaded, compiled):
            torch.testing.assert_close(run(x, **rest), expected, rtol=0, atol=0)
    torch.compiler.reset()


def test_mismatched_shapes_are_refused(device):
    router, experts, rest = small_block(device)
    x, shared = random_values((4, 256), device), rest["shared"]
    for (argument, value), given in {
        ("x", r"\[4, 128\]"): {"x": x[:, :128]},
        ("x", "float32"): {"x": x.float()},
        ("router", r"\[6, 128\]"): {"router": ng.Router(router.weight[:, :128], 2)},
        ("expert_map", "5 experts"): {"router": ng.Router(router.weight[:5], 2)},
        ("expert_map", r"\[7\]"): {"expert_map": torch.zeros(7, dtype=torch.int32, device=device)},
        ("logits", r"\[4, 5\]"): {"logits": x[:, :5].clone()},
        ("shared", "6 experts"): {"shared": experts},
        ("shared", "H = 128"): {"shared": random_experts(device, 1, 128, 128)},
        ("shared", "weight_on_input"): {"shared": dataclasses.replace(shared, weight_on_input=True)},
        ("shared_gate", "shared expert"): {"shared_gate": x[0].clone()},
        ("shared_gate", r"\[128\]"): {"shared": shared, "shared_gate": x[0, :128].clone()},
        ("add", r"\[3, 256\]"): {"add": x[:3].clone()},
        ("out", "overlaps"): {"out": router.weight[:4]},
        ("plan", "nonsense"): {"options": ng.Options(plan="nonsense")},
        ("router", "Tensor"): {"router": router.weight},
    }.items():
        with refused(argument, value):
            ng.moe_block(**{"x": x, "router": router, "experts": experts} | given)
    for (argument, value), given in {
        ("top_k", "7"): {"top_k": 7},
        ("groups", "4"): {"groups": 4},
        ("top_k", "2 experts"): {"top_k": 3, "groups": 3},
        ("logit_bias", r"\[5\]"): {"logit_bias": x[0, :5]},
        ("group_scoring", "best"): {"group_scoring": "best"},
    }.items():
        with refused(argument, value):
            dataclasses.replace(router, **given)


@pytest.mark.parametrize("tokens", [3, 40, 3000])
@pytest.mark.parametrize("shared_width", [128, 64])
def test_padding_goes_to_no_expert(device, tokens, shared_width):
    router, experts, parts = small_block(device)
    parts["shared"] = random_experts(device, 1, 256, shared_width)
    x, add = random_values((tokens, 256), device), random_values((tokens, 256), device)
    parts |= {"add": add, "return_routing": True, "options": ng.Options(batch_invariant=True)}
    whole, _, all_ids = ng.moe_block(x, router, experts, **parts)
    padding = (torch.arange(2 * tokens, device=device) % 3 == 1)[::2]
    x[padding] = torch.nan
    out, _, ids = ng.moe_block(x, router, experts, **parts, padding=padding)
    assert_same_bits(out, torch.where(padding[:, None], add, whole))
    assert torch.equal(ids, all_ids.masked_fill(padding[:, None], -1))


def test_padding_is_a_bool_for_each_token(device):
    router, experts, _ = small_block(device)
    x, module = random_values((4, 256), device), ng.nn.MoEBlock(router, experts)
    marks = torch.tensor([False, False, True, True], device=device)
    for call in (module, torch.compile(module, fullgraph=True)):
        assert torch.equal((call(x, padding=marks) == 0).all(1), marks)
    with pytest.raises(ValueError, match="padding has dtype torch.int64; it must be bool"):
        module(x, padding=marks.long())
    with pytest.raises(ValueError, match=r"padding has shape \[3\]; it must be \[T\] = \[4\]"):
        module(x, padding=marks[:3])


def test_zero_points_may_not_be_bool_as_padding_is(device):
    w = random_weight((16, 128), device, "int4z")
    object.__setattr__(w, "zero", w.zero.bool())  # past QTensor's own check
    with refused("zero", "bool"):
        ng.linear(random_values((2, 128), device), w, quantize_inputs=False)


def test_a_router_that_logits_replace_is_not_copied(device):
    router, experts, _ = small_block(device)
    x, logits = random_values((4, 256), device), torch.randn(4, len(router.weight), device=device)
    broadcast = dataclasses.replace(router, weight=x[0, 0].expand_as(router.weight))

    def copies(**given):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ng.moe_block(x, broadcast, experts, **given)
        return sum(event.name == "aten::copy_" for event in profile.events())

    assert (copies(), copies(logits=logits)) == (1, 0)
    assert_same_bits(*(ng.moe_block(x, one, experts, logits=logits) for one in (broadcast, router)))
