"""PTX's types in numpy. A register holds its bits, unsigned, for each of 32 lanes."""

import numpy as np
import torch

LANES = 32
DTYPES = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype("u2"),
}
GARBAGE = 0xFF  # a byte of which every floating-point format makes a NaN
TF32_DROPPED_BITS = np.uint32(0x1FFF)


def bits_of(kind: str) -> np.dtype:
    dtype = DTYPES[kind]
    return dtype if kind == "pred" else np.dtype(f"u{dtype.itemsize}")


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    return (rounded_to_even(values.view(np.uint32), 16) >> np.uint32(16)).astype(np.uint16)


def rounded_to_even(bits: np.ndarray, dropped: int) -> np.ndarray:
    """float32 bits, rounded to the nearest value whose last `dropped` bits are zero."""
    rounded = bits + ((bits >> dropped & 1) + ((1 << dropped - 1) - 1))
    rounded[np.isnan(bits.view(np.float32))] = 0x7FFFFFFF
    return rounded >> dropped << dropped


def byte_values(dtype: torch.dtype) -> np.ndarray:
    """The float32 value of each bit pattern of an 8-bit format."""
    return torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy()
