"""The kernels of `quantize`."""
