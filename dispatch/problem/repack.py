"""What a repack is, and how the buffer that it fills is laid out."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from . import VECTOR_BYTES, Matrix, round_up
from .epilogue.graph import Axis
from .lowering import contiguous_strides

PADDED_PITCH = 128  # bytes: a padded row starts a cache line, so each TMA row touches only one

Action = Literal["copy", "round", "split", "join", "swizzle", "sum", "amax"]
Packing = Callable[[Matrix, tuple[int, ...]], Matrix]  # a batch's layout in a fresh buffer

_WORDS = {
    "copy": "padded",
    "round": "rounded",
    "split": "split",
    "join": "joined",
    "swizzle": "swizzled",
}


class Swizzling(NamedTuple):
    """The microscales that a repack swizzles: see `swizzling`."""

    lines: int  # of each half
    blocks: int
    halves: int  # 2 for a gate and its up
    groups: int  # how many cut the lines, if any do
    is_swizzled: bool  # already, but not in a way that suits the kernel


class Repack(NamedTuple):
    """A copy of a matrix into a layout that the kernel can use or, for an output, back from it."""

    operand: str
    reason: str
    batch: tuple[int, ...]  # of the copy, which leaves broadcast dimensions out
    source: Matrix
    packed: Matrix
    action: Action = "copy"
    by_torch: bool = False  # torch makes the copy, while our kernel compiles
    axis: Axis | None = None  # along which it reduces
    swizzling: Swizzling | None = None

    @staticmethod
    def of(
        operand: str,
        reason: str,
        batch: tuple[int, ...],
        source: Matrix,
        packing: Packing,
        action: Action = "copy",
        expand: bool = False,
    ) -> "Repack":
        """With `expand`, a matrix that the batch shares is copied for each of its indices."""
        kept = [expand or stride != 0 for stride in source.batch_strides]
        copied = tuple(size if keep else 1 for size, keep in zip(batch, kept, strict=True))
        packed = packing(source, copied)
        strides = tuple(s * keep for s, keep in zip(packed.batch_strides, kept, strict=True))
        return Repack(
            operand, reason, copied, source, packed._replace(batch_strides=strides), action
        )

    @property
    def is_output(self) -> bool:
        return self.operand.partition("[")[0] == "out"

    @property
    def traffic_bytes(self) -> int:
        """What it reads and writes. Parts are larger than the values that they come from."""
        if self.action != "split":
            return 2 * self.bytes
        dtype, rows, cols, *_ = self.source
        return self.bytes + math.prod(self.batch) * rows * cols * dtype.itemsize

    @property
    def word(self) -> str:
        if self.axis is not None:  # from every value, or from the kernel's partial results
            return "reduced" if self.packed[1:3] == self.source[1:3] else "finished"
        transposes = self.action == "copy" and self.source.row_major != self.packed.row_major
        return "transposed" if transposes else _WORDS[self.action]

    @property
    def bytes(self) -> int:
        packed = self.packed
        lines = packed.rows if packed.row_major else packed.cols
        return math.prod(self.batch) * lines * packed.pitch * packed.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.operand}: {self.word} copy of {self.bytes:,} bytes, as {self.reason}"


def by_rows(matrix: Matrix, batch: tuple[int, ...]) -> Matrix:
    pitch = round_up(matrix.cols, PADDED_PITCH // matrix.dtype.itemsize)
    if matrix.cols < pitch // 2:  # short lines would be mostly padding
        pitch = round_up(matrix.cols, VECTOR_BYTES // matrix.dtype.itemsize)
    strides = contiguous_strides(batch, matrix.rows * pitch)
    return Matrix(matrix.dtype, matrix.rows, matrix.cols, pitch, 1, strides)


def transposed(packing: Packing) -> Packing:
    """What `packing` does to rows, done to columns."""
    return lambda matrix, batch: packing(matrix.T, batch).T


def padded(matrix: Matrix, batch: tuple[int, ...]) -> Matrix:
    """The same major, with lines padded."""
    return (by_rows if matrix.row_major else transposed(by_rows))(matrix, batch)
