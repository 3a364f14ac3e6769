"""The MoE layer shapes that can be timed: presets, and whatever a config.json describes."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from narrowgauge._bounds import MAX_EXPERTS, MAX_TOP_K, WIDTH_MULTIPLE

SCALE_BLOCK = 128


@dataclass(frozen=True)
class Model:
    """The routed experts of one layer, split over `tp` ranks along the intermediate axis."""

    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    tp: int = 1

    def __post_init__(self) -> None:
        for label, size in (("hidden", self.hidden), ("intermediate", self.intermediate)):
            if size % WIDTH_MULTIPLE:
                raise ValueError(
                    f"{self.name}: the {label} size is {size}; it must be a multiple of {WIDTH_MULTIPLE}"
                )
        if self.experts > MAX_EXPERTS:
            raise ValueError(f"{self.name}: there are {self.experts} experts; the most is {MAX_EXPERTS}")
        if self.top_k > (most := min(self.experts, MAX_TOP_K)):
            raise ValueError(f"{self.name}: top-k is {self.top_k}; it must be at most {most}")
        if self.intermediate % self.tp:
            raise ValueError(
                f"{self.name}: tp is {self.tp}; it must divide the intermediate size, {self.intermediate}"
            )

    def rank_intermediate(self, group: int | None = None) -> int:
        """The widest rank's slice, padded out to whole groups, or scale blocks, as `Experts.shard` pads it."""
        side = group or SCALE_BLOCK
        if self.tp == 1:
            return self.intermediate
        # A slice takes a new block wherever gate's rows or up's, which start at row I, pass into another.
        cuts = {
            *range(0, self.intermediate, side),
            *range(-self.intermediate % side, self.intermediate, side),
        }
        width = self.intermediate // self.tp
        starts = range(0, self.intermediate, width)
        return side * max(1 + sum(start < cut < start + width for cut in cuts) for start in starts)

    @property
    def title(self) -> str:
        """The name, and the split if there is one."""
        return self.name if self.tp == 1 else f"{self.name} at TP {self.tp}"

    def sizes(self, group: int | None = None) -> str:
        """The sizes that are timed."""
        return f"E = {self.experts}, H = {self.hidden}, I = {self.rank_intermediate(group)}, top-{self.top_k}"


PRESETS = {
    model.name.lower(): model
    for model in (
        Model("DeepSeek-V3", hidden=7168, intermediate=2048, experts=256, top_k=8, tp=8),
        Model("DeepSeek-R1", hidden=7168, intermediate=2048, experts=256, top_k=8, tp=8),
        Model("DeepSeek-V4-Flash", hidden=4096, intermediate=2048, experts=256, top_k=6, tp=4),
        Model("DeepSeek-V4-Pro", hidden=7168, intermediate=3072, experts=384, top_k=6, tp=8),
        Model("Kimi-K2", hidden=7168, intermediate=2048, experts=384, top_k=8, tp=16),
        Model("Kimi-K2.5", hidden=7168, intermediate=2048, experts=384, top_k=8, tp=8),
        Model("MiniMax-M3", hidden=6144, intermediate=3072, experts=128, top_k=4),
        Model("Qwen3-30B-A3B", hidden=2048, intermediate=768, experts=128, top_k=8),
        Model("Qwen3-235B", hidden=4096, intermediate=1536, experts=128, top_k=8, tp=4),
        Model("Qwen3-Next", hidden=2048, intermediate=512, experts=512, top_k=10),
        Model("GLM-4.5", hidden=5120, intermediate=1536, experts=160, top_k=8, tp=4),
        Model("GLM-4.5-Air", hidden=4096, intermediate=1408, experts=128, top_k=8),
        Model("Mixtral-8x7B", hidden=4096, intermediate=14336, experts=8, top_k=2),
        Model("gpt-oss-120b", hidden=2880, intermediate=2880, experts=128, top_k=4),
        Model("small", hidden=512, intermediate=256, experts=16, top_k=4),
    )
}


@dataclass(frozen=True)
class Gating:
    """What experts compute between their weights."""

    activation: str = "silu"  # or "swiglu_oai"
    limit: float | None = None
    interleaved: bool = False
    biases: bool = False

    @property
    def notes(self) -> list[str]:
        """How it differs from plain SwiGLU."""
        notes = {
            self.activation: self.activation != "silu",
            f"limit {self.limit}": self.limit is not None,
            "interleaved": self.interleaved,
            "biases": self.biases,
        }
        return [note for note, holds in notes.items() if holds]


