"""A GEMM as people list it. Shapes files hold these, and tuning results are stored under them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .op import Op
from .problem import VECTOR_BYTES, Matrix, Problem, dtype_name, round_up
from .validation import normalise, vector_width

DTYPES = ("bfloat16", "float16", "float32", "tf32")
LAYOUTS = ("nn", "nt", "tn", "tt")

Operands = tuple[Any, ...]  # a, b, the bias or None, and then the residual if there is one


@dataclass(frozen=True)
class Shape:
    """Calls that have one shape differ too little to be timed apart."""

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bfloat16"  # of `b`, and of `a` unless `op` names one. "tf32" allows TF32
    layout: str = "nn"  # A then B: "n" for row-major, "t" for a transposed view
    bias: bool = False
    out_dtype: str | None = None  # None: that of `b`
    # The bytes that divide an operand's address and strides. None: as in a tensor of its own.
    align_a: int | None = None
    align_b: int | None = None
    op: str = ""  # the work around the product, in the words of `Op`

    def __post_init__(self) -> None:
        """One spelling for each call, so that equal calls are equal shapes."""
        work = Op.parse(self.op)
        object.__setattr__(self, "bias", self.bias or work.bias)
        object.__setattr__(self, "op", str(work._replace(bias=False)))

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
            "tf32" if problem.tf32 else dtype_name(problem.b.dtype),
            problem.layout,
            problem.addend is not None,
            None if out_dtype == problem.b.dtype else dtype_name(out_dtype),
            _unusual_alignment(problem.a, problem.batch_count),
            _unusual_alignment(problem.b, problem.batch_count),
            str(Op.of(problem)),
        )

    @property
    def work(self) -> Op:
        return Op.parse(self.op)._replace(bias=self.bias)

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
    def a_type(self) -> torch.dtype:
        return getattr(torch, name) if (name := self.work.a_dtype) else self.operand_type

    @property
    def result_type(self) -> torch.dtype:
        return getattr(torch, self.out_dtype) if self.out_dtype else self.operand_type

    @property
    def result_cols(self) -> int:
        return self.n // 2 if self.work.fusion.gated else self.n

    @property
    def input_bytes(self) -> int:
        a, b = self.m * self.a_type.itemsize, self.n * self.operand_type.itemsize
        residual = self.m * self.result_cols * self.result_type.itemsize * self.work.residual
        return self.batch * (self.k * (a + b) + residual)

    @property
    def result_bytes(self) -> int:
        cols = self.result_cols + self.n * self.work.fusion.saves_slopes
        return self.batch * self.m * cols * self.result_type.itemsize

    def tensors(self, device: torch.device | str) -> Operands:
        """Random normal operands. On the "meta" device they cost nothing."""
        batch, work = (self.batch,) if self.batch > 1 else (), self.work
        # Products near 1 are where activations bend, and two of them cannot overflow float16.
        b_std = self.k**-0.5 if work.fusion.activation or work.fusion.gated else 1.0
        a_size, b_size = (*batch, self.m, self.k), (*batch, self.k, self.n)
        operands = (
            _random(a_size, self.a_type, device, self.layout[0], self.align_a),
            _random(b_size, self.operand_type, device, self.layout[1], self.align_b, b_std),
            _random((self.n,), self.operand_type, device) if self.bias else None,
        )
        if not work.residual:
            return operands
        return *operands, _random((*batch, self.m, self.result_cols), self.result_type, device)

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


def _random(
    size: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device | str,
    layout: str = "n",
    alignment: int | None = None,
    std: float = 1.0,
) -> Tensor:
    if layout == "t":
        return _random((*size[:-2], size[-1], size[-2]), dtype, device, "n", alignment, std).mT
    start, pitch = 0, size[-1]
    if alignment is not None:
        start = alignment % VECTOR_BYTES // dtype.itemsize
        pitch = round_up(start + pitch, VECTOR_BYTES // dtype.itemsize)
    buffer = torch.empty(*size[:-1], pitch, dtype=dtype, device=device)
    # Filling a meta tensor would import torch's compiler stack, which takes seconds.
    return (buffer if buffer.is_meta else buffer.normal_(std=std))[..., start : start + size[-1]]


def _unusual_alignment(matrix: Matrix, batch: int) -> int | None:
    lines, line = (matrix.rows, matrix.cols) if matrix.row_major else (matrix.cols, matrix.rows)
    alignment = vector_width(matrix) * matrix.dtype.itemsize
    if line == 1 and lines > 1:  # a vector with gaps, which no tensor of its own has
        return alignment
    usual = math.gcd(line * matrix.dtype.itemsize if lines * batch > 1 else 0, VECTOR_BYTES)
    return None if alignment == usual else alignment
