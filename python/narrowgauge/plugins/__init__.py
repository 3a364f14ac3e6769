"""The entry points through which SGLang and vLLM find narrowgauge. Nothing here is meant to be called."""
