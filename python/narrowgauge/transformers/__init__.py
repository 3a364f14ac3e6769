"""transformers models that run on narrowgauge. Importing this registers the experts implementation "narrowgauge"."""

from narrowgauge.transformers import _implementation  # noqa: F401
from narrowgauge.transformers._load import load
from narrowgauge.transformers._quantize import quantize

__all__ = ["load", "quantize"]
