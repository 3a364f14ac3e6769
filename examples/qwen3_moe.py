"""Load an FP8 Qwen3-MoE, check its logits, and time it beside transformers' own bf16 and FP8 paths.

The checkpoint is written here, in the published layout: a few layers of Qwen3-30B-A3B's sizes, with random weights
and a small vocabulary, so that the layers are what is timed. Its twin is the same folder, dequantised by
transformers. Needs transformers and accelerate; transformers' FP8 path also needs its `kernels` package and the hub.

    python examples/qwen3_moe.py            # on a GPU
    python examples/qwen3_moe.py --tiny     # small enough for a CPU
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, PreTrainedModel, Qwen3MoeConfig

import narrowgauge.transformers

REAL = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
TINY = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2}
VOCABULARY = 4096
BLOCK = 128
CHECKED_TOKENS = 128
CACHE_LENGTH = 256  # a decode step attends to all of it
BURSTS, CALLS = 5, 10
# Rounding to FP8 moves a GEMM by about 3%, and a few layers put about ten GEMMs in series.
WORST_ROW_BOUND = 0.15


def fp8_tensors(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    blocks = weight.float().unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
    scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
    data = (blocks / scale).to(torch.float8_e4m3fn).view(weight.shape)
    return {f"{name}.weight": data.cpu(), f"{name}.weight_scale_inv": scale[:, 0, :, 0].cpu()}


def write_checkpoint(folder: Path, config: Qwen3MoeConfig, device: torch.device) -> None:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device) * shape[-1] ** -0.5

    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    tensors = {}
    for name, parameter in skeleton.named_parameters():
        module, _, leaf = name.rpartition(".")
        if leaf == "down_proj":
            count, hidden, width = parameter.shape
            for expert in range(count):
                tensors |= fp8_tensors(f"{module}.{expert}.gate_proj", random(width, hidden))
                tensors |= fp8_tensors(f"{module}.{expert}.up_proj", random(width, hidden))
                tensors |= fp8_tensors(f"{module}.{expert}.down_proj", random(hidden, width))
        elif module.endswith("_proj"):
            tensors |= fp8_tensors(module, random(*parameter.shape))
        elif leaf == "weight":
            value = torch.ones(parameter.shape) if parameter.dim() == 1 else random(*parameter.shape)
            tensors[name] = value.to("cpu", torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | {"quantization_config": settings}))


def logits_match(ours: PreTrainedModel, twin: PreTrainedModel) -> bool:
    """Random routers have many near ties, and a flipped choice moves its row. So the bound is on shared routing."""
    ids = torch.randint(VOCABULARY, (1, CHECKED_TOKENS), device=ours.device)
    routings = []
    hooks = [
        layer.mlp.gate.register_forward_hook(lambda module, inputs, routing: routings.append(routing))
        for layer in ours.model.layers
    ]
    logits = ours(ids).logits[0].float()

    def worst_row(routing: str) -> float:
        wanted = twin(ids).logits[0].float()
        errors = (logits - wanted).norm(dim=1) / wanted.norm(dim=1)
        print(
            f"Logits' relative error, {routing}: median row {errors.median():.3f}, worst {errors.max():.3f}"
        )
        return errors.max().item()

    worst_row("each model routing for itself")
    hooks += [layer.mlp.gate.register_forward_hook(lambda *_: routings.pop(0)) for layer in twin.model.layers]
    worst = worst_row("with the same routing")
    for hook in hooks:
        hook.remove()
    return worst < WORST_ROW_BOUND


def milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median burst's wall time for a call, after a burst to warm up."""
    times = []
    for _ in range(1 + BURSTS):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / CALLS * 1e3)
    return statistics.median(times[1:])


def time_prefill(model: PreTrainedModel, tokens: int) -> float:
    ids = torch.randint(VOCABULARY, (1, tokens), device=model.device)
    return milliseconds(lambda: model(ids, logits_to_keep=1), model.device)


