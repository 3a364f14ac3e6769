"""Hooks into an engine, which are installed only if the engine still looks as they expect."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from narrowgauge.plugins._policy import Policy

# A hook is called in place of its target, with the target's original function and then the same arguments.
Hook = Callable[..., Any]


def _parameters(function: Hook) -> list[str]:
    stars: dict[object, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(p.kind, p.name) for p in inspect.signature(function).parameters.values()]


def _mismatch(target: str, hook: Hook) -> str | None:
    found, expected = _parameters(pkgutil.resolve_name(target)), _parameters(hook)[1:]
    if expected[-2:] == ["*", "**"]:  # the hook passes the rest on unread
        found, expected = found[: len(expected) - 2], expected[:-2]
    if found == expected:
        return None
    return f"{target} takes ({', '.join(found)}), and not ({', '.join(expected)})"


def if_present(target: str, hook: Hook) -> dict[str, Hook]:
    """A hook for a function that only some installations have."""
    try:
        pkgutil.resolve_name(target)
    except Exception:  # importing an absent or broken package can fail in any way; then nothing calls it
        return {}
    return {target: hook}


def checked_hooks(policy: Policy, what: str, module: str, extra: bool = False) -> dict[str, Hook]:
    """The HOOKS of one of our modules, by their targets' dotted names: all of them, or none."""
    try:
        hooks: dict[str, Hook] = importlib.import_module(module).HOOKS
        reason = next(filter(None, (_mismatch(*item) for item in hooks.items())), None)
    except Exception as error:  # importing another version's modules can fail in any way
        reason = repr(error)
    if reason is None:
        return hooks
    policy.leave(what, f"this version's hooks differ: {reason}", extra)
    return {}
