"""Triton kernels for products that do not fill a large tile, and are bound by memory."""
