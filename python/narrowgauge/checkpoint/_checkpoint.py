"""An open checkpoint."""

from __future__ import annotations

import copy
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from narrowgauge import nn
from narrowgauge._checks import require_flag
from narrowgauge._experts import Experts
from narrowgauge._library import Device
from narrowgauge._route import Router
from narrowgauge.checkpoint._assembly import read_experts
from narrowgauge.checkpoint._block import (
    find_shared,
    read_router,
    read_shared_gate,
    refuse_other_parts,
    require_fit,
)
from narrowgauge.checkpoint._config import layer_config, read_config, text_config
from narrowgauge.checkpoint._experts import StoredExperts, find_experts, find_members
from narrowgauge.checkpoint._files import CheckpointError, Tensors
from narrowgauge.checkpoint._formats import read_format
from narrowgauge.checkpoint._gate import Gate, read_gate
from narrowgauge.checkpoint._hub import find_folder
from narrowgauge.checkpoint._linear import read_linear
from narrowgauge.checkpoint._matrix import WEIGHTS, Matrix, find_matrix, is_narrow, is_quantised
from narrowgauge.checkpoint._parallel import WHOLE, Share
from narrowgauge.checkpoint._routing import read_routing
from narrowgauge.checkpoint._stacks import BLOCK_STACKS, stack_names
from narrowgauge.checkpoint._values import read_global_scale, read_input_scale, read_scale, read_zero
from narrowgauge.checkpoint._wide import WideExpert, WideSharedBlock, read_wide_matrices

_EXPERT = re.compile(r"((?:.*\.)?experts)\.(\d+)\.\w+")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


@dataclass(frozen=True)
class Layer:
    """One module of a checkpoint.

    Attributes:
        name: as the checkpoint spells it. All the routed experts of an MoE layer are one module.
        kind: the method of Checkpoint that reads it, or "unquantised", or "refused".
        description: its shape and format, or why it is refused.
        nbytes: the memory that its weights and scales take; 0 if it is refused.
    """

    name: str
    kind: Literal["linear", "experts", "unquantised", "refused"]
    description: str
    nbytes: int


