"""The plug-in for vLLM. docs/vllm.md describes it."""

import functools
import pkgutil
from typing import Any

import narrowgauge
from narrowgauge.plugins._hooks import Hook, checked_hooks
from narrowgauge.plugins._policy import Policy, requested_parts

_TESTED_VERSIONS = ("0.35.0",)

# For each part: what its modules take over. Each needs those before it.
_MODULES = {
    "linear": {"_linear": "every linear layer"},
    "moe": {
        "_moe": "every moe layer",
        "_groups": "MXFP4, MXFP8, NVFP4 and W4A16 MoE layers",
        "_block": "the routing of MoE layers",
    },
}

_installed: set[str] = set()


def register() -> None:
    """The entry point, which vLLM calls in each process."""
    if not (parts := requested_parts()):
        return
    import vllm
    from vllm import envs

    policy = Policy("vLLM")
    policy.note_version(vllm.__version__, _TESTED_VERSIONS)
    # vLLM keys its cache of compiled graphs on these. Otherwise it could replay a graph traced without us.
    key = f"{narrowgauge.__version__} {parts} {policy.any_device} {policy.fp8_activations} {policy.block}"
    envs.environment_variables["NARROWGAUGE"] = lambda: key

    for part in parts:
        for module, what in _MODULES[part].items():
            if module == "_block" and not policy.block:
                continue
            if not (hooks := checked_hooks(policy, what, f"{__name__}.{module}", extra=module == "_block")):
                break
            for target in hooks.keys() - _installed:
                _wrap(target, hooks[target])
                _installed.add(target)


def _wrap(target: str, hook: Hook) -> None:
    """vLLM's own registries rank a plug-in's kernels last, and cannot keep it from requantising weights."""
    path, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, hooked)
