"""Settings of experts, by name."""

import torch

from support.calls import static_scales


def static(call):
    return call.with_experts(input_scales=static_scales(call.device, 0.01, 0.02))


def on_input(call):
    return call.with_experts(weight_on_input=True)


SETTINGS = {
    "biases": lambda call: call.with_biases(torch.float32),
    "interleaved": lambda call: call.with_experts(interleaved=True),
    "gpt-oss": lambda call: call.with_biases().with_experts(
        activation="swiglu_oai", limit=1.5, interleaved=True
    ),
    "situ": lambda call: call.with_experts(activation="situ", alpha=0.75, beta=1.5),
    "limit after": lambda call: call.with_experts(limit=0.5, limit_after=True),
    "ungated gelu": lambda call: call.without_gate().with_experts(activation="gelu"),
    "ungated relu2 with biases": lambda call: (
        call.with_biases(torch.float16).without_gate().with_experts(activation="relu2")
    ),
    "own static scales": lambda call: static(call).with_a_scale_for_each_expert(),
    "weight on input": on_input,
    "weight on input, static scales": lambda call: on_input(static(call)),
    "weight on input, own static scales": lambda call: on_input(static(call).with_a_scale_for_each_expert()),
}


def with_setting(call, name):
    return SETTINGS[name](call)


def cases_of(schemes, names=SETTINGS):
    """Each setting with each scheme that can have it."""
    return [
        (name, scheme)
        for name in names
        for scheme in schemes
        if scheme != "block" or name not in ("interleaved", "gpt-oss")
    ]
