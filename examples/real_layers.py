"""Run trained weights and real activations through ``ng.moe`` and report the error.

Four consecutive gated MLPs of a small public language model serve as the experts of one MoE layer. The
tokens are the inputs that those MLPs saw while the model read a short text, outliers included.

    python examples/real_layers.py                  # downloads the model; needs transformers
    python examples/real_layers.py --export FILE    # saves a few layers
    python examples/real_layers.py --layers FILE    # runs saved layers, with no network
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import narrowgauge as ng

TEXT = (
    "The line from the quarry to the harbour was laid in 1863, with its rails only two feet apart, because "
    "nothing wider could follow the curves of the valley. Loaded wagons rolled down under their own weight, "
    "and horses hauled the empty ones back. When steam engines arrived, the engineers doubted that so small "
    "a machine could pull 40 tons of slate up a gradient of 1 in 80. It could, and visitors came from India, "
    "Mexico and Russia to ask how. The answer was simple: carry only what the load requires."
)
TOKENS_PER_MLP = 96
EXPERTS_PER_LAYER = 4
EXPORTED_LAYERS = 2  # 24 MB
MEDIAN_BOUND, WORST_BOUND = 6e-3, 1e-1  # see docs/numerics.md


class ModelUnavailableError(RuntimeError):
    """None of the models could be downloaded."""


@dataclass(frozen=True)
class Mlp:
    """One trained MLP, with the inputs that it saw."""

    gate_up: torch.Tensor
    down: torch.Tensor
    inputs: torch.Tensor


@dataclass(frozen=True)
class Layer:
    """The arguments of one ``ng.moe`` call, and what the weights gave before they were quantised."""

    name: str
    x: torch.Tensor
    experts: ng.Experts
    weights: torch.Tensor
    ids: torch.Tensor
    unquantised: torch.Tensor

    def arguments(self, device: str) -> tuple[torch.Tensor, ng.Experts, torch.Tensor, torch.Tensor]:
        return self.x.to(device), self.experts.to(device), self.weights.to(device), self.ids.to(device)


def float64_moe(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    *,
    activation: str,
    quantise: bool,
) -> torch.Tensor:
    """The layer in float64, with or without rounding the tokens and hidden activations to FP8."""

    def operand(values: torch.Tensor) -> torch.Tensor:
        return (
            ng.quantize(values.float(), ng.PER_GROUP).dequantize().double() if quantise else values.double()
        )

    tokens = operand(x)
    out = torch.zeros_like(tokens)
    for expert in range(len(down)):
        rows, slots = torch.where(ids == expert)
        gate, up = (tokens[rows] @ gate_up[expert].double().T).chunk(2, dim=1)
        if activation == "silu":
            gate = torch.nn.functional.silu(gate)
        else:
            gate = torch.nn.functional.gelu(gate, approximate="tanh")
        out.index_add_(0, rows, weights[rows, slots, None] * (operand(gate * up) @ down[expert].double().T))
    return out


def capture_mlps(model_name: str) -> tuple[list[Mlp], str]:
    """Reads TEXT with the model. Returns its MLPs and the name of their activation."""
    import transformers  # saved layers run without it

    if "t5" in model_name:
        model = transformers.T5EncoderModel.from_pretrained(model_name, dtype=torch.float32)
        modules = [block.layer[-1].DenseReluDense for block in model.encoder.block]
        projections, activation = ("wi_0", "wi_1", "wo"), "gelu_tanh"
    else:
        model = transformers.AutoModel.from_pretrained(model_name, dtype=torch.float32)
        modules = [layer.mlp for layer in model.layers]
        projections, activation = ("gate_proj", "up_proj", "down_proj"), "silu"

    mlps: list[Mlp] = []

    def record(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        gate, up, down = (getattr(module, name).weight.detach() for name in projections)
        mlps.append(Mlp(torch.cat([gate, up]), down, inputs[0][0, :TOKENS_PER_MLP].bfloat16()))

    for module in modules:
        module.register_forward_pre_hook(record)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    with torch.no_grad():
        model(input_ids=tokenizer(TEXT, return_tensors="pt").input_ids)
    return mlps, activation


def build_layer(name: str, mlps: list[Mlp], activation: str) -> Layer:
    """Sends each token mostly to the MLP that it was meant for, and partly to the next one."""
    x = torch.cat([mlp.inputs for mlp in mlps])
    own = torch.arange(len(mlps), dtype=torch.int32).repeat_interleave(len(mlps[0].inputs))
    ids = torch.stack([own, (own + 1) % len(mlps)], dim=1)
    weights = torch.tensor([0.75, 0.25]).repeat(len(x), 1)
    gate_up, down = torch.stack([mlp.gate_up for mlp in mlps]), torch.stack([mlp.down for mlp in mlps])
    experts = ng.Experts(
        ng.quantize(gate_up, ng.PER_BLOCK), ng.quantize(down, ng.PER_BLOCK), activation=activation
    )
    unquantised = float64_moe(x, gate_up, down, weights, ids, activation=activation, quantise=False)
    return Layer(name, x, experts, weights, ids, unquantised.float())


def download_layers(count: int | None = None) -> list[Layer]:
    """All the layers of the first model that can be had, or `count` of them spread evenly over its depth."""
    failures = []
    for model_name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"):
        try:
            mlps, activation = capture_mlps(model_name)
        except OSError as error:
            failures.append(f"{model_name}: {error}")
            continue
        starts = range(len(mlps) % EXPERTS_PER_LAYER, len(mlps), EXPERTS_PER_LAYER)
        count = count or len(starts)
        return [
            build_layer(
                f"{model_name.split('/')[1]} MLPs {start}-{start + EXPERTS_PER_LAYER - 1}",
                mlps[start : start + EXPERTS_PER_LAYER],
                activation,
            )
            for start in (starts[(index + 1) * len(starts) // count - 1] for index in range(count))
        ]
    raise ModelUnavailableError("no model could be downloaded\n" + "\n".join(failures))


def save_layers(layers: list[Layer], path: Path) -> None:
    tensors, metadata = {}, {"layers": str(len(layers))}
    for index, layer in enumerate(layers):
        parts = {
            "x": layer.x,
            "gate_up": layer.experts.gate_up.data,
            "gate_up_scale": layer.experts.gate_up.scale,
            "down": layer.experts.down.data,
            "down_scale": layer.experts.down.scale,
            "weights": layer.weights,
            "ids": layer.ids,
            "unquantised": layer.unquantised,
        }
        tensors |= {f"{index}.{part}": tensor.contiguous() for part, tensor in parts.items()}
        metadata |= {f"{index}.name": layer.name, f"{index}.activation": layer.experts.activation}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata)


def load_layers(path: Path) -> list[Layer]:
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata()

        def load(index: int) -> Layer:
            def tensor(part: str) -> torch.Tensor:
                # A tensor mapped from the file need not be 16-byte aligned, and weights must be.
                return file.get_tensor(f"{index}.{part}").clone()

            gate_up = ng.QTensor(tensor("gate_up"), tensor("gate_up_scale"), ng.PER_BLOCK)
            down = ng.QTensor(tensor("down"), tensor("down_scale"), ng.PER_BLOCK)
            experts = ng.Experts(gate_up, down, activation=metadata[f"{index}.activation"])
            name = metadata[f"{index}.name"]
            return Layer(name, tensor("x"), experts, tensor("weights"), tensor("ids"), tensor("unquantised"))

        return [load(index) for index in range(int(metadata["layers"]))]


def median_and_worst_error(out: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """Over the rows, in relative L2."""
    errors = (out.double() - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.median().item(), errors.max().item()


def report(layers: list[Layer]) -> bool:
    """Prints a line for each layer and device. Returns whether all of them are within the promised error."""
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    width = max(len(layer.name) for layer in layers)
    print(f"{'Row error, relative L2':{width + 8}}{'against float64':>20}{'against unquantised':>22}")
    print(f"{'layer':{width}}  device{'median':>10}{'worst':>10}{'median':>12}{'worst':>10}")
    all_within = True
    for layer in layers:
        experts = layer.experts
        gate_up, down = experts.gate_up.dequantize(), experts.down.dequantize()
        exact = float64_moe(
            layer.x, gate_up, down, layer.weights, layer.ids, activation=experts.activation, quantise=True
        )
        for device in devices:
            out = ng.moe(*layer.arguments(device)).cpu()
            median, worst = median_and_worst_error(out, exact)
            total_median, total_worst = median_and_worst_error(out, layer.unquantised)
            within = median <= MEDIAN_BOUND and worst <= WORST_BOUND
            all_within &= within
            print(
                f"{layer.name:{width}}  {device:6}{median:10.1e}{worst:10.1e}{total_median:12.1e}{total_worst:10.1e}"
                f"  {'ok' if within else 'OUT OF BOUNDS'}"
            )
    print(f"Promised against float64: median {MEDIAN_BOUND:.0e}, worst {WORST_BOUND:.0e}.")
    return all_within


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--export", type=Path, metavar="FILE", help="save a few layers as safetensors, and exit"
    )
    source.add_argument("--layers", type=Path, metavar="FILE", help="run the layers that --export saved")
    args = parser.parse_args(argv)
    try:
        if args.export:
            save_layers(download_layers(EXPORTED_LAYERS), args.export)
            print(f"Wrote {args.export} ({args.export.stat().st_size / 1e6:.1f} MB)")
            return 0
        layers = load_layers(args.layers) if args.layers else download_layers()
    except (ModelUnavailableError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if report(layers) else 1


if __name__ == "__main__":
    sys.exit(main())
