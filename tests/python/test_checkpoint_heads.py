"""A tensor-parallel rank gets whole heads, and its part of each projection that is stored fused."""

import pytest
import torch

from narrowgauge import checkpoint
from support.checkpoints import FP8_BLOCK, Files, assert_holds

LAYER = "model.layers.1"
GQA = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
DELTA_NET = GQA | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}


def test_kv_heads_are_repeated_when_there_are_more_ranks(tmp_path):
    files, names = Files(FP8_BLOCK, GQA | {"head_dim": 128}), [f"{LAYER}.self_attn.{x}_proj" for x in "qkv"]
    for name, rows in zip(names, (512, 256, 256), strict=True):
        files.add_fp8(name, (rows, 128))
    source, (q, k, v) = checkpoint.open(files.write(tmp_path)), files.values.values()
    for rank in range(4):
        wanted = torch.cat([q.chunk(4)[rank], k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]])
        assert_holds(source.linear(*names, tensor_parallel=(rank, 4)).w, wanted)


@pytest.mark.parametrize(
    ("config", "module", "rows", "share", "runs"),
    [
        (GQA, "self_attn.qkv_proj", 256, (1, 2), [(64, 128), (160, 192), (224, 256)]),
        (GQA, "self_attn.qkv_proj", 256, (1, 4), [(32, 64), (128, 160), (192, 224)]),
        (
            {"num_attention_heads": 2, "hidden_size": 64},
            "self_attn.W_pack",
            192,
            (0, 2),
            [(0, 32), (64, 96), (128, 160)],
        ),
        (GQA | {"model_type": "gpt_neox"}, "attention.query_key_value", 384, (1, 2), [(192, 384)]),
        (GQA, "mlp.gate_up_proj", 384, (1, 2), [(96, 192), (288, 384)]),
        (GQA, "shared_mlp.input_linear", 64, (0, 2), [(0, 16), (32, 48)]),
        (GQA, "self_attn.q_proj", 256, (3, 4), [(192, 256)]),  # with each head's output gate
        ({"model_type": "moshi", "ffn_dim": 64}, "mlp.fc1", 64, (0, 2), [(0, 16), (32, 48)]),
        (GQA, "self_attn.compressor.gate_proj", 64, (1, 2), [(0, 64)]),
        (GQA, "self_attn.compressor.indexer.scorer.weights_proj", 64, (1, 2), [(32, 64)]),
        (GQA | {"intermediate_size": 128}, "mlp.up_proj_for_speech", 256, (1, 2), [(128, 256)]),
        (GQA | {"q_lora_rank": 256}, "self_attn.q_a_proj", 256, (1, 2), [(128, 256)]),
        (GQA, "self_attn.kv_a_proj_with_mqa", 160, (1, 2), [(0, 160)]),
        (GQA, "self_attn.index_k_proj", 32, (1, 2), [(0, 32)]),
        (GQA, "self_attn.index_q_proj", 32, (2, 4), [(16, 32)]),
        (GQA, "self_attn.indexer.wk", 32, (1, 2), [(0, 32)]),
        (GQA | {"v_head_dim": 16}, "self_attn.v_proj", 32, (2, 4), [(16, 32)]),
        (GQA | {"v_head_dim": 24, "swa_num_key_value_heads": 4}, "self_attn.v_proj", 96, (2, 4), [(48, 72)]),
        (GQA | {"per_layer_config": {"01": {"head_dim": 64}}}, "self_attn.k_proj", 128, (1, 4), [(0, 64)]),
        ({key: float(n) for key, n in GQA.items()}, "self_attn.k_proj", 64, (3, 4), [(32, 64)]),
        ({"text_config": GQA}, "self_attn.k_proj", 64, (3, 4), [(32, 64)]),
        (DELTA_NET, "linear_attn.in_proj_qkv", 192, (1, 2), [(16, 32), (48, 64), (128, 192)]),
        (DELTA_NET, "linear_attn.in_proj_qkvz", 320, (1, 2), [(160, 320)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_of_a_rank(tmp_path, config, module, rows, share, runs):
    name = f"{LAYER}.{module}"
    files = Files(FP8_BLOCK, config).add_fp8(name, (rows, 144))
    files.tensors[f"{name}.bias"] = torch.arange(rows).float()
    layer = checkpoint.open(files.write(tmp_path)).linear(name, tensor_parallel=share)
    wanted = torch.cat([torch.arange(*run) for run in runs])
    assert layer.bias.tolist() == wanted.tolist()
    assert_holds(layer.w, files.values[name][wanted])


@pytest.mark.parametrize(
    ("config", "module", "shape", "options", "rule"),
    [
        (GQA, "self_attn.q_proj", (128, 16), {}, "must divide the 4 heads"),
        (
            GQA | {"num_key_value_heads": 3},
            "self_attn.k_proj",
            (96, 16),
            {},
            "3 KV heads .* or be a multiple",
        ),
        (GQA | {"head_dim": 256}, "self_attn.o_proj", (16, 1024), {"split": "inputs"}, "the 4 heads"),
        (DELTA_NET, "linear_attn.in_proj_qkvz", (320, 16), {}, "must divide the 2 heads"),
        (GQA, "self_attn.qkv_proj", (320, 16), {}, "does not say which"),
        (GQA, "self_attention.query_key_value", (256, 16), {}, "does not say which"),
        (GQA, "self_attn.q_gate_proj", (256, 16), {}, "must divide the 4 heads"),
        (GQA, "self_attn.indexer.index_qk_proj", (160, 16), {}, "does not say which"),
        ({"n_heads": 4, "d_model": 128}, "att_proj", (384, 16), {}, "does not say which"),
        ({"intermediate_size": 128}, "mlp.ff_proj", (256, 16), {}, "does not say which"),
        (GQA, "mixer.in_proj", (256, 16), {}, "does not say which"),
        ({"ffn_hidden_size": 128}, "mlp.dense_h_to_4h", (256, 16), {}, "does not say which"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_slice_that_would_cut_a_head_is_refused(tmp_path, config, module, shape, options, rule):
    name = f"{LAYER}.{module}"
    source = checkpoint.open(Files(FP8_BLOCK, config).add_fp8(name, shape).write(tmp_path))
    with pytest.raises(ValueError, match=rf"tensor_parallel is \(0, 8\).*{rule}"):
        source.linear(name, tensor_parallel=(0, 8), **options)
    assert source.linear(name).w.shape == shape


def test_count_of_heads_that_is_no_number_is_not_passed_over(tmp_path):
    name = f"{LAYER}.self_attn.k_proj"
    files = Files(FP8_BLOCK, GQA | {"num_attention_heads": "4"}).add_fp8(name, (64, 16))
    with pytest.raises(checkpoint.CheckpointError, match="num_attention_heads is '4'; its type must be int"):
        checkpoint.open(files.write(tmp_path)).linear(name, tensor_parallel=(0, 4))
