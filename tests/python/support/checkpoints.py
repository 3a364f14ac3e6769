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
MXFP8 = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compressed_tensors(weights=None, inputs=None, **settings):
    """W4AFP8's settings, with changes."""
    group = {
        "targets": ["Linear"],
        "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | (weights or {}),
        "input_activations": {"type": "float", "num_bits": 8, "dynamic": True} | (inputs or {}),
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | settings


def weight_only(number, format):
    """Kimi's settings: "int" or "float" weights of 4 bits, in groups of 32."""
    settings = compressed_tensors({"type": number, "group_size": 32}, format=format)
    settings["config_groups"]["group_0"]["input_activations"] = None
    return settings


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": False}
MODELOPT_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
COMPRESSED_NVFP4 = compressed_tensors(
    {"type": "float", "strategy": "tensor_group", "group_size": 16}, {"num_bits": 4, "dynamic": "local"}
)
ASYMMETRIC = weight_only("int", "pack-quantized")
ASYMMETRIC["config_groups"]["group_0"]["weights"] |= {"symmetric": False, "group_size": 64}
GPTQ_INT8 = GPTQ | {"bits": 8, "group_size": 128, "sym": True}


def w8a16(format="pack-quantized", **weights):
    settings = weight_only("int", format)
    channels = {"num_bits": 8, "strategy": "channel", "group_size": None}
    settings["config_groups"]["group_0"]["weights"] |= channels | weights
    return settings


def as_nvfp4(weight, writer="modelopt", second=2.0**-9):
    """Rounds a matrix or a stack. Returns its tensors, by what follows the module's name, and its values."""
    groups = weight.float().unflatten(-1, (-1, 16))
    scale = (groups.abs().amax(dim=-1, keepdim=True) / (6 * second)).clamp(2**-6, 448).to(E4M3)
    codes = ((groups / (scale.float() * second))[..., None] - E2M1).abs().argmin(dim=-1)
    values, codes = (E2M1[codes] * scale.double() * second).flatten(-2), codes.flatten(-2)
    data = (codes[..., 1::2] * 16 + codes[..., ::2]).to(torch.uint8)
    if writer == "modelopt":
        own = {"weight": data, "weight_scale_2": torch.tensor(second), "input_scale": torch.tensor(1e-3)}
    else:
        own = {"weight_packed": data, "weight_global_scale": torch.tensor([1 / second])}
        own["input_global_scale"] = torch.tensor([1e3])
    return own | {"weight_scale": scale[..., 0]}, values


def in_words(values, order=range(8)):
    """Eight of the last axis in each int32, the first of `order` lowest."""
    return (values.long().unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(dim=-1).int()


def as_unsigned_int4(weight, writer, group=64, symmetric=False):
    """Rounds a matrix to (q - zero) * scale, with q and zero in 0 to 15. Returns what `as_nvfp4` does."""
    groups = weight.float().unflatten(-1, (-1, group))
    scale = (groups.abs().amax(dim=-1) / 7).log2().round().exp2()
    zero = torch.full(scale.shape, 8) if symmetric else torch.randint(5, 12, scale.shape)
    if not symmetric:
        zero[:2, 0] = torch.tensor([0, 15])
    integers = ((groups / scale[..., None]).round() + zero[..., None]).clamp(0, 15)
    values, integers = ((integers - zero[..., None]) * scale[..., None]).flatten(1), integers.flatten(1)
    if writer == "compressed-tensors":
        own = {"weight_packed": in_words(integers), "weight_scale": scale.bfloat16()}
        own |= {"weight_zero_point": in_words(zero.T).T, "weight_shape": torch.tensor(weight.shape)}
    elif writer == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        own = {
            "qweight": in_words(integers.T, order),
            "qzeros": in_words(zero.T, order),
            "scales": scale.T.half(),
        }
    else:
        own = {"qweight": in_words(integers).T, "qzeros": in_words(zero.T - int(writer == "gptq"))}
        own |= {"scales": scale.T.half(), "g_idx": torch.arange(weight.shape[1]).int() // group}
    return {leaf: tensor.contiguous() for leaf, tensor in own.items()}, values.double()


def in_groups_of_32(weight, format, rows=1):
    """Rounds a matrix or a stack. Returns its data as it is stored, its scales' e8m0 bytes, and its values."""
    blocks = weight.float().unflatten(-1, (-1, 32)).unflatten(-3, (-1, rows))
    largest = {"e2m1": 6, "int4": 7, "e4m3": 448}[format]
    exponents = (blocks.abs().amax(dim=(-3, -1), keepdim=True) / largest).log2().ceil()
    scaled = (blocks / exponents.exp2()).reshape(weight.shape)
    if format == "e2m1":
        codes = (scaled[..., None] - E2M1).abs().argmin(dim=-1)
        data, rounded = (codes[..., 1::2] * 16 + codes[..., ::2]).to(torch.uint8), E2M1[codes]
    elif format == "int4":
        rounded = scaled.round()
        data = ((rounded.long() + 8).unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(dim=-1).int()
    else:
        data = scaled.to(E4M3)
        rounded = data.float()
    values = (rounded.view(blocks.shape) * exponents.exp2()).reshape(weight.shape)
    return data, (exponents[..., 0, :, 0] + 127).to(torch.uint8), values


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

    def add_int8(self, module, shape, writer="pack-quantized", group=-1):
        def words(unsigned):
            return (unsigned.unflatten(-1, (-1, 4)) << 8 * torch.arange(4)).sum(dim=-1).int()

        integers, scale = torch.randint(-128, 128, shape), random_scale(shape, (1, group)) / 32
        if writer == "int-quantized":
            leaves = {"weight": integers.to(torch.int8), "weight_scale": scale}
        elif writer == "pack-quantized":
            leaves = {"weight_packed": words(integers + 128), "weight_scale": scale.bfloat16()}
            leaves["weight_shape"] = torch.tensor(shape)
        else:
            leaves = {"qweight": words(integers + 128).T.contiguous(), "scales": scale.T.half().contiguous()}
            leaves["qzeros"] = words(torch.full(scale.T.shape, 127 if writer == "gptq" else 128))
            leaves["g_idx"] = torch.arange(shape[1]).int() // (group if group > 0 else shape[1])
        return self._add(module, leaves, integers * spread(scale, shape, (1, group)))

    def add_groups_of_32(self, module, shape, format, leaves, dtypes=(None, None), rows=1):
        """`leaves` are the names of the data and of the scales, and `dtypes` what each is stored as."""
        sizes = torch.randint(-1, 2, (shape[0], shape[1] // 32)).exp2().repeat_interleave(32, dim=1)
        data, scale, values = in_groups_of_32(torch.randn(shape) * sizes / 16, format, rows)
        self.values[module] = values.double()
        self.tensors[f"{module}.{leaves[0]}"] = data.view(dtypes[0] or data.dtype)
        self.tensors[f"{module}.{leaves[1]}"] = (
            scale.view(torch.float8_e8m0fnu).to(dtypes[1]) if dtypes[1] else scale
        )
        return self

    def add_nvfp4(self, module, shape, writer="modelopt"):
        """Each module gets another global scale."""
        second = 2.0 ** -(9 + len(self.values) % 4)
        return self._add(module, *as_nvfp4(torch.randn(shape) / 16, writer, second))

    def add_unsigned_int4(self, module, shape, **options):
        sizes = torch.randint(-1, 2, (shape[0], shape[1] // 32)).exp2().repeat_interleave(32, dim=1)
        return self._add(module, *as_unsigned_int4(torch.randn(shape) * sizes / 16, **options))

    def _add(self, module, leaves, values):
        self.values[module] = values
        self.tensors |= {f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()}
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
