"""The hook by which from_pretrained leaves the quantised modules to narrowgauge."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowgauge.transformers._experts import is_experts

METHOD = "narrowgauge"

logger = logging.get_logger("transformers.narrowgauge")


@register_quantization_config(METHOD)
class NarrowgaugeConfig(QuantizationConfigMixin):
    """A model's `config.quantization_config`.

    Attributes:
        scheme: the scheme given to `quantize`, or the checkpoint's format.
        layers: the quantised modules, by the names that they came with.
        left_alone: why `quantize` did not quantise each of the other layers.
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
        self._renamings: list[WeightRenaming] = []

    def is_serializable(self) -> bool:
        return False

    def update_device_map(self, device_map: Any) -> Any:
        # Given to from_pretrained, a device map would need accelerate.
        rehearsing = isinstance(self.quantization_config, RehearsalConfig)
        return {"": torch.device("meta")} if rehearsing else device_map

    def renamed(self, name: str) -> str:
        """What the model calls a tensor of the checkpoint."""
        return str(rename_source_key(name, self._renamings, [])[0])

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        modules = dict(model.named_modules())
        for layer in self.quantization_config.layers:
            key, converted = rename_source_key(f"{layer}.weight", self._renamings, converters)
            name = key.removesuffix(".weight")
            name = name if name in modules else f"{model.base_model_prefix}.{name}"
            # What is not vacated, such as a weight that transformers would rearrange, is reported as missing.
            module = modules.get(name)
            if (
                module is not None
                and converted is None
                and (type(module) is torch.nn.Linear or is_experts(module))
            ):
                self.vacated[layer] = name, module
                model.set_submodule(name, torch.nn.Module())
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}


def mark_quantised(model: PreTrainedModel, config: NarrowgaugeConfig) -> None:
    """Gives `model` the marks that from_pretrained would, so that transformers refuses to save or train it."""
    model.hf_quantizer = NarrowgaugeQuantizer(config)
    model.config.quantization_config = config
    model.is_quantized = True
    model.quantization_method = METHOD
