"""The float64 model, which `narrowgauge selftest` shares."""

from narrowgauge.selftest.reference import *  # noqa: F403
