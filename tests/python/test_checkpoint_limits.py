"""Files that ask for too much are refused at once, and large good ones open."""

import contextlib
import json
import os
import resource
import time

import pytest
import torch

from narrowgauge import checkpoint
from narrowgauge.checkpoint import CheckpointError
from support.checkpoints import EXPERTS, FP8_BLOCK, Files, assert_holds, compressed_tensors

INDEX = "model.safetensors.index.json"


@contextlib.contextmanager
def quickly_refused(cause):
    start = time.process_time()
    with pytest.raises(CheckpointError, match=cause) as refusal:
        yield
    assert time.process_time() - start < 2
    assert len(str(refusal.value)) < 1000


@contextlib.contextmanager
def spare_descriptors(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + count if count else 3, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def small_experts(count=2):
    return Files(FP8_BLOCK).add_experts("add_fp8", count=count, hidden=16, width=16)


def test_vast_count_of_experts_in_the_config(tmp_path):
    files = small_experts()
    files.config["num_experts"] = 10**7
    with quickly_refused("experts.2.gate_proj.weight is missing, though num_experts is 10000000"):
        checkpoint.open(files.write(tmp_path)).experts(EXPERTS)


@pytest.mark.parametrize(
    ("number", "cause"),
    [("9" * 9, "there is a .*999999999"), ("9" * 5000, "at most 1024")],
    ids=["large", "endless"],
)
def test_vast_number_of_an_expert(tmp_path, number, cause):
    files = small_experts().add_fp8(f"{EXPERTS}.{number}.gate_proj", (16, 16))
    with quickly_refused(cause):
        checkpoint.open(files.write(tmp_path)).experts(EXPERTS)


def test_more_experts_than_a_rank_runs(tmp_path):
    files = Files(FP8_BLOCK)
    for name, rows in (("gate_up_proj", 32), ("down_proj", 16)):
        files.tensors[f"{EXPERTS}.{name}"] = torch.ones(1026, rows, 16).to(torch.float8_e4m3fn)
        files.tensors[f"{EXPERTS}.{name}_scale_inv"] = torch.ones(1026, 1, 1)
    source = checkpoint.open(files.write(tmp_path))
    with quickly_refused("1026 experts.* at most 1024"):
        source.experts(EXPERTS)
    assert source.experts(EXPERTS, expert_parallel=(1, 2)).down.shape[0] == 513


@pytest.mark.parametrize("depth", [40, 2000, 200_000])
@pytest.mark.parametrize("file", ["config.json", INDEX])
def test_deep_json(tmp_path, file, depth):
    (small_experts().write(tmp_path, shards=2) / file).write_text('{"a":' * depth + "1" + "}" * depth)
    with quickly_refused(f"{file}: is nested more than 32 deep"):
        checkpoint.open(tmp_path)


@pytest.mark.parametrize("stem", ["a" * 5000, "a\0", "\ud800"], ids=["long", "null", "surrogate"])
def test_impossible_name_of_a_shard(tmp_path, stem):
    index = {"weight_map": {"a.weight": f"{stem}.safetensors"}}
    (small_experts().write(tmp_path, shards=2) / INDEX).write_text(json.dumps(index))
    with quickly_refused("a.weight is in .* printable, and at most 255 bytes"):
        checkpoint.open(tmp_path)


@pytest.mark.parametrize("leaf", ["weight_scale_inv", "weight_zero_point", "weight_shape"])
def test_four_bit_float_beside_a_weight(tmp_path, leaf):
    files = Files(FP8_BLOCK).add_fp8("a", (128, 256))
    files.tensors[f"a.{leaf}"] = torch.ones(1, 1, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with quickly_refused(f"a.{leaf} has dtype F4"):
        checkpoint.open(files.write(tmp_path)).linear("a")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("re:(.|..|\\w)*(?<!j)$", "takes over 1 s"),
        ("re:a{99999999999999}", "counted repeats"),
        ("re:((a{999}){999}){999}", "counted repeats"),
        ("re:" + "(" * 5000, "not a regular expression"),
    ],
    ids=["backtracking", "count", "nested counts", "deep"],
)
def test_costly_pattern(tmp_path, pattern, cause):
    name = "model.language_model.layers.10.self_attn.q_proj"
    files = Files(compressed_tensors(ignore=[pattern])).add_int4(name, (16, 128), words=True)
    with quickly_refused(f"config.json: ignore has .*{cause}"):
        checkpoint.open(files.write(tmp_path)).linear(name)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "w4afp8", "group_size": 128.0},
        compressed_tensors({"group_size": 128.0, "num_bits": 4.0}),
    ],
)
def test_whole_numbers_written_as_floats(tmp_path, settings):
    files = Files(settings).add_experts("add_int4", count=1, words="config_groups" in settings)
    assert_holds(checkpoint.open(files.write(tmp_path)).experts(EXPERTS).down, files.expert_values()[2])


def test_more_shards_than_descriptors(tmp_path):
    files = small_experts(count=100)
    files.write(tmp_path, shards=600)
    before = len(os.listdir("/proc/self/fd"))
    with spare_descriptors(64):
        down = checkpoint.open(tmp_path).experts(EXPERTS).down
    assert torch.equal(down.dequantize(torch.float64)[..., :16], files.expert_values()[2])
    assert len(os.listdir("/proc/self/fd")) <= before


def test_lack_of_descriptors_is_not_blamed_on_the_file(tmp_path):
    source = checkpoint.open(small_experts().write(tmp_path, shards=2))
    with pytest.raises(CheckpointError, match="cannot be opened: Too many open files"), spare_descriptors(0):
        source.experts(EXPERTS)
