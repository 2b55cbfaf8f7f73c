"""The stride and alignment rules of every back end. No kernel or adapter knows them.

A kernel family states its `Requirements`. Each operand is then usable, usable after a repair, or
unusable, with the reason in plain words.
"""

import math
from typing import Literal, NamedTuple

import torch

from .lowering import contiguous_strides, merge_batches
from .problem import VECTOR_BYTES, Matrix, Problem, dtype_name, round_up

TMA_STRIDE_LIMIT = 2**40  # bytes
PADDED_PITCH = 128  # bytes: a padded row starts a cache line, so each TMA row touches only one
KERNEL_BATCH_DIMS = 2
INDEX_LIMIT = 2**31
SMALLEST_TILE = 16
MAX_TILES = 2**30  # kernels number their tiles in 32 bits
TILE_OVERHANG = 1024  # how far past an edge a kernel may form a masked index


class UnusableError(ValueError):
    """A problem that a kernel family cannot run."""


class Requirements(NamedTuple):
    dtypes: frozenset[str]  # of the operands, as `Problem.dtype` spells them
    # "tma": what a TMA descriptor can describe. "vector": 16-byte loads. "any": any strides.
    access: Literal["tma", "vector", "any"]
    max_extent: int = INDEX_LIMIT - TILE_OVERHANG


class Repair(NamedTuple):
    """A copy of one matrix into a layout that the kernel can use, or for `out`, back from it."""

    operand: str
    reason: str
    batch: tuple[int, ...]  # of the copy, which leaves broadcast dimensions out
    source: Matrix
    packed: Matrix

    @property
    def bytes(self) -> int:
        lines, pitch = _lines_and_pitch(self.packed)
        return math.prod(self.batch) * lines * pitch * self.packed.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.operand}: padded copy of {self.bytes:,} bytes, as {self.reason}"


class Validated(NamedTuple):
    """A problem as the kernel will see it, and the repairs that make it so."""

    problem: Problem
    repairs: tuple[Repair, ...]


def normalise(problem: Problem) -> Problem:
    """Give size-1 dimensions, whose strides mean nothing, the strides that suit kernels best."""
    a, b, out, addend = problem.a, problem.b, problem.out, problem.addend
    if addend is not None:
        row_stride, col_stride = addend.row_stride, addend.col_stride
        addend = addend._replace(
            row_stride=row_stride if addend.rows > 1 else 0,
            col_stride=col_stride if addend.cols > 1 else 0,
        )
    return problem._replace(
        a=_normalise(a), b=_normalise(b.T).T, out=_normalise(out), addend=addend
    )


def validate(problem: Problem, requirements: Requirements) -> Validated:
    """Repair a normalised problem to meet the requirements, or raise `UnusableError`."""
    _require_supported(problem, requirements)
    too_many_batches = len(problem.batch) > KERNEL_BATCH_DIMS
    repairs, packed = [], {}
    for name, matrix in problem.matrices.items():
        reason = _access_fault(matrix, requirements.access) if name in ("a", "b") else None
        expand = too_many_batches and not _walks_as_one(problem.batch, matrix)
        if expand:
            reason = f"its batch strides {matrix.batch_strides} need over {KERNEL_BATCH_DIMS} loops"
        if reason is not None:
            expand = too_many_batches and any(matrix.batch_strides)
            repairs.append(_packed_copy(name, reason, problem.batch, matrix, expand))
            packed[name] = repairs[-1].packed
    if repairs:
        problem = merge_batches(problem.with_matrices(packed))
    return Validated(problem, tuple(repairs))


def require_usable(problem: Problem, requirements: Requirements) -> None:
    """The last gate before a compiler or a GPU: raise unless the problem needs no repair."""
    for repair in validate(problem, requirements).repairs:
        raise UnusableError(f"{repair.operand}: {repair.reason}")


def tma_fault(matrix: Matrix) -> str | None:
    """Why TMA cannot describe a matrix, if it cannot."""
    if fault := _vector_fault(matrix):
        return fault
    pitch = _lines_and_pitch(matrix)[1]
    if pitch == 0:
        return "TMA cannot broadcast along rows or columns, and one of its strides is 0"
    largest = max((pitch, *matrix.batch_strides)) * matrix.dtype.itemsize
    if largest >= TMA_STRIDE_LIMIT:
        return f"TMA needs strides below 2^40 bytes, and one is {largest}"
    return None


def tma_can_store(matrix: Matrix) -> bool:
    """TMA clips a store only to whole 16-byte vectors, so a line must end on one too."""
    line = matrix.cols if matrix.row_major else matrix.rows
    return line * matrix.dtype.itemsize % VECTOR_BYTES == 0 and tma_fault(matrix) is None


