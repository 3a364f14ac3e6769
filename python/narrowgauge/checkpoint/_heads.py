"""What a projection's rows and columns mean, so that a tensor-parallel rank gets whole heads and halves."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from narrowgauge.checkpoint._config import Settings, layer_config, model_type, text_config
from narrowgauge.checkpoint._parallel import Share, span_of

_QUERIES = ("q_proj", "wq", "query", "query_proj", "q_gate_proj", "q_b_proj", "wq_b", "kv_b_proj", "wkv_b")
_KEYS, _VALUES = ("k_proj", "wk", "key", "key_proj"), ("v_proj", "wv", "value", "value_proj")
_OUTPUTS = ("o_proj", "wo", "out_proj", "dense", "proj")
# One head or latent that every rank needs.
_SHARED_KV = ("kv_a_proj_with_mqa", "wkv_a", "wkv", "kv_proj", "index_k_proj")
_GATE_UP = ("gate_up_proj", "input_linear", "w13", "w12")
_QKV = ("qkv_proj", "W_pack", "Wqkv", "qkv")
_QKV_BY_HEAD = ("bloom", "gpt_neox", "gpt_neox_japanese", "persimmon", "minimax")  # q, k, v of each in turn
_QKV_OTHERWISE = ("codegen", "mimo_v2", "phi3small", "openelm")
# Their order differs from model to model.
_FUSED = re.compile(r"qk|to_kv|query_key_value|^c_attn$|^in_proj$|gate_up|up_gate")
_MAYBE_GATE_UP = ("dense_h_to_4h", "fc1", "linear_fc1", "c_fc", "Wi")
_GATE_UP_IN_FC1 = ("moshi", "kyutai")  # whose ffn_dim counts both halves
_MLP_PARTS = ("gate_proj", "up_proj", "down_proj")
_NEVER_FUSED = ("w1", "w2", "w3", *_OUTPUTS, *_QUERIES, *_KEYS, *_VALUES)

_HEAD_COUNTS = re.compile(
    r"^(?!linear_|mamba_).*(attention_heads|num_heads|n_heads?|attention_heads_per_layer)$"
)
_KV_COUNTS = re.compile(r"(key_value_heads|kv_heads|attention_groups)$")
_WIDTHS = re.compile(r"^(?!linear_|mamba_|qk_rope|qk_nope).*(head_dim|head_size|kv_channels)$")


@dataclass(frozen=True)
class _Section:
    """A run of rows, made of `units` equal pieces that are never cut."""

    rows: int
    units: int
    what: str
    repeats: bool = False  # ranks share a unit when there are too few


def rows_of(config: Settings, module: str, rows: int, share: Share) -> list[range]:
    """The runs of a module's outputs that a rank gets."""
    span_of("tensor_parallel", share, 0, "")
    if share[1] == 1:
        return [range(rows)]
    layouts = _layouts(_settings_of(config, module), module, rows)
    found = {tuple(_slices(sections, module, share)) for sections in layouts}
    if len(found) != 1:
        raise ValueError(
            f"tensor_parallel is {share}, but {config.file} does not say which of the {rows} outputs of "
            f"{module} belong together; read it whole, and slice it yourself"
        )
    return list(found.pop())


def require_whole_heads(config: Settings, module: str, columns: int, share: Share) -> None:
    """Refuses to slice the inputs of attention's output projection inside a head."""
    if module.rpartition(".")[2] in _OUTPUTS and _is_attention(module):
        counts = _query_heads(_settings_of(config, module), columns)
        if len(counts) == 1:
            span_of("tensor_parallel", share, counts.pop(), f"heads of {module}")


def _slices(sections: list[_Section], module: str, share: Share) -> list[range]:
    (rank, world), start, spans = share, 0, []
    for section in sections:
        if section.repeats and world % section.units == 0:
            first = rank * section.units // world
            units = range(first, first + 1)
        else:
            also = ", or be a multiple of them" if section.repeats else ""
            units = span_of("tensor_parallel", share, section.units, f"{section.what} of {module}{also}")
        size = section.rows // section.units
        spans.append(range(start + units.start * size, start + units.stop * size))
        start += section.rows
    return spans


