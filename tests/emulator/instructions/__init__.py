"""What each instruction does, after NVIDIA's PTX ISA manual. Importing a module registers it."""

from . import arithmetic, conversions, lanes, moves, synchronisation, tma, wgmma  # noqa: F401
from .table import Run, decode, is_collective

__all__ = ["Run", "decode", "is_collective"]
