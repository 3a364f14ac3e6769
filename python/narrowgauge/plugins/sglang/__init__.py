"""The plug-in for SGLang. docs/sglang.md describes it."""

from narrowgauge.plugins._hooks import Hook, checked_hooks
from narrowgauge.plugins._policy import NotTakenOver, Policy, requested_parts

_TESTED_VERSIONS = ("0.5.23", "1.0.1")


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
        if part == "moe" and policy.block:  # apart, since it imports a model
            hooks |= checked_hooks(policy, "the routing of MoE layers", f"{__name__}._block", extra=True)
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
