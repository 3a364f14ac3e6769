"""Which of a model's modules can give their place to an `nn.Linear` of ours."""

from __future__ import annotations

import inspect
import re
from functools import cache

import torch
from transformers import PreTrainedModel

_KEPT_IN_FP32 = ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules")
# Mamba's layers hand out_proj's weight to a kernel only in training.
_WEIGHT_READ = re.compile(r"(?<!outproj_weight=)self\.(\w+)\.weight\b")


def reason_for_wide_weight(model: PreTrainedModel, name: str) -> str | None:
    """Why the model's own code needs a module's weight in floats, if it does."""
    weights = model.get_submodule(name).named_parameters(recurse=False)
    matrices = [f"{name}.{leaf}" for leaf, weight in weights if weight.dim() > 1]
    # Such a module's callers often cast its input to its weight's dtype. The patterns match as in from_pretrained.
    for setting in _KEPT_IN_FP32:
        for pattern in getattr(model, setting, None) or ():
            if any(re.search(pattern.replace("*", ".*"), matrix) for matrix in matrices):
                return f"it is in the model's {setting}"
    owner, _, attribute = name.rpartition(".")
    parent = model.get_submodule(owner)
    if not isinstance(parent, PreTrainedModel) and attribute in _read_directly(parent.__class__):
        return f"{type(parent).__name__} reads its weight directly"
    return None


@cache
def _read_directly(kind: type[torch.nn.Module]) -> set[str]:
    methods = (
        method
        for base in kind.__mro__
        if base.__module__.startswith("transformers.")
        for name, method in vars(base).items()
        if inspect.isfunction(method) and "init" not in name
    )
    return {name for method in methods for name in _WEIGHT_READ.findall(inspect.getsource(method))}
