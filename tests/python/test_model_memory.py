"""The memory that loading takes."""

import ctypes
import gc
import re
from pathlib import Path

import pytest
import torch

from support.checkpoints import E4M3, FP8_BLOCK, ROLES, Files

transformers = pytest.importorskip("transformers")

from narrowgauge.transformers import load  # noqa: E402

LAYERS, EXPERTS, WIDTH = 4, 8, 1024


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def forget_peak():
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)  # freed pages that stay resident would hide the growth
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError) as error:
        pytest.skip(f"the peak of memory cannot be reset: {error}")


def write_model(folder, width):
    sizes = {"hidden_size": width, "moe_intermediate_size": width, "num_attention_heads": width // 128}
    config = transformers.Qwen3MoeConfig(
        vocab_size=128,
        num_hidden_layers=LAYERS,
        num_experts=EXPERTS,
        num_key_value_heads=width // 128,
        **sizes,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    files, quantised = Files(FP8_BLOCK, config.to_diff_dict()), []
    for name, weight in model.named_parameters():
        module, _, leaf = name.rpartition(".")
        if leaf == "down_proj":
            quantised += [f"{module}.{expert}.{role}" for expert in range(EXPERTS) for role in ROLES]
        elif module.endswith("_proj"):
            quantised.append(module)
        elif leaf == "weight":
            files.tensors[name] = torch.ones(weight.shape, dtype=torch.bfloat16)
    for module in quantised:
        files.tensors[f"{module}.weight"] = torch.ones(width, width, dtype=torch.uint8).view(E4M3)
        files.tensors[f"{module}.weight_scale_inv"] = torch.ones(width // 128, width // 128)
    return files.write(folder, shards=2), sum(tensor.nbytes for tensor in files.tensors.values())


def test_loading_peaks_at_the_quantised_size_plus_one_layer(tmp_path):
    (tiny, _), (folder, size) = write_model(tmp_path / "tiny", 128), write_model(tmp_path / "model", WIDTH)
    load(tiny)  # for the imports
    forget_peak()
    before = peak_bytes()
    model = load(folder)
    assert 0.9 * size < peak_bytes() - before < size + size / LAYERS
    assert model.get_memory_footprint() == pytest.approx(size, rel=0.001)
