"""The kernel that holds SMs, which `narrowgauge selftest` shares."""

from narrowgauge.selftest.rival import holding_sms as holding_sms
