"""Private: what `narrowgauge selftest` runs, and the model, operands and checks that it shares with the tests."""
