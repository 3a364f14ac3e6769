"""Layers as each kind of checkpoint stores them, with the values that they stand for."""

import multiprocessing
from dataclasses import dataclass, fields, make_dataclass

import torch

import narrowgauge as ng
from support import reference
from support.adapters import assert_product, values_of
from support.calls import random_ids, random_values, random_weight
from support.checks import assert_accurate, row_errors

TOKENS, TOP_K, EXPERTS, HIDDEN = 70, 2, 4, 256
STATIC_SCALES = (2.0**-6, 2.0**-5)  # of the tokens and of the hidden activations; exact in bfloat16 too


def fp8(**settings):
    return {"quant_method": "fp8", "activation_scheme": "dynamic"} | settings


def compressed(weights, inputs, stored_as="float-quantized"):
    plain = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    group = {
        "targets": ["Linear"],
        "weights": plain | weights,
        "input_activations": inputs and plain | inputs,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        "config_groups": {"0": group},
        "ignore": [],
    }


@dataclass(frozen=True)
class Format:
    config: dict
    layout: str
    scale_name: str = "weight_scale"
    static: bool = False
    scale_bytes: bool = True  # e8m0 scales are stored as uint8
    weight_only: bool = False  # it does not ask for FP8 activations

    def tensors(self, weight, static_scale):
        """What a checkpoint holds for one [N, K] projection."""
        found = {self.scale_name: weight.scale.reshape(()) if self.layout == "tensor" else weight.scale}
        if weight.scale.dtype == torch.float8_e8m0fnu and self.scale_bytes:
            found[self.scale_name] = weight.scale.view(torch.uint8)
        if self.config.get("format") == "nvfp4-pack-quantized":
            found |= {"weight_packed": weight.data, "weight_global_scale": 1 / weight.global_scale.reshape(1)}
            if self.config["config_groups"]["0"]["input_activations"]:
                found["input_global_scale"] = torch.tensor([1 / static_scale])
        elif self.layout == "nvfp4":
            found |= {"weight": weight.data, "weight_scale_2": weight.global_scale.reshape(())}
            found["input_scale"] = torch.tensor(static_scale)
        elif self.config.get("format") == "mxfp4-pack-quantized":
            found["weight_packed"] = weight.data
        elif self.config.get("format") == "pack-quantized":
            fields = (reference.from_nibbles(weight.data).long() + 8).unflatten(-1, (-1, 8))
            found["weight_packed"] = (fields << torch.arange(0, 32, 4)).sum(-1).int()
        else:
            found["weight"] = weight.data
        return found | ({"input_scale": torch.tensor(static_scale)} if self.static else {})


BY_TOKEN = {"strategy": "token", "dynamic": True}
BY_GROUP = {"strategy": "group", "group_size": 128}
FORMATS = {
    "block": Format(fp8(weight_block_size=[128, 128]), "block", "weight_scale_inv"),
    "ue8m0": Format(fp8(weight_block_size=[128, 128], scale_fmt="ue8m0"), "block", "weight_scale_inv"),
    "tensor": Format(fp8(), "tensor"),
    "static": Format(fp8(activation_scheme="static"), "tensor", static=True),
    "w8a8_fp8": Format({"quant_method": "w8a8_fp8"}, "row"),
    "modelopt": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": []}, "tensor", static=True
    ),
    "w4afp8": Format({"quant_method": "w4afp8"}, "int4", "weight_scale_inv", static=True),
    "ct_channel": Format(compressed({"strategy": "channel"}, BY_TOKEN), "row"),
    "ct_static": Format(compressed({"strategy": "tensor"}, {"strategy": "tensor"}), "tensor", static=True),
    "ct_block": Format(
        compressed({"strategy": "block", "block_structure": [128, 128]}, BY_GROUP | {"dynamic": True}),
        "block",
    ),
    "ct_w4a8": Format(
        compressed(BY_GROUP | {"num_bits": 4, "type": "int"}, BY_TOKEN, "pack-quantized"), "int4"
    ),
}
BY_32 = {"strategy": "group", "group_size": 32}
MX = BY_32 | {"scale_dtype": "torch.uint8"}
INT4 = {"num_bits": 4, "type": "int"}
CT_MXFP4 = MX | {"num_bits": 4}
# Only their MoE layers are taken over.
GROUP_FORMATS = {
    "mxfp4": Format({"quant_method": "mxfp4"}, "mxfp4", weight_only=True),
    "ct_mxfp4": Format(compressed(CT_MXFP4, None, "mxfp4-pack-quantized"), "mxfp4", weight_only=True),
    "ct_mxfp4_fp8": Format(compressed(CT_MXFP4, BY_TOKEN, "mxfp4-pack-quantized"), "mxfp4"),
    "ct_mxfp8": Format(compressed(MX, MX | {"dynamic": True}, "mxfp8-quantized"), "mxfp8"),
    "ct_mxfp8_a16": Format(compressed(MX, None, "mxfp8-quantized"), "mxfp8", weight_only=True),
    "ct_w4a16": Format(compressed(BY_32 | INT4, None, "pack-quantized"), "int4g32", weight_only=True),
    "ct_w4a16_g128": Format(compressed(BY_GROUP | INT4, None, "pack-quantized"), "int4", weight_only=True),
}
CT_NVFP4 = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
MODELOPT_NVFP4 = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}
NVFP4_FORMATS = {
    name: Format(config, "nvfp4", weight_only=True)
    for name, config in {
        "modelopt_nvfp4": MODELOPT_NVFP4,
        "ct_nvfp4": compressed(CT_NVFP4, CT_NVFP4 | {"dynamic": "local"}, "nvfp4-pack-quantized"),
        "ct_nvfp4_a16": compressed(CT_NVFP4, None, "nvfp4-pack-quantized"),
    }.items()
}
# The plug-ins leave this one to the engine.
INT8 = Format(
    compressed({"strategy": "channel", "type": "int"}, BY_TOKEN | {"type": "int"}, "int-quantized"), "row"
)


