"""Describes the package as its users see it. tests/released holds what release 0.1.0 gave for the same."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge import cli, parallel

RELEASED = Path(__file__).resolve().parents[2] / "released"
needs_fixtures = pytest.mark.skipif(not RELEASED.is_dir(), reason="a bundle has no tests/released")

# The names of each public module, where its __all__ does not give them.
MODULES = {
    "narrowgauge": None,
    "narrowgauge.checkpoint": None,
    "narrowgauge.cli": ["main"],
    "narrowgauge.compat.deep_gemm": None,
    "narrowgauge.compat.deep_gemm.utils": None,
    "narrowgauge.compat.deep_gemm.utils.layout": None,
    "narrowgauge.compat.deep_gemm.utils.math": None,
    "narrowgauge.compat.sglang": None,
    "narrowgauge.nn": None,
    "narrowgauge.parallel": None,
    "narrowgauge.plugins.sglang": ["register"],
    "narrowgauge.plugins.vllm": ["register"],
    "narrowgauge.transformers": None,
}


def signature_text(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    # A default such as <built-in function iter> is quoted, so that the text is Python.
    return re.sub(r"<[^>]*>", lambda found: repr(found[0]), str(inspect.Signature(parameters)))


def describe_module(name):
    """Each public name's signature, or its value, or else what kind of thing it is."""
    module, names = importlib.import_module(name), {}
    for public in MODULES[name] or module.__all__:
        value = getattr(module, public)
        if inspect.isclass(value):
            names |= _describe_class(public, value)
        elif callable(value):
            names[public] = signature_text(value)
        else:
            names[public] = (
                "attribute" if inspect.ismodule(value) or public == "__version__" else f"= {value}"
            )
    return names


def _describe_class(name, owner):
    foreign = [base for base in owner.__mro__ if not base.__module__.startswith("narrowgauge")]
    ours = [base for base in owner.__mro__ if base not in foreign]
    names = {f"{name} is a {base.__name__}": "base" for base in foreign if base is not object}
    if not issubclass(owner, Exception):
        names[name] = signature_text(owner)
    for base in reversed(ours):
        fields = [field.name for field in dataclasses.fields(base)] if dataclasses.is_dataclass(base) else []
        for member in (*inspect.get_annotations(base), *fields, *vars(base)):
            if not member.startswith("_"):
                value = getattr(owner, member, None)
                names[f"{name}.{member}"] = signature_text(value) if inspect.isroutine(value) else "attribute"
    return names


def describe_commands():
    """Every flag and positional argument, under the words that come before it."""
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse,
        contextlib.suppress(SystemExit),
    ):
        cli.main([])
    return dict(_describe_parser("narrowgauge", parse.call_args.args[0]))


def _describe_parser(command, parser):
    positions = iter(range(len(parser._actions)))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _describe_parser(f"{command} {name}", inner)
            continue
        facts = {
            "action": type(action).__name__.strip("_").removesuffix("Action"),
            "nargs": action.nargs,
            "required": action.required,
            "default": str(action.default),
            "const": str(action.const),
            "choices": action.choices and list(action.choices),
        }
        for flag in action.option_strings or [f"<{next(positions)}>"]:
            yield f"{command} {flag}", facts


@contextlib.contextmanager
def lone_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _packed(values):
    weight = ng.quantize_int4(values)
    return ng.pack_int4(weight.data, weight.scale)


# How each format is made, and the least H and I that show its scales.
_FORMATS = {
    "fp8 block": (lambda values: ng.quantize(values, ng.PER_BLOCK), 144, 16),
    "fp8 row": (lambda values: ng.quantize(values, ng.PER_ROW), 32, 16),
    "fp8 tensor": (lambda values: ng.quantize(values, ng.PER_TENSOR), 32, 16),
    "int4 g128": (lambda values: ng.quantize_int4(values), 128, 128),
    "int4 g64": (lambda values: ng.quantize_int4(values, 64), 128, 64),
    "int4 packed": (_packed, 128, 128),
}


def make_modules():
    """Each module in each format, with random weights, and random arguments for it. Needs `lone_rank`."""
    modules = {}
    for name, (quantize, hidden, intermediate) in _FORMATS.items():
        x, wide_x = torch.randn(3, hidden).bfloat16(), torch.randn(3, 2 * hidden).bfloat16()
        routed = (x, torch.rand(3, 1) + 0.5, torch.tensor([[0], [1], [0]]))
        # Far enough from the dynamic scales, and from each other, that they saturate.
        scales = [(torch.rand(()) + 1) / 448 for _ in range(2)]
        w = quantize(torch.randn(8, 2 * hidden))
        gate_up = quantize(torch.randn(2, 2 * intermediate, hidden) / hidden**0.5)
        down = quantize(torch.randn(2, hidden, intermediate))
        experts = ng.Experts(gate_up, down)
        static = ng.Experts(gate_up, down, activation="gelu", limit=2.0, input_scales=tuple(scales))
        modules |= {
            f"Linear, {name}": (ng.nn.Linear(w), (wide_x,)),
            f"Linear, {name}, static": (ng.nn.Linear(w, torch.randn(8).bfloat16() * 9, scales[0]), (wide_x,)),
            f"MoE, {name}": (ng.nn.MoE(experts), routed),
            f"MoE, {name}, static": (ng.nn.MoE(static), routed),
            f"ExpertParallelMoE, {name}": (parallel.ExpertParallelMoE(experts, None), routed),
            f"TensorParallelMoE, {name}": (parallel.TensorParallelMoE(experts, None), routed),
            f"ShardedLMHead, {name}": (parallel.ShardedLMHead(w, None, 7), (wide_x,)),
        }
    head = parallel.ShardedLMHead(torch.randn(8, 32).bfloat16(), None, 7)
    return modules | {"ShardedLMHead, bf16": (head, (torch.randn(3, 32).bfloat16(),))}
