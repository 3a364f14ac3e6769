"""Other libraries' FP8 calls, with their names and signatures, on narrowgauge's kernels."""
