"""A drop-in replacement for `torch.matmul` that picks the right kernel for the GPU."""

from .dispatch.stats import stats
from .functional import bmm, matmul, mm
from .inspection import explain
from .scope import options

__all__ = ["bmm", "explain", "matmul", "mm", "options", "stats"]
