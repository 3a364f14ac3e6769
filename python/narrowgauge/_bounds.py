"""What the kernels take, for the code that must know before it calls them."""

from typing import Final

import torch

HALF_DTYPES: Final = (torch.bfloat16, torch.float16)  # of activations that are not quantised
WIDTH_MULTIPLE: Final = 16  # of K, H and I
MAX_EXPERTS: Final = 1024
MAX_TOP_K: Final = 32
