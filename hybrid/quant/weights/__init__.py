"""Weights of 4 and 8 bits, which meet 16-bit activations."""
