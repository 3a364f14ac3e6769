"""vLLM's MoE activations, as settings of Experts."""

from typing import Any

from narrowgauge.plugins._layers import activation_obstacle
from narrowgauge.plugins._policy import first

_GPT_OSS = {"limit": 7.0, "alpha": 1.702, "beta": 1.0}  # fixed in vLLM's "swigluoai"


def plain_obstacle(config: Any) -> str | None:
    is_plain_glu = config.swiglu_alpha in (None, 1) and config.swiglu_beta in (None, 0)
    return activation_obstacle(config.activation.value, config.swiglu_limit, is_plain_glu)


def shaped_obstacle(config: Any) -> str | None:
    """The same, where activations with parameters are taken too."""
    name = config.activation.value
    given = {"limit": config.swiglu_limit, "alpha": config.swiglu_alpha, "beta": config.swiglu_beta}
    given = {key: value for key, value in given.items() if value is not None}
    if name == "swigluoai":
        return first((not given.items() <= _GPT_OSS.items(), f"they have {given} beside {name}"))
    if name == "swigluoai_uninterleave":
        return first(("limit" not in given, f"they have no limit beside {name}"))
    if name == "situ":
        betas = (config.activation_situ_beta, config.activation_situ_linear_beta)
        return first(
            (given, f"they have {given} beside {name}"),
            (not all(beta and beta > 0 for beta in betas), f"their SiTU has the betas {betas}"),
        )
    return plain_obstacle(config)


def activation_settings(name: str, config: Any) -> dict[str, Any]:
    """`config` is an ApplyMoEActivationConfig."""
    if name == "swigluoai":
        return {"activation": "swiglu_oai", "interleaved": True, **_GPT_OSS}
    if name == "swigluoai_uninterleave":
        parameters = {"limit": config.clamp_limit, "alpha": config.alpha, "beta": config.beta}
        return {"activation": "swiglu_oai", **parameters}
    if name == "situ":
        parameters = {"alpha": config.activation_situ_beta, "beta": config.activation_situ_linear_beta}
        return {"activation": name, **parameters}
    return {"activation": name, "limit": config.clamp_limit}
