"""What each instruction does, after NVIDIA's PTX ISA manual. Importing a module registers it."""

from . import (  # noqa: F401
    arithmetic,
    conversions,
    lanes,
    mma,
    moves,
    synchronisation,
    tcgen05,
    tma,
    tmem,
    wgmma,
)
from .table import Run, decode, is_collective

__all__ = ["Run", "decode", "is_collective"]
