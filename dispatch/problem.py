"""A GEMM without its tensors: all that planning needs, and nothing that it does not."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

VECTOR_BYTES = 16  # the widest access; no kernel cares about a coarser alignment


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Matrix(NamedTuple):
    """One operand's layout. Strides are in elements, and 0 broadcasts."""

    dtype: torch.dtype
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batch_strides: tuple[int, ...] = ()
    alignment: int = VECTOR_BYTES  # of the base address, in bytes

    @property
    def T(self) -> "Matrix":
        dtype, rows, cols, row_stride, col_stride, batch_strides, alignment = self
        return Matrix(dtype, cols, rows, col_stride, row_stride, batch_strides, alignment)

    @property
    def unit_stride(self) -> Literal["row", "col"] | None:
        """Which stride is 1, if one is."""
        return "col" if self.col_stride == 1 else "row" if self.row_stride == 1 else None

    @property
    def row_major(self) -> bool:
        """Whether rows, rather than columns, are the runs of neighbouring elements."""
        if 1 in (self.row_stride, self.col_stride):
            return self.col_stride == 1
        return self.col_stride <= self.row_stride

    def span(self, batch: Sequence[int]) -> int:
        """Elements from the first to just past the furthest."""
        within = (self.rows - 1) * self.row_stride + (self.cols - 1) * self.col_stride
        return 1 + within + sum((n - 1) * s for n, s in zip(batch, self.batch_strides, strict=True))

    def count(self, batch: Sequence[int]) -> int:
        """How many distinct matrices the batch holds."""
        return math.prod(n for n, stride in zip(batch, self.batch_strides, strict=True) if stride)


class Problem(NamedTuple):
    """out = alpha * a @ b + beta * addend, for each index of `batch` (outermost first)."""

    batch: tuple[int, ...]
    a: Matrix
    b: Matrix
    out: Matrix
    addend: Matrix | None = None
    scaled: bool = False  # alpha is not 1
    tf32: bool = False  # the operands are float32, and torch's flags allow TF32

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.cols

    @property
    def k(self) -> int:
        return self.a.cols

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    @property
    def traffic_bytes(self) -> int:
        """What must cross the memory bus if each distinct matrix does so once."""
        matrices = self.a, self.b, self.out
        return sum(x.rows * x.cols * x.count(self.batch) * x.dtype.itemsize for x in matrices)

    @property
    def matrices(self) -> dict[str, Matrix]:
        named = {"a": self.a, "b": self.b, "out": self.out, "addend": self.addend}
        return {name: matrix for name, matrix in named.items() if matrix is not None}

    @property
    def T(self) -> "Problem":
        """The same result computed as b.T @ a.T. Only views change."""
        addend = self.addend and self.addend.T
        return Problem(self.batch, self.b.T, self.a.T, self.out.T, addend, self.scaled, self.tf32)

    @property
    def dtype(self) -> str:
        """The operands' type as the command line spells it."""
        return "tf32" if self.tf32 else dtype_name(self.a.dtype)

    @property
    def layout(self) -> str:
        """A then B: "n" for row-major, "t" for a transposed view."""
        return "tn"[self.a.row_major] + "tn"[self.b.row_major]

    def with_matrices(self, matrices: dict[str, Matrix]) -> "Problem":
        return self._replace(**matrices)  # type: ignore[arg-type]

    def __str__(self) -> str:
        batch = "".join(f"{n} x " for n in self.batch)
        return f"{batch}({self.m} x {self.k}) @ ({self.k} x {self.n}), {self.dtype} {self.layout}"


def two_level(values: tuple[int, ...], missing: int) -> tuple[int, int]:
    """A batch's sizes or strides as the kernels take them: (inner, outer)."""
    inner, outer, *_ = *reversed(values), missing, missing
    return inner, outer