class Checkpoint:
    """The layers of a model's folder, each read only when it is asked for. Made by `open`.

    Attributes:
        folder: where the files are.
        config: the content of config.json.
        format: "fp8", "compressed-tensors", "modelopt", "w4afp8", "mxfp4", "mxfp8", "awq", "gptq" or "unquantised".
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._config = read_config(folder)
        self.config: dict[str, Any] = self._config.values
        self._format = read_format(folder)
        self.format = self._format.name
        self._tensors = Tensors(folder)
        self._text_config = text_config(self._config)
        self._modules: dict[str, list[str]] = {}  # of each layer
        self._expert_counts: dict[str, int] = {}
        for module in self._tensors.leaves:
            layer = module
            if expert := _EXPERT.fullmatch(module):
                layer = expert[1]
                self._expert_counts[layer] = max(self._expert_counts.get(layer, 0), int(expert[2]) + 1)
            block, _, role = module.rpartition(".")
            if role in BLOCK_STACKS.get(block.rpartition(".")[2], ()):
                layer = f"{block}.experts"
            self._modules.setdefault(layer, []).append(module)

    def linear(
        self,
        *names: str | Sequence[str],
        device: Device = "cpu",
        tensor_parallel: Share = WHOLE,
        split: str = "outputs",
        quantize_inputs: bool | None = None,
    ) -> nn.Linear:
        """A dense layer. Several, such as q, k and v, become one whose outputs follow each other.

        Args:
            names: modules, such as "model.layers.0.self_attn.q_proj".
            device: where the layer goes.
            tensor_parallel: (rank, world), for this rank's slice of each module: whole heads, with KV heads
                repeated if there are fewer than ranks, and its part of each projection that is stored fused.
            split: the axis that is sliced, "outputs" or "inputs". With "inputs" the ranks' results add up.
            quantize_inputs: True for FP8 inputs, False for 16-bit ones, or None for the format's default.
        """
        modules = [module for name in names for module in ([name] if isinstance(name, str) else name)]
        if not modules:
            raise ValueError("names is empty; it must name at least one module")
        parts = [*map(self._with_inputs(quantize_inputs)._find_linear, modules)]
        self._warn_of_narrower_inputs(parts[0])
        return read_linear(self._tensors, self._config, parts, device, tensor_parallel, split)

    def experts(
        self,
        name: str,
        *,
        device: Device = "cpu",
        tensor_parallel: Share = WHOLE,
        expert_parallel: Share = WHOLE,
        quantize_inputs: bool | None = None,
    ) -> Experts:
        """The routed experts of an MoE layer, with the activation and other settings that config.json gives it.

        Args:
            name: the module, such as "model.layers.0.mlp.experts".
            device: where the experts go.
            tensor_parallel: (rank, world), for what `Experts.shard` would give.
            expert_parallel: (rank, world), for this rank's run of E / world consecutive experts.
            quantize_inputs: as in `linear`.
        """
        gate = read_gate(self._text_config, name)
        return self._with_inputs(quantize_inputs)._read_experts(
            name, gate, device, tensor_parallel, expert_parallel
        )

    def router(self, name: str, *, device: Device = "cpu") -> Router:
        """The router of an MoE block, with the settings that config.json and the model's type give it.

        Args:
            name: the block, such as "model.layers.0.mlp".
            device: where the router goes.
        """
        routing = read_routing(self._text_config, name)
        return read_router(self._tensors, self._format, routing, name).to(device)

    def moe_block(
        self,
        name: str,
        *,
        device: Device = "cpu",
        tensor_parallel: Share = WHOLE,
        quantize_inputs: bool | None = None,
    ) -> nn.MoEBlock:
        """A whole MoE block: its router, its routed experts, and any shared expert with its gate.

        torch runs a shared expert that is not quantised.

        Args:
            name: the block, such as "model.layers.0.mlp".
            device: where the block goes.
            tensor_parallel: (rank, world), for this rank's slice of every expert. The ranks' results add up.
            quantize_inputs: as in `linear`.
        """
        source, tensors, routed = self._with_inputs(quantize_inputs), self._tensors, f"{name}.experts"
        router, gate = self.router(name, device=device), read_gate(self._text_config, routed)
        modules = find_shared(tensors, name, gate.gated)
        refuse_other_parts(tensors, name, self._modules, modules)
        require_fit(tensors, self._text_config, name, router, self._find_experts(routed), modules)
        factor = read_shared_gate(tensors, self._format, self._text_config, name, device)
        own = read_gate(self._text_config, routed, is_shared=True) if modules else gate

        experts, shared = source._read_experts(routed, gate, device, tensor_parallel), None
        if any(is_quantised(tensors, module) for module in modules):
            stored = find_members(tensors, source._format, own, [modules])
            shared = read_experts(tensors, stored, own, device, tensor_parallel, WHOLE)
        elif modules:
            gate_up, down = read_wide_matrices(
                tensors, modules, experts.down.shape[1], own.gated, tensor_parallel
            )
            return WideSharedBlock(
                router, experts, WideExpert(gate_up.to(device), down.to(device), own, factor)
            )
        return nn.MoEBlock(router, experts, shared, factor)

    def tensor(self, name: str, *, device: Device = "cpu") -> torch.Tensor:
        """A tensor that is not quantised, such as a router's, a norm's or an embedding's, as it is stored.

        Args:
            name: such as "model.layers.0.mlp.gate.weight".
            device: where the tensor goes.
        """
        module, _, leaf = name.rpartition(".")
        if name not in self._tensors:
            near = self._tensors.leaves.get(name) or self._tensors.leaves.get(module)
            owner = name if name in self._tensors.leaves else module
            raise self._tensors.error(name, "is missing" + (f"; {owner} has {sorted(near)}" if near else ""))
        is_fp8 = self._tensors.header(name).dtype.startswith("F8") and "scale" not in leaf
        is_stack = self._has_stacks(module) and name in stack_names(self._tensors, module)
        if is_fp8 or is_stack or (leaf in WEIGHTS and is_quantised(self._tensors, module)):
            raise self._tensors.error(
                name, "is quantised; read it with `linear` or `experts`, whose weights have `dequantize`"
            )
        return self._tensors.read(name).to(device)

    def layers(self) -> list[Layer]:
        """Every module, in the order of their numbers, checked against the files' headers. Reads no weights."""
        return [self._describe(name) for name in sorted(self._modules, key=_numbers_in_order)]

    def _with_inputs(self, quantize_inputs: bool | None) -> Checkpoint:
        """A view of the same files, whose layers all take those inputs."""
        if quantize_inputs is None:
            return self
        require_flag("quantize_inputs", quantize_inputs)
        view = copy.copy(self)
        view._format = self._format.with_inputs(quantize_inputs)
        return view

    def _tensor_names(self, layer: str) -> list[str]:
        leaves = self._tensors.leaves
        return [f"{m}.{leaf}" if m else leaf for m in self._modules[layer] for leaf in sorted(leaves[m])]

    def _find_linear(self, name: str) -> Matrix:
        return find_matrix(self._tensors, self._format, name)

    def _find_experts(self, name: str) -> StoredExperts:
        count = self._expert_counts.get(name, 0)
        counted_by = f"there is a {name}.{count - 1}"
        config = layer_config(self._text_config, name)
        key = next((key for key in _EXPERT_COUNTS if config.get(key, int)), "")
        if (stated := config.get(key, int) or 0) > count:
            count, counted_by = stated, f"{key} is {stated} in {self._config.file.name}"
        gate = read_gate(self._text_config, name)
        return find_experts(
            self._tensors, self._format, gate, name, count, counted_by, self._modules.get(name, [])
        )

    def _read_experts(
        self,
        name: str,
        gate: Gate,
        device: Device,
        tensor_parallel: Share = WHOLE,
        expert_parallel: Share = WHOLE,
    ) -> Experts:
        stored = self._find_experts(name)
        self._warn_of_narrower_inputs(stored.down[0], stacklevel=4)
        return read_experts(self._tensors, stored, gate, device, tensor_parallel, expert_parallel)

    def _has_stacks(self, name: str) -> bool:
        stacks = stack_names(self._tensors, name) if name.endswith("experts") else []
        return any(stack in self._tensors and is_narrow(self._tensors, stack) for stack in stacks)

    def _check_scales(self, name: str) -> None:
        """Refuses the values that reading a quantised layer would."""
        if self._has_stacks(name) or name in self._expert_counts:
            stored = self._find_experts(name)
            by_input = [stored.gate_up, stored.down]
        else:
            by_input = [[self._find_linear(name)]]
        for matrices in by_input:
            for matrix in matrices:
                read_scale(self._tensors, matrix.scale, matrix.scale_dtype)
                read_zero(self._tensors, matrix)
                read_global_scale(self._tensors, matrix)
            read_input_scale(self._tensors, matrices)

    def _refuse_uneven_experts(self) -> None:
        """Refuses an expert that lacks a tensor which others of its layer have, or has it in another shape."""
        for layer, count in self._expert_counts.items():
            numbered = (
                re.fullmatch(r"\.\d+(\..+)", n.removeprefix(layer)) for n in self._tensor_names(layer)
            )
            for role in sorted({found[1] for found in numbered if found}):
                first, others = f"{layer}.0{role}", (f"{layer}.{expert}{role}" for expert in range(1, count))
                wanted = list(self._tensors.header(first).shape)
                for name in others:
                    if (shape := list(self._tensors.header(name).shape)) != wanted:
                        raise self._tensors.error(name, f"has shape {shape}, but {first} has {wanted}")

    def _describe(self, name: str) -> Layer:
        try:
            headers = [self._tensors.header(tensor) for tensor in self._tensor_names(name)]
            is_stack = self._has_stacks(name)
            if not is_stack and not any(
                is_quantised(self._tensors, module) for module in self._modules[name]
            ):
                self._refuse_stray_fp8(name)
                dtypes = " and ".join(sorted({header.dtype for header in headers}))
                return Layer(name, "unquantised", dtypes, sum(header.nbytes for header in headers))
            if not is_stack and name not in self._expert_counts:
                matrix = self._find_linear(name)
                return Layer(name, "linear", f"{list(matrix.shape)}, {matrix.description}", matrix.nbytes)
            stored = self._find_experts(name)
        except CheckpointError as error:
            return Layer(name, "refused", str(error), 0)
        hidden, intermediate = stored.down[0].shape[-2:]
        description = f"E = {stored.count}, H = {hidden}, I = {intermediate}, {stored.down[0].description}"
        return Layer(name, "experts", description, sum(m.nbytes for m in stored.gate_up + stored.down))

    def _refuse_stray_fp8(self, layer: str) -> None:
        for name in self._tensor_names(layer):
            header = self._tensors.header(name)
            if (header.dtype.startswith("F8") and "scale" not in name) or not header.is_readable:
                raise self._tensors.error(
                    name, f"is {header.dtype}, but is not a linear layer's or an expert's weight"
                )

    def _warn_of_narrower_inputs(self, matrix: Matrix, stacklevel: int = 3) -> None:
        scheme = matrix.scheme
        if scheme.inputs == "unquantised" and scheme.takes_fp8 and scheme.quantize_inputs is None:
            warnings.warn(
                f"{self._format.file} quantises weights only; narrowgauge also rounds their inputs to FP8. "
                "quantize_inputs=False keeps them in 16 bits, and `narrowgauge check --text` measures the difference",
                stacklevel=stacklevel,
            )


def open(path_or_hub_id: str | os.PathLike[str], *, revision: str | None = None) -> Checkpoint:
    """Opens a folder of safetensors, or a hub repository, which is downloaded to the hub's cache if need be.

    Raises:
        CheckpointError: here or when a layer is read, naming the file, the tensor and the cause.
    """
    return Checkpoint(find_folder(path_or_hub_id, revision))


def _numbers_in_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
