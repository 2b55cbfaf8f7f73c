"""A GEMM without its tensors: all that planning needs, and nothing that it does not."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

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

    @property
    def pitch(self) -> int:
        """The stride from one run of neighbouring elements to the next."""
        return self.row_stride if self.row_major else self.col_stride

    def span(self, batch: Sequence[int]) -> int:
        """Elements from the first to just past the furthest."""
        within = (self.rows - 1) * self.row_stride + (self.cols - 1) * self.col_stride
        return 1 + within + sum((n - 1) * s for n, s in zip(batch, self.batch_strides, strict=True))

    def count(self, batch: Sequence[int]) -> int:
        """How many distinct matrices the batch holds."""
        return math.prod(n for n, stride in zip(batch, self.batch_strides, strict=True) if stride)


ACTIVATIONS = "relu", "gelu", "gelu_tanh", "silu"
REDUCTIONS = "sum", "sumsq"


class Fusion(NamedTuple):
    """The work that a kernel does around the product."""

    activation: str | None = None
    gated: bool = False  # the columns are gate and then up, and the result is act(gate) * up
    saves_slopes: bool = False  # also writes the result's derivative by each column of the product
    reduction: str | None = None  # also writes this of each row of `a`, in float32

    def __str__(self) -> str:
        words = self.gated and "gated", self.activation, self.saves_slopes and "slopes"
        return " ".join(word for word in (*words, self.reduction) if word)


NO_FUSION = Fusion()
SCALE_BLOCK = 128


class Scales(NamedTuple):
    """The float32 factors of 8-bit operands. A stride of 0 gives a whole tensor one factor."""

    a: Matrix  # (ceil(M / a_rows), blocks of K)
    b: Matrix  # (blocks of K, ceil(N / b_cols))
    blocked: bool = False  # each `SCALE_BLOCK` of K has its own; otherwise K is one block
    a_rows: int = 1  # how many share a factor: 1 or `SCALE_BLOCK`
    b_cols: int = 1
    fast_accum: bool = False  # the tensor cores' own sums will do

    @property
    def T(self) -> "Scales":
        return self._replace(a=self.b.T, b=self.a.T, a_rows=self.b_cols, b_cols=self.a_rows)

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {"scale_a": self.a, "scale_b": self.b}

    def __str__(self) -> str:
        if self.blocked:
            kind = f"{self.a_rows}x{SCALE_BLOCK} by {self.b_cols}x{SCALE_BLOCK}"
        else:
            sides = ("row", self.a.row_stride), ("column", self.b.col_stride)
            kind = " and ".join(name for name, stride in sides if stride) or "tensor"
        return f"{kind} scales" + ", fast sums" * self.fast_accum


# The mode that offsets on the GPU cut into groups. The batch counts the groups, M, N and K are
# totals, and a matrix that has this mode has a batch stride of 0.
Ragged = Literal["m", "n", "k"]
_TRANSPOSED: dict[Ragged | None, Ragged] = {"m": "n", "n": "m", "k": "k"}


class Problem(NamedTuple):
    """out = activation(alpha * a @ b + beta * addend) + residual, for each index of `batch`.

    With `scales`, `a` and `b` stand for their values times their factors.
    """

    batch: tuple[int, ...]  # outermost first
    a: Matrix
    b: Matrix
    out: Matrix
    addend: Matrix | None = None
    scaled: bool = False  # alpha is not 1
    tf32: bool = False  # `b` is float32, and torch's flags allow TF32
    residual: Matrix | None = None
    fusion: Fusion = NO_FUSION
    rounded: bool = False  # repacks have rounded both operands to TF32
    whole: "Problem | None" = None  # the problem whose float32 values repacks have cut into parts
    scales: Scales | None = None
    ragged: Ragged | None = None
    symmetric: bool = False  # `b` is the transpose of `a`, and the result must equal its own

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        """The product's columns. A gated `out` has half as many."""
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
        matrices, batch = [self.a, self.b, self.out], self.batch
        if self.scales and self.scales.blocked:
            matrices += self.scales[:2]
        if self.ragged in ("m", "n"):  # an empty group's matrix is not read
            batch = (min(self.batch_count, self.m if self.ragged == "m" else self.n),)
        return sum(x.rows * x.cols * x.count(batch) * x.dtype.itemsize for x in matrices)

    def most_tiles(self, tile_m: int, tile_n: int) -> int:
        """The output's tiles, whatever the offsets. No tile is shared by two groups."""
        rows, cols, groups = -(-self.m // tile_m), -(-self.n // tile_n), self.batch_count
        if self.ragged == "m":  # each group's end can cut one tile in two
            return min(rows + groups, self.m) * cols
        if self.ragged == "n":
            return rows * min(cols + groups, self.n)
        return rows * cols * groups

    @property
    def matrices(self) -> dict[str, Matrix]:
        named = {"a": self.a, "b": self.b, "out": self.out}
        if self.addend is not None:
            named["addend"] = self.addend
        if self.residual is not None:
            named["residual"] = self.residual
        return named

    @property
    def slopes(self) -> Matrix | None:
        """They lie as a contiguous `out` does, with a gated row's two halves side by side."""
        if not self.fusion.saves_slopes:
            return None
        dtype, rows, cols, row_stride, _, batch_strides, _ = self.out
        halves = 1 + self.fusion.gated
        batch_strides = tuple(stride * halves for stride in batch_strides)
        return Matrix(dtype, rows, cols * halves, row_stride * halves, 1, batch_strides)

    @property
    def row_sums(self) -> int:
        """How many values the reduction has."""
        return self.batch_count * self.m if self.fusion.reduction else 0

    @property
    def is_fused(self) -> bool:
        return self.fusion != NO_FUSION or self.residual is not None

    @property
    def has_extras(self) -> bool:
        """Whether a launch takes any tensor besides `a`, `b`, `out` and the addend."""
        return self.is_fused or self.scales is not None or self.ragged is not None

    @property
    def is_quantised(self) -> bool:
        """Whether the operands have 8 bits."""
        return self.a.dtype.itemsize == 1

    @property
    def is_fp8(self) -> bool:
        return self.is_quantised and self.a.dtype.is_floating_point

    @property
    def is_mixed(self) -> bool:
        """Whether `a` has 16 bits and `b` has 32."""
        return self.a.dtype.itemsize != self.b.dtype.itemsize

    @property
    def is_bf16x3(self) -> bool:
        """Whether both operands are parts, of which not every pair is multiplied."""
        return self.whole is not None and not self.whole.is_mixed

    @property
    def T(self) -> "Problem":
        """The same result computed as b.T @ a.T. Only views change."""
        addend, residual = self.addend and self.addend.T, self.residual and self.residual.T
        return self._replace(
            a=self.b.T,
            b=self.a.T,
            out=self.out.T,
            addend=addend,
            residual=residual,
            scales=self.scales and self.scales.T,
            ragged=_TRANSPOSED.get(self.ragged),
        )

    @property
    def dtype(self) -> str:
        """The operands' type as the command line spells it."""
        if self.a.dtype != self.b.dtype:
            return f"{dtype_name(self.a.dtype)} by {dtype_name(self.b.dtype)}"
        return "tf32" if self.tf32 else dtype_name(self.a.dtype)

    @property
    def layout(self) -> str:
        """A then B: "n" for row-major, "t" for a transposed view."""
        return "tn"[self.a.row_major] + "tn"[self.b.row_major]

    def with_matrices(self, matrices: dict[str, Matrix]) -> "Problem":
        """The names are those of `matrices`, and of the scales' own."""
        fields: dict[str, Any] = dict(matrices)
        if scales := self.scales:
            a, b = (fields.pop(name, old) for name, old in scales.matrices.items())
            fields["scales"] = scales._replace(a=a, b=b)
        return self._replace(**fields)

    def __str__(self) -> str:
        batch = "" if self.ragged else "".join(f"{n} x " for n in self.batch)
        product = f"{batch}({self.m} x {self.k}) @ ({self.k} x {self.n})"
        words = (
            product,
            self.ragged and f"{self.ragged.upper()} ragged in {self.batch_count} groups",
            f"{self.dtype} {self.layout}",
            self.scales,
            self.fusion,
            self.residual and "residual",
        )
        return ", ".join(str(word) for word in words if word and str(word))


def two_level(values: tuple[int, ...], missing: int) -> tuple[int, int]:
    """A batch's sizes or strides as the kernels take them: (inner, outer)."""
    inner, outer, *_ = *reversed(values), missing, missing
    return inner, outer


def kernel_strides(matrix: Matrix | None) -> tuple[int, int, int, int]:
    """As the kernels take them: (row, column, inner, outer), and zeros for no matrix."""
    if matrix is None:
        return 0, 0, 0, 0
    return matrix.row_stride, matrix.col_stride, *two_level(matrix.batch_strides, 0)