def stacked(parts, join):
    """Several QTensors as one. A scale for a whole part becomes one for each of its rows."""
    block = ng.PER_ROW if parts[0].block == ng.PER_TENSOR else parts[0].block
    scales = [part.scale.expand(reference.scale_shape(part.shape, block)) for part in parts]
    second = None
    if parts[0].global_scale is not None:
        second = join([part.global_scale.expand(*part.shape[:-1], 1) for part in parts])
    data = join([part.data for part in parts])
    return ng.QTensor(data, join(scales), block, parts[0].format, global_scale=second)


class StoredLinear:
    """Two projections that an engine fuses into one layer."""

    WIDTHS = [128, 256]

    def __init__(self, form, scale_dtype=torch.float32):
        self.form, self.bias = form, torch.randn(sum(self.WIDTHS)).bfloat16()
        self.parts = [random_weight((width, HIDDEN), "cpu", form.layout) for width in self.WIDTHS]
        for part in self.parts:
            part.scale.copy_(part.scale.to(scale_dtype))
        self.x = random_values((5, HIDDEN), "cpu")

    def load_into(self, layer):
        for index, (part, bias) in enumerate(zip(self.parts, self.bias.split(self.WIDTHS), strict=True)):
            for name, tensor in (self.form.tensors(part, STATIC_SCALES[0]) | {"bias": bias}).items():
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor.clone(), index)

    def quantized_input(self, dynamic_block=ng.PER_ROW):
        if self.form.static:
            scale = torch.tensor([STATIC_SCALES[0]])
            return ng.QTensor(*reference.quantize(self.x, ng.PER_TENSOR, scale=scale), ng.PER_TENSOR)
        block = ng.PER_GROUP if self.form.layout == "block" else dynamic_block
        return ng.QTensor(*reference.quantize(self.x, block, pow2="scale_fmt" in self.form.config), block)

    def check(self, out, a=None):
        weight = values_of(stacked(self.parts, torch.cat))
        assert out.dtype == torch.bfloat16
        assert_product(out, values_of(a or self.quantized_input()) @ weight.T + self.bias)


