"""The formats in which an operand's values can be stored. A new one is a row of `FORMATS`."""

import functools
from typing import Literal, NamedTuple

import torch


class Format(NamedTuple):
    name: str  # as the command line and the shapes file spell it
    dtype: torch.dtype  # of the tensor that holds it
    bits: int
    mma: str  # the type that the tensor cores see, as the kernels spell it
    # What its products need. "half" and "single" are floats that need no scales.
    kind: Literal["half", "single", "fp8", "integer", "unknown"]
    scale_block: int | None = None  # how much of K may have a scale of its own

    @property
    def is_quantised(self) -> bool:
        return self.kind in ("fp8", "integer")


SCALE_BLOCK = 128
FORMATS = {
    row.name: row
    for row in (
        Format("float16", torch.float16, 16, "float16", "half"),
        Format("bfloat16", torch.bfloat16, 16, "bfloat16", "half"),
        Format("float32", torch.float32, 32, "float32", "single"),
        Format("tf32", torch.float32, 32, "tfloat32", "single"),  # where torch's flags allow it
        Format("float8_e4m3fn", torch.float8_e4m3fn, 8, "float8_e4m3fn", "fp8", SCALE_BLOCK),
        Format("float8_e5m2", torch.float8_e5m2, 8, "float8_e5m2", "fp8", SCALE_BLOCK),
        Format("int8", torch.int8, 8, "int8", "integer"),
    )
}
FLOAT32, TF32 = FORMATS["float32"], FORMATS["tf32"]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def format_of(dtype: torch.dtype) -> Format:
    """That of a plain tensor. No kernel takes an unknown one, and its plan says so."""
    name = dtype_name(dtype)
    return FORMATS.get(name) or Format(name, dtype, 8 * dtype.itemsize, name, "unknown")


def _dtypes(*kinds: str) -> tuple[torch.dtype, ...]:
    return tuple(dict.fromkeys(row.dtype for row in FORMATS.values() if row.kind in kinds))


HALF_TYPES, FLOAT_TYPES, FP8_TYPES = _dtypes("half"), _dtypes("half", "single"), _dtypes("fp8")
EPILOGUE_TYPES = *FLOAT_TYPES, torch.bool  # of the matrices that an epilogue reads and writes