# A model has its own in the format that it is published in. In the others, every peer has plain SwiGLU.
_GATINGS = {
    ("deepseek-v4-flash", "mxfp4"): Gating(limit=10),
    ("deepseek-v4-pro", "mxfp4"): Gating(limit=10),
    ("gpt-oss-120b", "mxfp4"): Gating("swiglu_oai", 7, interleaved=True, biases=True),
    ("minimax-m3", "mxfp8"): Gating("swiglu_oai", 7),
}


def gating_of(model: Model, format: str) -> Gating:
    """Of a model whose weights are in this format of the benchmark's."""
    return _GATINGS.get((model.name.lower(), format), Gating())


@dataclass(frozen=True)
class Frame:
    """What a block has around its routed experts: the router's settings, and a shared expert as wide as they are."""

    scoring: str = "softmax"
    score_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1
    shared: bool = False
    shared_gate: bool = False

    @property
    def notes(self) -> list[str]:
        """What bears on the time."""
        notes = {
            self.scoring: True,
            "bias": self.score_bias,
            f"{self.top_groups} of {self.groups} groups": self.groups > 1,
            f"a {'gated ' * self.shared_gate}shared expert": self.shared,
        }
        return [note for note, holds in notes.items() if holds]


_SIGMOID = Frame("sigmoid", score_bias=True, shared=True)
_DEEPSEEK_V3 = replace(_SIGMOID, groups=8, top_groups=4, scale=2.5)
_FRAMES = {
    "deepseek-v3": _DEEPSEEK_V3,
    "deepseek-r1": _DEEPSEEK_V3,
    "deepseek-v4-flash": replace(_SIGMOID, scoring="sqrtsoftplus", scale=1.5),
    "deepseek-v4-pro": replace(_SIGMOID, scoring="sqrtsoftplus", scale=2.5),
    "kimi-k2": replace(_SIGMOID, scale=2.827),
    "kimi-k2.5": replace(_SIGMOID, scale=2.827),
    "minimax-m3": replace(_SIGMOID, scale=2),
    "glm-4.5": replace(_SIGMOID, scale=2.5),
    "glm-4.5-air": _SIGMOID,
    "qwen3-next": Frame(shared=True, shared_gate=True),
    "small": replace(_SIGMOID, groups=4, top_groups=2, scale=2.5, shared_gate=True),
}


def frame_of(model: Model) -> Frame:
    """A preset's own. Any other model gets a plain softmax and no shared expert."""
    preset = PRESETS.get(model.name.lower())
    is_preset = preset is not None and replace(preset, tp=model.tp) == model
    return _FRAMES.get(model.name.lower(), Frame()) if is_preset else Frame()


# Model families name the same size differently. The first key present wins: where a config has both,
# "intermediate_size" is the width of the dense layers.
_CONFIG_KEYS = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "hidden": ("hidden_size", "d_model"),
    "intermediate": (
        "moe_intermediate_size",
        "expert_ffn_hidden_size",
        "intermediate_size",
        "ffn_hidden_size",
    ),
}
_NESTED_CONFIGS = ("thinker_config", "text_config", "language_config", "llm_config", "ffn_config")


def find_model(source: str, tp: int | None = None) -> Model:
    """A preset by name, or the model of a config.json or its folder. `tp` overrides the preset's split."""
    model = PRESETS.get(source.lower())
    if model is None:
        path = Path(source).expanduser()
        if not path.exists():
            raise ValueError(
                f"the model {source!r} is neither a file, a folder nor a preset ({', '.join(PRESETS)})"
            )
        model = _read_config(path / "config.json" if path.is_dir() else path)
    return model if tp is None else replace(model, tp=tp)


def _read_config(path: Path) -> Model:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a {type(config).__name__}; a model's config is a JSON object")
    for key in _NESTED_CONFIGS:
        if isinstance(config.get(key), dict):
            config |= config[key]
    name = path.absolute().parent.name if path.name == "config.json" else path.stem
    return Model(name, **{size: _read_size(path, config, keys) for size, keys in _CONFIG_KEYS.items()})


def _read_size(path: Path, config: dict[str, Any], keys: tuple[str, ...]) -> int:
    key = next((key for key in keys if config.get(key) is not None), None)
    if key is None:
        raise ValueError(f"{path} does not describe an MoE model: it has none of {', '.join(keys)}")
    value = config[key]
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        value = value[0]  # given layer by layer
    if type(value) not in (int, float) or value < 1 or value % 1 != 0:
        raise ValueError(f"{path}: {key} is {json.dumps(value)}; it must be one positive integer")
    return int(value)
