"""The hook by which from_pretrained leaves the quantised modules to narrowgauge."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowgauge import nn
from narrowgauge.checkpoint._stacks import BLOCK_STACKS
from narrowgauge.transformers._experts import is_experts, is_llama4_experts
from narrowgauge.transformers._plain import reason_for_wide_weight

METHOD = "narrowgauge"

logger = logging.get_logger("transformers.narrowgauge")


@register_quantization_config(METHOD)
class NarrowgaugeConfig(QuantizationConfigMixin):
    """A model's `config.quantization_config`.

    Attributes:
        scheme: the scheme given to `quantize`, or the checkpoint's format.
        layers: the quantised modules, by the names that they came with.
        left_alone: why `quantize` did not quantise each of the other layers, or why `load` dequantised one.
    """

    def __init__(
        self, scheme: str, layers: Sequence[str] = (), left_alone: Mapping[str, str] | None = None, **_: Any
    ) -> None:
        self.quant_method = METHOD
        self.scheme = scheme
        self.layers = list(layers)
        self.left_alone = dict(left_alone or {})


class RehearsalConfig(NarrowgaugeConfig):
    """Keeps the whole model on the meta device."""


@register_quantizer(METHOD)
class NarrowgaugeQuantizer(HfQuantizer):
    """Takes the quantised modules out of the empty model, so that no memory is spent on them in 16 bits."""

    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: NarrowgaugeConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        # For each layer of the checkpoint that the model has: its name there, and its module without weights.
        self.vacated: dict[str, tuple[str, torch.nn.Module]] = {}
        self.shapes: dict[str, torch.Size] = {}  # of the other tensors, by the model's config
        self.dequantised: dict[str, str] = {}  # why each module that the model has could not be vacated
        self._renamings: list[WeightRenaming] = []
        self._converters: list[WeightConverter] = []
        self._prefix = ""
        self._modules: set[str] = set()

    def is_serializable(self) -> bool:
        return False

    def update_device_map(self, device_map: Any) -> Any:
        # Given to from_pretrained, a device map would need accelerate.
        rehearsing = isinstance(self.quantization_config, RehearsalConfig)
        return {"": torch.device("meta")} if rehearsing else device_map

    def renamed(self, name: str) -> str:
        """What the model calls a tensor of the checkpoint."""
        return str(rename_source_key(name, self._renamings, [])[0])

    def place_of(self, tensor: str) -> tuple[str | None, bool]:
        """The model's module that takes a tensor of the checkpoint, and whether transformers rearranges it."""
        key, converter = rename_source_key(tensor, self._renamings, self._converters)
        for name, converted in ((key, converter is not None), (tensor, False)):
            module = name.rpartition(".")[0]
            for spelling in (module, self._prefix + module, module.removeprefix(self._prefix)):
                if spelling in self._modules:
                    return spelling, converted
        return None, False

    def _vacate(self, model: PreTrainedModel, layer: str) -> None:
        name, converted = self.place_of(f"{layer}.weight")
        block, _, role = layer.rpartition(".")
        if name is None and role == "experts" and (stacks := BLOCK_STACKS.get(block.rpartition(".")[2])):
            name, converted = self.place_of(f"{block}.{stacks[-1]}.weight")
        if name is None:
            return
        module = model.get_submodule(name)
        if is_experts(module) or is_llama4_experts(module):
            reason = None
        elif converted:
            reason = "transformers rearranges its weight"
        elif type(module) is not torch.nn.Linear:
            reason = f"its class is {type(module).__name__}, not torch.nn.Linear"
        else:
            reason = reason_for_wide_weight(model, name)
        if reason:
            self.dequantised[layer] = reason
        else:
            self.vacated[layer] = name, module
            model.set_submodule(name, torch.nn.Module())

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._prefix = f"{model.base_model_prefix}."
        self._modules = {name for name, _ in model.named_modules()}
        for layer in self.quantization_config.layers:
            self._vacate(model, layer)
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}


def mark_quantised(model: PreTrainedModel, config: NarrowgaugeConfig) -> None:
    """Gives `model` the marks that from_pretrained would, so that transformers refuses to save or train it."""
    model.hf_quantizer = NarrowgaugeQuantizer(config)
    model.config.quantization_config = config
    model.is_quantized = True
    model.quantization_method = METHOD


def count_quantised_weights(model: PreTrainedModel) -> None:
    """Makes `model.num_parameters` count them, though they are buffers."""
    # The copy shares the model's modules. The model itself would make a cycle, and `del` would free nothing.
    model.num_parameters = partial(_num_parameters, copy.copy(model))


def _num_parameters(
    model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count = int(type(model).num_parameters(model, only_trainable, exclude_embeddings))
    for module in () if only_trainable else model.modules():
        if isinstance(module, nn.Linear):
            count += math.prod(module.w.shape) + (0 if module.bias is None else module.bias.numel())
        elif isinstance(module, nn.MoE):
            experts = module.experts
            count += math.prod(experts.gate_up.shape) + math.prod(experts.down.shape)
            count += sum(bias.numel() for bias in experts.biases if bias is not None)
    return count
