"""What the tests share: the float64 model, builders of calls, and checks."""
