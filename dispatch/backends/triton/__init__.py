"""The Triton kernels' candidates, their cost, and their adapters."""
