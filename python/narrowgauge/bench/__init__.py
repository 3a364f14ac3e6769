"""The benchmark behind `narrowgauge bench`. docs/cli.md describes its method."""