def time_decode(model: PreTrainedModel, batch: int, *, graph: bool) -> float:
    """One step on a static cache. With the mask and the position given, the step never waits for the host."""
    device = model.device
    cache = transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH)
    ids = torch.randint(VOCABULARY, (batch, 1), device=device)
    position = torch.zeros_like(ids)
    mask = torch.ones(batch, 1, 1, CACHE_LENGTH, dtype=torch.bool, device=device)

    def step() -> None:
        logits = model(ids, attention_mask=mask, position_ids=position, past_key_values=cache).logits
        ids.copy_(logits.argmax(dim=-1))

    if not graph:
        return milliseconds(step, device)
    step()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        step()
    return milliseconds(captured.replay, device)


def report(title: str, model: PreTrainedModel, experts: str | None, args: argparse.Namespace) -> None:
    if experts:
        model.set_experts_implementation(experts)
    timers = [
        functools.partial(time_decode, model, args.batch, graph=False),
        functools.partial(time_decode, model, args.batch, graph=True)
        if model.device.type == "cuda"
        else None,
        # batched_mm copies an expert for each token, so generate() uses it only to decode.
        functools.partial(time_prefill, model, args.tokens) if experts != "batched_mm" else None,
    ]
    print(f"{title:<42}", end="")
    for timer in timers:
        try:
            print(f"{timer():>14.3f}" if timer else f"{'-':>14}", end="", flush=True)
        except Exception as error:
            if experts is None:
                raise
            print(f"  does not run here: {type(error).__name__}: {str(error).splitlines()[0]}", end="")
            break
    print(flush=True)


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, help="default: 3, or 1 with --tiny")
    parser.add_argument("--batch", type=int, default=1, help="sequences in a decode step")
    parser.add_argument("--tokens", type=int, help="in a prefill (default: 4096, or 16 with --tiny)")
    parser.add_argument("--tiny", action="store_true", help="small layers")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    args = parser.parse_args(argv)
    args.layers = args.layers or (1 if args.tiny else 3)
    args.tokens = args.tokens or (16 if args.tiny else 4096)
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)

    heads = {"num_attention_heads": 2 if args.tiny else 32, "num_key_value_heads": 1 if args.tiny else 4}
    sizes = (TINY if args.tiny else REAL) | heads | {"head_dim": 128, "vocab_size": VOCABULARY}
    config = Qwen3MoeConfig(num_hidden_layers=args.layers, norm_topk_prob=True, dtype="bfloat16", **sizes)
    on_gpu = args.device.type == "cuda"
    machine = torch.cuda.get_device_name(args.device) if on_gpu else "CPU"
    print(
        f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}, {args.layers} layers"
    )

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, args.device)
        start = time.perf_counter()
        ours = narrowgauge.transformers.load(folder, args.device)
        print(f"Loaded {ours.get_memory_footprint() / 1e6:.0f} MB in {time.perf_counter() - start:.1f} s")
        theirs = functools.partial(AutoModelForCausalLM.from_pretrained, folder, device_map=args.device)
        twin = theirs(quantization_config=FineGrainedFP8Config(dequantize=True), dtype=torch.bfloat16)
        matches = logits_match(ours, twin)

        print(f"\n{f'ms; decode of {args.batch}, prefill of {args.tokens}':<42}", end="")
        print("".join(f"{title:>14}" for title in ("decode", "in a graph", "prefill")))
        report("narrowgauge", ours, None, args)
        for experts in ("batched_mm", "grouped_mm"):
            report(f"transformers bf16, {experts}", twin, experts, args)
        if on_gpu:  # elsewhere transformers dequantises
            fp8 = theirs()
            for experts in ("narrowgauge", "batched_mm", "grouped_mm"):
                report(f"transformers FP8, {experts} experts", fp8, experts, args)
    if not matches:
        print(f"error: with the same routing, every row must be within {WORST_ROW_BOUND}", file=sys.stderr)
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
