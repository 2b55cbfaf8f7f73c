"""Tensor cores' own way of summing, for Triton's interpreter."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

INSTRUCTION_K = 16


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
