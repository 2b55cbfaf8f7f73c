"""How Triton's interpreter sums a dot, in place of numpy's BLAS."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

INSTRUCTION_K = 16


@contextmanager
def even_sums():
    """An interpreted dot rounds every element alike, wherever it lies in its tile.

    On some CPUs, BLAS adds float32 products in an order that follows their place. So these are
    added in float64, and rounded once.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    own_dot = InterpreterBuilder.create_dot

    def dot(builder, a, b, acc, *arguments):
        if acc.data.dtype != np.float32:
            return own_dot(builder, a, b, acc, *arguments)
        sums = own_dot(builder, a, b, TensorHandle(np.zeros(1), tl.float64), *arguments).data
        return TensorHandle(sums.astype(np.float32) + acc.data, acc.dtype.scalar)

    with mock.patch.object(InterpreterBuilder, "create_dot", dot):
        yield


@contextmanager
def rounding_fma_once():
    """The interpreter's own rounds the product too."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def fma(_builder, x, y, z):
        exact = x.data.astype(np.float64) * y.data + z.data
        return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    with mock.patch.object(InterpreterBuilder, "create_fma", fma):
        yield


@contextmanager
def truncating_sums():
    """An interpreted dot adds 16 products at a time, in the order of K, and truncates each sum.

    The interpreter's own dot is numpy's, whose roundings follow the tile. A GPU is not affected.
    """
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    exact_dot = InterpreterBuilder.create_dot

    def dot(builder, a, b, acc, *arguments):
        if a.data.dtype.kind != "f":
            return exact_dot(builder, a, b, acc, *arguments)
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), acc.data
        for k in range(0, left.shape[1], INSTRUCTION_K):
            exact = total + left[:, k : k + INSTRUCTION_K] @ right[k : k + INSTRUCTION_K]
            total = exact.astype(np.float32)
            has_grown = np.isfinite(total) & (abs(total) > abs(exact))
            total = np.where(has_grown, np.nextafter(total, np.float32(0)), total)
        return TensorHandle(total, acc.dtype.scalar)

    with mock.patch.object(InterpreterBuilder, "create_dot", dot):
        yield
