"""The plug-in for SGLang. docs/sglang.md describes it."""

from narrowgauge.plugins._hooks import Hook, checked_hooks
from narrowgauge.plugins._policy import NotTakenOver, Policy, requested_parts

_TESTED_VERSIONS = ("0.5.23", "1.0.1")
_BLOCKS = {
    "Qwen3-MoE": "_block",
    "DeepSeek-V3": "_block_deepseek",
    "GLM-4": "_block_glm",
    "gpt-oss": "_block_gpt_oss",
    "Qwen2-MoE": "_block_qwen2",
}


def register() -> None:
    """The entry point, which SGLang calls once in each process."""
    try:
        if parts := requested_parts():
            _install(parts)
    except (NotTakenOver, ValueError) as error:
        raise SystemExit(str(error)) from error  # SGLang would only log an Exception, and carry on


def _install(parts: tuple[str, ...]) -> None:
    import sglang
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    policy = Policy("SGLang")
    policy.note_version(sglang.__version__, _TESTED_VERSIONS)
    hooks: dict[str, Hook] = {}
    for part in parts:
        hooks |= checked_hooks(policy, f"every {part} layer", f"{__name__}._{part}")
        if part == "moe" and policy.block:  # apart, since each may differ by itself
            hooks |= checked_hooks(policy, "the top-k", f"{__name__}._routing", extra=True)
            for model, module in _BLOCKS.items():
                hooks |= checked_hooks(policy, f"{model}'s routing", f"{__name__}.{module}", extra=True)
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
