"""Checkpoint folders built from the formats' descriptions, with the values that each weight stands for."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

E4M3 = torch.float8_e4m3fn
EXPERTS = "model.layers.0.mlp.experts"
ROLES = ("gate_proj", "up_proj", "down_proj")

FP8_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8_STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
FP8_DYNAMIC = {"quant_method": "fp8", "activation_scheme": "dynamic"}
W4AFP8 = {"quant_method": "w4afp8"}


def compressed_tensors(weights=None, inputs=None, **settings):
    """W4AFP8's settings, with changes."""
    group = {
        "targets": ["Linear"],
        "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | (weights or {}),
        "input_activations": {"type": "float", "num_bits": 8, "dynamic": True} | (inputs or {}),
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | settings


def spread(scale, shape, block):
    rows, columns = (
        torch.arange(n) // (n if side < 0 else side) for n, side in zip(shape, block, strict=True)
    )
    return scale.double()[rows][:, columns]


def random_scale(shape, block):
    """Scales that every float type holds exactly."""
    grid = [1 if side < 0 else -(-n // side) for n, side in zip(shape, block, strict=True)]
    return torch.randint(16, 256, grid) / 2**12


@dataclass
class Files:
    quantization: dict | None
    config: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)  # float64, by module

    def add_fp8(self, module, shape, block=(128, 128), scale_name="weight_scale_inv", input_scale=None):
        data, scale = torch.randn(shape).to(E4M3), random_scale(shape, block)
        self.values[module] = data.double() * spread(scale, shape, block)
        self.tensors |= {f"{module}.weight": data, f"{module}.{scale_name}": scale}
        if input_scale is not None:
            self.tensors[f"{module}.input_scale"] = torch.tensor(input_scale)
        return self

    def add_int4(self, module, shape, *, words=False):
        integers, scale = torch.randint(-8, 8, shape), random_scale(shape, (1, 128))
        self.values[module] = integers * spread(scale, shape, (1, 128))
        if words:
            packed = ((integers + 8).view(shape[0], -1, 8) << 4 * torch.arange(8)).sum(dim=2).int()
            self.tensors |= {f"{module}.weight_packed": packed, f"{module}.weight_scale": scale}
            self.tensors[f"{module}.weight_shape"] = torch.tensor(shape)
        else:
            packed = (integers[:, 1::2] * 16 + integers[:, ::2] % 16).to(torch.int8)
            self.tensors |= {f"{module}.weight": packed, f"{module}.weight_scale_inv": scale}
        return self

    def add_experts(self, add, count=4, hidden=256, width=128, roles=ROLES, **options):
        for expert in range(count):
            for role, shape in zip(roles, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
                getattr(self, add)(f"{EXPERTS}.{expert}.{role}", shape, **options)
        return self

    def expert_values(self, roles=ROLES):
        """The stacks of gate, up and down."""
        return [torch.stack([v for name, v in self.values.items() if name.endswith(role)]) for role in roles]

    def write(self, folder, shards=1):
        folder.mkdir(parents=True, exist_ok=True)
        config = self.config | ({"quantization_config": self.quantization} if self.quantization else {})
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        if shards == 1:
            save_file(self.tensors, folder / "model.safetensors")
            return folder
        # Dealt out in turn, so a weight and its scale are in different files.
        files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(self.tensors)}
        for file in set(files.values()):
            save_file({name: self.tensors[name] for name in files if files[name] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}, indent=2))
        return folder


def assert_holds(weight, values):
    assert torch.equal(weight.dequantize(torch.float64).cpu(), values)


def relative_error(found, wanted):
    found, wanted = found.double().cpu(), wanted.double().cpu()
    return ((found - wanted).norm() / wanted.norm()).item()
