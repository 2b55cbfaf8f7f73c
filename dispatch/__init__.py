"""From tensors to a running kernel: describe, validate, plan, compile and launch."""
