"""The PyTorch side of `linear` with an epilogue, `gated_linear` and `matmul_reduce`."""
