"""The PyTorch side of products of 8-bit operands: `scaled_mm`, its grouped form and `quantize`."""
