"""Allocating the outputs of a step, which has many and takes the GPU only microseconds."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..dispatch.internals import current_device, empty_strided_cuda

Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]  # of a shape and strides


def empty_like(like: Tensor) -> Empty:
    """On a tensor's device, and fake if it is."""
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def empty_beside(plain: Tensor) -> Empty:
    """The same for a real tensor, past torch's dispatcher where that can be."""
    is_current = plain.is_cuda and plain.get_device() == current_device()
    return empty_strided_cuda if is_current else empty_like(plain)
