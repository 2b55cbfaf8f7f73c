"""A drop-in replacement for `torch.matmul` that picks the right kernel for the GPU."""

from .dispatch.stats import stats
from .dropin import disable, enable, is_enabled, override
from .functional import addmm, baddbmm, bmm, linear, matmul, mm
from .inspection import explain
from .scope import options

__all__ = [
    "addmm",
    "baddbmm",
    "bmm",
    "disable",
    "enable",
    "explain",
    "is_enabled",
    "linear",
    "matmul",
    "mm",
    "options",
    "override",
    "stats",
]
