"""The PyTorch side of `grouped_mm`, but for its scales."""
