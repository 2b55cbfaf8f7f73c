"""A GEMM as people list it. Shapes files hold these, and tuning results are stored under them."""

import functools
import math
from dataclasses import dataclass, replace

import torch

from ..problem import VECTOR_BYTES, Matrix, Problem
from ..problem.formats import FORMATS, Format, dtype_name
from ..problem.validation import FP8_DTYPES, MICROSCALED_DTYPES, normalise, vector_width
from .op_names import Op

FLOAT_DTYPES = "bfloat16", "float16", "float32", "tf32"
DTYPES = (*FLOAT_DTYPES, *sorted(FP8_DTYPES), "int8")
LAYOUTS = ("nn", "nt", "tn", "tt")


@dataclass(frozen=True)
class Shape:
    """Calls that have one shape differ too little to be timed apart."""

    m: int
    n: int
    k: int
    batch: int = 1  # or the groups, and then the size that they cut is their total
    dtype: str = "bfloat16"  # as `Problem.dtype`, but only `b`'s if `op` names `a`'s
    layout: str = "nn"  # A then B: "n" for row-major, "t" for a transposed view
    bias: bool = False
    out_dtype: str | None = None  # None: `usual_out_dtype`
    # The bytes that divide an operand's address and strides. None: as in a tensor of its own.
    align_a: int | None = None
    align_b: int | None = None
    op: str = ""  # the work around the product, in the words of `Op`

    def __post_init__(self) -> None:
        """One spelling for each call, so that equal calls are equal shapes."""
        work, op = _parsed(self.op, self.bias)
        object.__setattr__(self, "bias", work.bias)
        object.__setattr__(self, "op", op)
        if self.out_dtype and self.out_dtype == self.usual_out_dtype:
            object.__setattr__(self, "out_dtype", None)

    @staticmethod
    def of(problem: Problem) -> "Shape":
        """The shape of a call. Pass the request's problem: a plan's has been repacked."""
        problem = normalise(problem)
        of_both = problem.b.format.name if problem.is_mixed else problem.dtype
        return Shape(
            problem.m,
            problem.n,
            problem.k,
            problem.batch_count,
            problem.a.format.name if problem.weight else of_both,
            problem.layout,
            False,  # the op says
            dtype_name(problem.out.dtype),
            _unusual_alignment(problem.a.matrix, problem.batch_count),
            None if problem.weight else _unusual_alignment(problem.b.matrix, problem.batch_count),
            str(Op.of(problem)),
        )

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def work(self) -> Op:
        return _parsed(self.op, self.bias)[0]

    @property
    def tuning_keys(self) -> tuple[str, ...]:
        """Where a winner may be stored, best first. Symmetric calls can use a plain product's."""
        return (str(self), str(replace(self, op=""))) if self.work.symmetric else (str(self),)

    @property
    def has_kernel(self) -> bool:
        """Whether the tools can make the call, and our kernels have anything to multiply."""
        if self.work.digest:  # only the program that made the call has its function
            return False
        if self.dtype in FLOAT_DTYPES or self.work.scaling:
            return self.flops > 0
        return self.dtype == "int8" and not self.out_dtype and self.flops > 0

    @property
    def is_grouped(self) -> bool:
        """Whether the call is `grouped_mm`, which is also the one that scales a batch."""
        return bool(
            self.work.ragged or ((self.work.scaling or self.work.weight) and self.batch > 1)
        )

    @property
    def fast_accum(self) -> bool:
        return bool(self.work.scaling and self.work.scaling.fast_accum)

    @property
    def flops(self) -> int:
        return 2 * (1 if self.work.ragged else self.batch) * self.m * self.n * self.k

    @property
    def operand_type(self) -> torch.dtype:
        return _dtype_named(self.dtype.split(" by ")[-1])

    @property
    def a_type(self) -> torch.dtype:
        return _dtype_named(self.work.a_dtype or self.dtype.split(" by ")[0])

    @property
    def usual_out_dtype(self) -> str:
        if self.work.scaling:
            return "float32" if self.work.accumulate else "bfloat16"
        return {"int8": "int32", "tf32": "float32"}.get(self.dtype, self.dtype)

    @property
    def result_type(self) -> torch.dtype:
        return _dtype_named(self.out_dtype or self.usual_out_dtype)

    @property
    def result_cols(self) -> int:
        return self.n // 2 if self.work.gated else self.n

    @property
    def a_size(self) -> tuple[int, ...]:
        return *self._batch_of("m", "k"), self.m, self._stored_k

    @property
    def b_size(self) -> tuple[int, ...]:
        return *self._batch_of("k", "n"), self._stored_k, self.n

    @property
    def result_size(self) -> tuple[int, ...]:
        return *self._batch_of("m", "n"), self.m, self.result_cols

    @property
    def input_bytes(self) -> int:
        """Without the bias, scales and offsets, which are small."""
        a = math.prod(self.a_size) * self.a_type.itemsize
        b = 0 if self.work.symmetric else math.prod(self.b_size) * self.operand_type.itemsize
        if self.work.weight:
            b = math.prod(self.b_size) * self.work.weight.format.bits // 8
        added = math.prod(self.result_size) * (self.work.residual or self.work.accumulate)
        return a + b + added * self.result_type.itemsize

    @property
    def result_bytes(self) -> int:
        cols = self.result_cols + self.n * self.work.saves_derivative
        return math.prod(self.result_size[:-1]) * cols * self.result_type.itemsize

    @property
    def microscaled(self) -> Format | None:
        """The format of `b`, if it is such a one. That of `a` has the same blocks."""
        return FORMATS[self.dtype.split(" by ")[-1]] if self.dtype in MICROSCALED_DTYPES else None

    @property
    def _stored_k(self) -> int:
        return self.k // (self.microscaled.packing if self.microscaled else 1)

    def _batch_of(self, *modes: str) -> tuple[int, ...]:
        """A matrix that has the ragged mode holds all of the groups."""
        ragged = self.work.ragged
        return (self.batch,) if (ragged not in modes if ragged else self.batch > 1) else ()

    def __str__(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        words = (
            sizes if self.batch == 1 else f"{self.batch}*{sizes}",
            self.dtype,
            self.layout,
            self.bias and "bias",
            self.op,
            self.out_dtype and f"out={self.out_dtype}",
            self.align_a and f"align_a={self.align_a}",
            self.align_b and f"align_b={self.align_b}",
        )
        return " ".join(word for word in words if word)


@functools.lru_cache(maxsize=1024)
def _parsed(op: str, bias: bool) -> tuple[Op, str]:
    """The work, and its usual spelling without the bias."""
    work = Op.parse(op)
    return work._replace(bias=bias or work.bias), str(work._replace(bias=False))


def _dtype_named(name: str) -> torch.dtype:
    return FORMATS[name].dtype if name in FORMATS else getattr(torch, name)


def _unusual_alignment(matrix: Matrix, batch: int) -> int | None:
    lines, line = (matrix.rows, matrix.cols) if matrix.row_major else (matrix.cols, matrix.rows)
    alignment = vector_width(matrix) * matrix.dtype.itemsize
    if line == 1 and lines > 1:  # a vector with gaps, which no tensor of its own has
        return alignment
    usual = math.gcd(line * matrix.dtype.itemsize if lines * batch > 1 else 0, VECTOR_BYTES)
    return None if alignment == usual else alignment
