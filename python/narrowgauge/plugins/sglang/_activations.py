"""The activation of a MoeRunnerConfig, as settings of Experts."""

from typing import Any

from narrowgauge.plugins._layers import activation_obstacle


def _parameters(config: Any) -> tuple[float | None, float | None, float | None]:
    return config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit


def plain_obstacle(config: Any) -> str | None:
    is_plain_glu = config.is_gated and _parameters(config) == (None, None, None)
    return activation_obstacle(config.activation, config.swiglu_limit, is_plain_glu)


def shaped_obstacle(config: Any) -> str | None:
    """The same, where gpt-oss's activation and SiTU are taken too."""
    alpha, beta, limit = _parameters(config)
    # SGLang's kernels agree only where beta is what Triton's has built in.
    has_form = (config.activation, beta) in (("silu", None), ("silu", 1), ("situ", None))
    are_given = all(value is not None and value > 0 for value in (alpha, limit))
    if has_form and are_given and config.is_gated and config.swiglu_limit is None:
        return None
    return plain_obstacle(config)


def is_interleaved(config: Any) -> bool:
    """SGLang reads its flag only for gpt-oss's activation."""
    return config.activation == "silu" and config.gemm1_alpha is not None and bool(config.gate_up_interleaved)


def activation_settings(config: Any) -> dict[str, Any]:
    alpha, _, limit = _parameters(config)
    if config.activation == "situ":
        return {"activation": "situ", "alpha": alpha, "beta": limit}
    if alpha is not None:
        return {
            "activation": "swiglu_oai",
            "alpha": alpha,
            "limit": limit,
            "interleaved": is_interleaved(config),
        }
    return {"activation": config.activation, "limit": config.swiglu_limit}
