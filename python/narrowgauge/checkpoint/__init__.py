"""Published 8-bit and 4-bit checkpoints, read as they are. Needs safetensors, and huggingface_hub for a hub id."""

from narrowgauge.checkpoint._checkpoint import Checkpoint, Layer, open
from narrowgauge.checkpoint._files import CheckpointError

__all__ = ["Checkpoint", "CheckpointError", "Layer", "open"]
