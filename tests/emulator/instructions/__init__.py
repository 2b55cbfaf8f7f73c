"""What each instruction does, after NVIDIA's PTX ISA manual. Importing a module registers it."""

from . import (  # noqa: F401
    arithmetic,
    conversions,
    decoding,
    lanes,
    mma,
    moves,
    quantizing,
    synchronisation,
    tcgen05,
    tma,
    tmem,
    wgmma,
)
from .table import Run, decode, is_collective

__all__ = ["Run", "decode", "is_collective"]
