"""gpt-oss's whole block."""

from sglang.srt.models.gpt_oss import TinyGemmLinear

from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins.sglang._block import softmax_block

HOOKS: dict[str, Hook] = {
    "sglang.srt.models.gpt_oss.GptOssSparseMoeBlock.forward_normal": softmax_block("router", TinyGemmLinear)
}