def _layouts(settings: Settings, module: str, rows: int) -> list[list[_Section]]:
    """Every reading of the rows that the settings allow."""
    role, kind = module.rpartition(".")[2], model_type(settings)
    if role in _GATE_UP or (role == "fc1" and kind.startswith(_GATE_UP_IN_FC1)):
        return [[_Section(rows // 2, rows // 2, "hidden units")] * 2] if rows % 2 == 0 else []
    if role.startswith("in_proj_"):
        return _delta_net(settings, role, rows)
    is_compressor_gate = module.endswith((".compressor.gate_proj", ".compressor.wgate", ".indexer.gate_proj"))
    if role in _SHARED_KV or is_compressor_gate or (role in _KEYS and ".indexer." in module):
        return [[_Section(rows, 1, "KV heads", repeats=True)]]
    if role == "index_q_proj":  # MiniMax-M3's has a head for each KV head
        return [
            [_Section(rows, n, "KV heads", repeats=True)]
            for n in _numbers(settings, _KV_COUNTS)
            if rows % n == 0
        ]
    if role in ("wo_a", "o_a_proj") and (groups := settings.get("o_groups", int)):
        return [[_Section(rows, groups, "groups")]] if rows % groups == 0 else []
    if role in (*_QKV, "query_key_value") and kind in _QKV_BY_HEAD:
        return [[_Section(rows, n, "heads")] for n in _numbers(settings, _HEAD_COUNTS) if rows % n == 0]
    if role in _QKV and not kind.startswith(_QKV_OTHERWISE):
        return _qkv(settings, rows)
    if _may_be_fused(settings, role, rows):
        return []
    if _numbers(settings, _HEAD_COUNTS):
        if role in _QUERIES:
            return [[_Section(rows, n, "heads")] for n in _query_heads(settings, rows)]
        if role in (*_KEYS, *_VALUES):
            return [[_Section(rows, n, "KV heads", repeats=True)] for n in _kv_heads(settings, role, rows)]
    return [[_Section(rows, rows, "outputs")]]


def _may_be_fused(settings: Settings, role: str, rows: int) -> bool:
    """By its name, or by having the size of gate and up together, or of queries, keys and values."""
    doubled = rows in [2 * (settings.get(key, int) or 0) for key in ("intermediate_size", "ffn_hidden_size")]
    if _FUSED.search(role) or (role in _MAYBE_GATE_UP and doubled):
        return True
    is_plain = role in _NEVER_FUSED or role.startswith(_MLP_PARTS) or rows in settings.values.values()
    return not is_plain and (doubled or bool(_qkv(settings, rows)))


def _query_heads(settings: Settings, rows: int) -> set[int]:
    counts = {n for n in _numbers(settings, _HEAD_COUNTS) if rows % n == 0}
    # A head's rows may also hold its output gate, or MLA's parts, so the width only chooses among counts.
    fitting = {n for n in counts if rows // n in _head_widths(settings)}
    return fitting or counts & {settings.get("num_attention_heads", int)} or counts


def _kv_heads(settings: Settings, role: str, rows: int) -> set[int]:
    widths = _head_widths(settings)
    stated = _numbers(settings, _KV_COUNTS) or _numbers(settings, _HEAD_COUNTS)
    if counts := {n for n in stated if rows / n in widths}:
        return counts
    # Some kinds of layer have more heads than the config states.
    own = settings.get("v_head_dim", int) if role in _VALUES else None
    width = own or settings.get("head_dim", int)
    if width and width > 0 and rows % width == 0:
        return {rows // width}
    return {n for n in stated if rows % n == 0}


def _qkv(settings: Settings, rows: int) -> list[list[_Section]]:
    return [
        [_Section(heads * width, heads, "heads"), *[_Section(kv * width, kv, "KV heads", repeats=True)] * 2]
        for heads in _numbers(settings, _HEAD_COUNTS)
        for kv in _numbers(settings, _KV_COUNTS) or {heads}
        for width in _head_widths(settings)
        if (heads + 2 * kv) * width == rows
    ]


def _delta_net(settings: Settings, role: str, rows: int) -> list[list[_Section]]:
    """Qwen3-Next orders its rows by key head. Qwen3.5 has all the queries, then the keys, then the values."""
    keys, values = (settings.get(f"linear_num_{x}_heads", int) or 0 for x in ("key", "value"))
    if min(keys, values) <= 0:
        return []
    if role == "in_proj_qkv":
        key, value = (settings.get(f"linear_{x}_head_dim", int) or 0 for x in ("key", "value"))
        sections = [*[_Section(keys * key, keys, "key heads")] * 2, _Section(values * value, values, "heads")]
        return [sections] if sum(section.rows for section in sections) == rows else []
    heads = keys if role in ("in_proj_qkvz", "in_proj_ba") else values
    return [[_Section(rows, heads, "heads")]] if rows % heads == 0 else []


def _head_widths(settings: Settings) -> set[int]:
    widths = _numbers(settings, _WIDTHS)
    if not settings.values.get("head_dim"):
        hidden = _numbers(settings, re.compile(r"^(hidden_size|d_model|n_embd)$"))
        widths |= {size // n for size in hidden for n in _numbers(settings, _HEAD_COUNTS) if size >= n}
    return widths


def _numbers(settings: Settings, keys: re.Pattern[str]) -> set[int]:
    found = (
        settings.checked(key, entry, int)
        for key, value in settings.values.items()
        if keys.search(key) and not isinstance(value, bool)
        for entry in (value if isinstance(value, list) else [value])
    )
    return {n for n in found if n and n > 0}


def _is_attention(module: str) -> bool:
    return bool(re.search(r"(?<!linear_)(attn|attention)\.\w+$", module))


def _settings_of(config: Settings, module: str) -> Settings:
    """The settings of the tower that holds `module`, with those of its own layer and kind of attention."""
    for tower, words in (("vision_config", "vision|visual"), ("audio_config", "audio")):
        if config.values.get(tower) and re.search(words, module):
            return config.section(tower)
    text = layer_config(text_config(config), module)
    values: dict[str, Any] = {
        k: v for k, v in text.values.items() if k.startswith("index_") == (".indexer." in module)
    }
    values |= {f"other_{k}": v for k, v in text.section("attention_other_setting").values.items()}
    return Settings(text.file, values)
