"""DeepGEMM's process-wide settings. They reach only the calls made through this package."""

import torch

from narrowgauge._checks import require_int
from narrowgauge._options import Options
from narrowgauge.compat.deep_gemm import _upstream


def set_num_sms(new_num_sms: int) -> None:
    """Later GEMMs use at most this many SMs (threads, on the CPU); 0 means all."""
    require_int("new_num_sms", new_num_sms, 0)
    _upstream.remember("set_num_sms", new_num_sms)


def get_num_sms() -> int:
    if limit := _upstream.settings.get("set_num_sms"):
        return int(limit)
    if torch.cuda.is_available():
        return int(torch.cuda.get_device_properties().multi_processor_count)
    return torch.get_num_threads()


def set_pdl(new_enable_pdl: bool) -> None:
    """For forwarded calls. narrowgauge's own launches keep stream order, with or without it."""
    _upstream.remember("set_pdl", new_enable_pdl)


def get_pdl() -> bool:
    return bool(_upstream.settings.get("set_pdl"))


def use_deterministic_algorithms(enabled: bool) -> None:
    """Later GEMMs are batch-invariant: a row's bits do not depend on the other rows."""
    _upstream.remember("use_deterministic_algorithms", bool(enabled))


def get_deterministic_algorithms() -> bool:
    return bool(_upstream.settings.get("use_deterministic_algorithms"))


def options(expected_rows: int | None = None) -> Options | None:
    max_sms, invariant = _upstream.settings.get("set_num_sms") or None, get_deterministic_algorithms()
    if max_sms is None and expected_rows is None and not invariant:
        return None
    return Options(batch_invariant=invariant, max_sms=max_sms, expected_rows=expected_rows)
