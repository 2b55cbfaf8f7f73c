"""The formats in which an operand's values can be stored. A new one is a row of `FORMATS`."""

import functools
from typing import Literal, NamedTuple

import torch


class Format(NamedTuple):
    name: str  # as the command line and the shapes file spell it
    dtype: torch.dtype  # of the tensor that holds it
    bits: int
    mma: str  # the type that the tensor cores see, or that a kernel decodes for them
    # What its products need. "half" and "single" are floats that need no scales.
    kind: Literal["half", "single", "fp8", "integer", "microscaled", "weight", "unknown"]
    scale_block: int | None = None  # how much of K may have a scale of its own
    scale_dtype: torch.dtype = torch.float32  # a weight keeps such scales in its own dtype

    @property
    def is_quantised(self) -> bool:
        return self.kind in ("fp8", "integer", "microscaled")

    @property
    def microscale_dtype(self) -> torch.dtype | None:
        """That of its scales, if they have 8 bits."""
        return self.scale_dtype if self.scale_dtype.itemsize == 1 else None

    @property
    def packing(self) -> int:
        """How many values along K one element of its tensor holds."""
        return 8 * self.dtype.itemsize // self.bits


SCALE_BLOCK = 128
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
E2M1_PAIR = torch.float4_e2m1fn_x2  # the value with the even k is in the low four bits
FORMATS = {
    row.name: row
    for row in (
        Format("float16", torch.float16, 16, "float16", "half"),
        Format("bfloat16", torch.bfloat16, 16, "bfloat16", "half"),
        Format("float32", torch.float32, 32, "float32", "single"),
        Format("tf32", torch.float32, 32, "tfloat32", "single"),  # where torch's flags allow it
        Format("float8_e4m3fn", E4M3, 8, "float8_e4m3fn", "fp8", SCALE_BLOCK),
        Format("float8_e5m2", E5M2, 8, "float8_e5m2", "fp8", SCALE_BLOCK),
        Format("int8", torch.int8, 8, "int8", "integer"),
        Format("mxfp8", E4M3, 8, "float8_e4m3fn", "microscaled", 32, E8M0),
        Format("mxfp8_e5m2", E5M2, 8, "float8_e5m2", "microscaled", 32, E8M0),
        Format("mxfp4", E2M1_PAIR, 4, "float4_e2m1fn", "microscaled", 32, E8M0),
        Format("nvfp4", E2M1_PAIR, 4, "float4_e2m1fn", "microscaled", 16, E4M3),
    )
}
# By the dtypes of their values and of their scales.
MICROSCALED = {(x.dtype, x.scale_dtype): x for x in FORMATS.values() if x.kind == "microscaled"}
# Those that meet 16-bit activations. `weights` describes their packing. Integers are unsigned
# codes, less a zero point that is the middle code unless the type is "uint".
WEIGHT_FORMATS = {
    word: Format(f"{word} weights", torch.int32, bits, mma, "weight", block, scale_dtype)
    for word, bits, mma, block, scale_dtype in (
        ("int4", 4, "int", None, torch.float32),
        ("uint4", 4, "uint", None, torch.float32),
        ("int8", 8, "int", None, torch.float32),
        ("uint8", 8, "uint", None, torch.float32),
        ("fp8", 8, "float8_e4m3fn", None, torch.float32),
        ("mxfp4", 4, "float4_e2m1fn", 32, E8M0),
        ("nvfp4", 4, "float4_e2m1fn", 16, E4M3),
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
