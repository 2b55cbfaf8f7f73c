"""A GEMM as people list it. Shapes files hold these, and tuning results are stored under them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .problem import VECTOR_BYTES, Matrix, Problem, dtype_name, round_up
from .validation import normalise, vector_width

DTYPES = ("bfloat16", "float16", "float32", "tf32")
LAYOUTS = ("nn", "nt", "tn", "tt")


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Shape:
    """Calls that have one shape differ too little to be timed apart."""

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bfloat16"  # "tf32" is float32 with TF32 allowed
    layout: str = "nn"  # A then B: "n" for row-major, "t" for a transposed view
    bias: bool = False
    out_dtype: str | None = None  # None: the operands'
    # The bytes that divide an operand's address and strides. None: as in a tensor of its own.
    align_a: int | None = None
    align_b: int | None = None

    @staticmethod
    def of(problem: Problem) -> "Shape":
        """The shape of a call. Pass the request's problem: a plan's has been repaired."""
        problem = normalise(problem)
        out_dtype = problem.out.dtype
        return Shape(
            problem.m,
            problem.n,
            problem.k,
            problem.batch_count,
            problem.dtype,
            problem.layout,
            problem.addend is not None,
            None if out_dtype == problem.a.dtype else dtype_name(out_dtype),
            _unusual_alignment(problem.a, problem.batch_count),
            _unusual_alignment(problem.b, problem.batch_count),
        )

    @property
    def has_kernel(self) -> bool:
        """Whether there is anything for our kernels to multiply."""
        return self.dtype in DTYPES and self.flops > 0

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def operand_type(self) -> torch.dtype:
        return torch.float32 if self.dtype == "tf32" else getattr(torch, self.dtype)

    @property
    def result_type(self) -> torch.dtype:
        return getattr(torch, self.out_dtype) if self.out_dtype else self.operand_type

    @property
    def input_bytes(self) -> int:
        return self.batch * self.k * (self.m + self.n) * self.operand_type.itemsize

    @property
    def result_bytes(self) -> int:
        return self.batch * self.m * self.n * self.result_type.itemsize

    def tensors(self, device: torch.device | str) -> Operands:
        """Random normal operands. On the "meta" device they cost nothing."""
        batch = (self.batch,) if self.batch > 1 else ()

        def random(size: tuple[int, ...], layout: str, alignment: int | None) -> Tensor:
            if layout == "t":
                return random((*size[:-2], size[-1], size[-2]), "n", alignment).mT
            dtype, start, pitch = self.operand_type, 0, size[-1]
            if alignment is not None:
                start = alignment % VECTOR_BYTES // dtype.itemsize
                pitch = round_up(start + pitch, VECTOR_BYTES // dtype.itemsize)
            buffer = torch.empty(*size[:-1], pitch, dtype=dtype, device=device)
            # Filling a meta tensor would import torch's compiler stack, which takes seconds.
            return (buffer if buffer.is_meta else buffer.normal_())[..., start : start + size[-1]]

        return Operands(
            random((*batch, self.m, self.k), self.layout[0], self.align_a),
            random((*batch, self.k, self.n), self.layout[1], self.align_b),
            random((self.n,), "n", None) if self.bias else None,
        )

    def __str__(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        words = (
            sizes if self.batch == 1 else f"{self.batch}*{sizes}",
            self.dtype,
            self.layout,
            self.bias and "bias",
            self.out_dtype and f"out={self.out_dtype}",
            self.align_a and f"align_a={self.align_a}",
            self.align_b and f"align_b={self.align_b}",
        )
        return " ".join(word for word in words if word)


def _unusual_alignment(matrix: Matrix, batch: int) -> int | None:
    lines, line = (matrix.rows, matrix.cols) if matrix.row_major else (matrix.cols, matrix.rows)
    alignment = vector_width(matrix) * matrix.dtype.itemsize
    if line == 1 and lines > 1:  # a vector with gaps, which no tensor of its own has
        return alignment
    usual = math.gcd(line * matrix.dtype.itemsize if lines * batch > 1 else 0, VECTOR_BYTES)
    return None if alignment == usual else alignment