def vector_width(matrix: Matrix) -> int:
    """How many neighbouring elements one access can move: a full vector's worth, or fewer."""
    if matrix.unit_stride is None:
        return 1
    line = matrix.cols if matrix.row_major else matrix.rows
    # With a pitch of 0 no next line follows, into which a line's last vector could reach.
    pitch = _lines_and_pitch(matrix)[1] or line
    return math.gcd(max(matrix.alignment // matrix.dtype.itemsize, 1), pitch, *matrix.batch_strides)


def needs_wide_offsets(batch: tuple[int, ...], *matrices: Matrix) -> bool:
    """Whether the furthest offset, or a stride, is beyond 32-bit arithmetic."""
    return any(
        max(matrix.span(batch), matrix.row_stride, matrix.col_stride) >= INDEX_LIMIT - TILE_OVERHANG
        for matrix in matrices
    )


def padded(matrix: Matrix, batch: tuple[int, ...]) -> Matrix:
    """A fresh buffer's layout for a batch of such matrices: the same major, lines padded."""
    if not matrix.row_major:
        return padded(matrix.T, batch).T
    pitch = round_up(matrix.cols, PADDED_PITCH // matrix.dtype.itemsize)
    if matrix.cols < pitch // 2:  # short lines would be mostly padding
        pitch = round_up(matrix.cols, VECTOR_BYTES // matrix.dtype.itemsize)
    strides = contiguous_strides(batch, matrix.rows * pitch)
    return Matrix(matrix.dtype, matrix.rows, matrix.cols, pitch, 1, strides)


def _require_supported(problem: Problem, requirements: Requirements) -> None:
    if problem.dtype not in requirements.dtypes:
        supported = ", ".join(sorted(requirements.dtypes))
        raise UnusableError(f"a and b: it multiplies {supported}, not {problem.dtype}")
    for name, matrix in problem.matrices.items():
        if matrix.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise UnusableError(f"{name}: it has no code for {dtype_name(matrix.dtype)}")
        if matrix.alignment < matrix.dtype.itemsize:
            raise UnusableError(f"{name}: its address is not a multiple of its element size")
    for name, extent in zip("MNK", (problem.m, problem.n, problem.k), strict=True):
        if extent > requirements.max_extent:
            raise UnusableError(f"{name} must be at most {requirements.max_extent}, not {extent}")
    tiles = problem.batch_count * -(-problem.m // SMALLEST_TILE) * -(-problem.n // SMALLEST_TILE)
    if tiles > MAX_TILES:
        raise UnusableError(f"out: it may have at most 2^30 blocks of 16 x 16, not {tiles}")


def _access_fault(matrix: Matrix, access: str) -> str | None:
    if access == "any":
        return None
    return tma_fault(matrix) if access == "tma" else _vector_fault(matrix)


def _vector_fault(matrix: Matrix) -> str | None:
    if matrix.unit_stride is None:
        return f"one stride must be 1, and they are ({matrix.row_stride}, {matrix.col_stride})"
    if matrix.alignment < VECTOR_BYTES:
        return f"its address must be 16-byte aligned, and is only {matrix.alignment}-byte aligned"
    for stride in (_lines_and_pitch(matrix)[1], *matrix.batch_strides):
        if (step := stride * matrix.dtype.itemsize) % VECTOR_BYTES:
            return f"its strides must be multiples of 16 bytes, and one is {step} bytes"
    return None


def _lines_and_pitch(matrix: Matrix) -> tuple[int, int]:
    return (
        (matrix.rows, matrix.row_stride) if matrix.row_major else (matrix.cols, matrix.col_stride)
    )


def _normalise(matrix: Matrix) -> Matrix:
    """Prefers row-major where a matrix could be either."""
    dtype, rows, cols, row_stride, col_stride, batch_strides, alignment = matrix
    if rows > 1 and cols > 1:
        return matrix
    vector = max(VECTOR_BYTES // dtype.itemsize, 1)
    if rows == 1 and (cols == 1 or col_stride == 1):
        row_stride, col_stride = round_up(cols, vector), 1
    elif rows == 1:
        row_stride = 1
    elif row_stride == 1:
        col_stride = round_up(rows, vector)
    else:
        col_stride = 1
    return Matrix(dtype, rows, cols, row_stride, col_stride, batch_strides, alignment)


def _walks_as_one(batch: tuple[int, ...], matrix: Matrix) -> bool:
    return matrix.batch_strides == contiguous_strides(batch, matrix.batch_strides[-1])


def _packed_copy(
    name: str, reason: str, batch: tuple[int, ...], matrix: Matrix, expand: bool
) -> Repair:
    kept = [expand or stride != 0 for stride in matrix.batch_strides]
    copied = tuple(size if keep else 1 for size, keep in zip(batch, kept, strict=True))
    packed = padded(matrix, copied)
    strides = tuple(s if keep else 0 for s, keep in zip(packed.batch_strides, kept, strict=True))
    return Repair(name, reason, copied, matrix, packed._replace(batch_strides=strides))