class StoredMoE:
    """Experts whose gate, up and down projections each have their own scales, and a batch for them."""

    def __init__(self, form, intermediate=256):
        shapes = {
            "gate": (intermediate, HIDDEN),
            "up": (intermediate, HIDDEN),
            "down": (HIDDEN, intermediate),
        }
        self.form, self.intermediate = form, intermediate
        self.parts = [
            {name: random_weight(shape, "cpu", form.layout) for name, shape in shapes.items()}
            for _ in range(EXPERTS)
        ]
        if form.config.get("format") == "pack-quantized" and form in GROUP_FORMATS.values():
            for weight in (weight for parts in self.parts for weight in parts.values()):
                weight.scale.copy_(weight.scale.bfloat16())  # the engines hold these in the model's dtype
        # Each expert rounds differently. The first's are the largest, which vLLM's reload needs of compressed-tensors.
        self.static_scales = torch.tensor(STATIC_SCALES)[:, None] * (1 + torch.arange(EXPERTS).flip(0) / 8)
        self.x = random_values((TOKENS, HIDDEN), "cpu")
        self.weights, self.ids = torch.rand(TOKENS, TOP_K), random_ids("cpu", TOKENS, TOP_K, EXPERTS)

    def tensors(self):
        """Yields (expert, projection, name, tensor)."""
        for expert, parts in enumerate(self.parts):
            for projection, weight in parts.items():
                static_scale = self.static_scales[int(projection == "down"), expert].item()
                for name, tensor in self.form.tensors(weight, static_scale).items():
                    yield expert, projection, name, tensor.clone()

    def load_as_mlp(self, mlp, expert=0):
        for projection, weight in self.parts[expert].items():
            layer = mlp.down_proj if projection == "down" else mlp.gate_up_proj
            for name, tensor in self.form.tensors(weight, STATIC_SCALES[0]).items():
                shard = {"gate": [0], "up": [1], "down": []}[projection]
                getattr(layer, name).weight_loader(getattr(layer, name), tensor, *shard)
        for layer in (mlp.gate_up_proj, mlp.down_proj):
            layer.quant_method.process_weights_after_loading(layer)

    def unquantized_tensors(self):
        for expert, parts in enumerate(self.parts):
            for projection, weight in parts.items():
                yield expert, projection, "weight", values_of(weight).bfloat16()

    def experts(self, static=True, **settings):
        gate_up = stacked([stacked([p["gate"], p["up"]], torch.cat) for p in self.parts], torch.stack)
        down = stacked([p["down"] for p in self.parts], torch.stack)
        scales = [scale if static and self.form.static else None for scale in self.static_scales]
        settings.setdefault("quantize_inputs", not self.form.weight_only)
        return ng.Experts(gate_up, down, input_scales=scales, **settings)

    def expected(self, routed_scale=1.0, **settings):
        return reference.moe(
            self.x, self.experts(**settings), self.weights, self.ids, routed_scale=routed_scale
        )


class StoredOutlier(StoredMoE):
    """The first expert's hidden activations, and their static scale, are 4096 times the others'."""

    def __init__(self, form: Format) -> None:
        super().__init__(form)
        self.parts[0]["up"].scale.mul_(4096)
        self.parts[0]["down"].scale.div_(4096)
        self.static_scales[1, 0] *= 4096

    def check(self, out: torch.Tensor) -> None:
        assert_accurate(out, self.expected())
        assert row_errors(out, self.expected(static=False, quantize_inputs=False)).median() < 0.06


class StoredGptOss(StoredMoE):
    """Stacks of experts, with biases, and with gate and up in alternate rows. Some of those pass the limit."""

    def __init__(self, intermediate):
        super().__init__(GROUP_FORMATS["mxfp4"], intermediate)
        self.x *= 4
        self.biases = [torch.randn(EXPERTS, rows).bfloat16() for rows in (2 * intermediate, HIDDEN)]

    def experts(self, **settings):
        return super().experts(
            activation="swiglu_oai", limit=7, biases=self.biases, interleaved=True, **settings
        )

    def tensors(self):
        """Yields (name, tensor), as the checkpoint has them."""
        experts = self.experts()
        for name, weight, bias in zip(
            ("gate_up", "down"), (experts.gate_up, experts.down), self.biases, strict=True
        ):
            yield f"{name}_proj_blocks", weight.data.unflatten(-1, (-1, 16))
            yield f"{name}_proj_scales", weight.scale.view(torch.uint8)
            yield f"{name}_proj_bias", bias


def storages(layer):
    """The addresses of the tensors that the layer keeps alive."""
    return {tensor.untyped_storage().data_ptr() for tensor in layer.state_dict().values()}


def addresses(layer):
    """What a captured graph would hold of the layer's tensors."""
    return {name: (t.data_ptr(), t.shape, t.stride(), t.dtype) for name, t in layer.named_parameters()}


def with_field(settings, name, value):
    """A dataclass as a later engine might have it: with one more field, whose default is None."""
    later = object.__new__(make_dataclass("Later", [(name, object, None)], bases=(type(settings),)))
    for each in fields(settings):
        setattr(later, each.name, getattr(settings, each.name))
    setattr(later, name, value)
    return later


def on_two_ranks(work, folder):
    """What `work(rank, address)` returns in each of two processes. Forks, so the engine is imported once."""

    def run(rank):
        torch.save(work(rank, f"file://{folder}/store"), folder / f"{rank}.pt")

    processes = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(timeout=300)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
