"""The rules of a product of 16-bit activations and a weight of 4 or 8 bits.

A weight of N rows is packed once, in a way that suits every kernel and every M:

- `codes` is int32 (N, words). K is padded to whole runs of 16 bytes. A run is eight 16-bit fields,
  and field `i` holds values `i`, `i + 8` and so on, from its low bits up. So a shift and a mask of
  one word give a register of a tensor core's fragment, and `ldmatrix` deals the words to the
  threads that need them.
- `scales` is (groups of K, N rounded up to 16, 1). Where there are zero points it ends in 2, and
  each follows its scale. 8-bit scales are held as uint8.
- NVFP4 also has a float32 scale for each row.

A stack of experts has one more dimension in front of each.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import VECTOR_BYTES, Matrix, Operand, Problem, Scales, round_up
from .formats import E4M3, WEIGHT_FORMATS, Format, dtype_name
from .lowering import Layout

GROUP_SIZES = 32, 64, 128
WORDS_IN_A_RUN = VECTOR_BYTES // 4


class Scheme(NamedTuple):
    """How a weight is quantised. It is spelled as `int4_g128`, `uint8` or `nvfp4`."""

    word: str  # of `WEIGHT_FORMATS`
    group_size: int | None = None  # how much of K shares a scale. None is all of it

    @staticmethod
    def of(word: str, group_size: int | None = None) -> "Scheme":
        if word not in WEIGHT_FORMATS:
            raise ValueError(f"format must be one of {', '.join(WEIGHT_FORMATS)}, not {word!r}")
        block = WEIGHT_FORMATS[word].scale_block
        sizes = (None, block) if block else (None, *GROUP_SIZES)
        if group_size not in sizes or isinstance(group_size, float):
            listed = ", ".join(map(str, sizes))
            raise ValueError(f"group_size for {word} must be one of {listed}, not {group_size!r}")
        return Scheme(word, block or group_size)

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Scheme":
        found = re.fullmatch(r"(.*?)(?:_g(\d+))?", text)
        assert found is not None
        return Scheme.of(found[1], int(found[2]) if found[2] else None)

    @property
    def format(self) -> Format:
        return WEIGHT_FORMATS[self.word]

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of `quantize_weight`."""
        word = self.word.removeprefix("u")
        return {"format": word, "group_size": self.group_size, "symmetric": not self.has_zeros}

    @property
    def has_zeros(self) -> bool:
        return self.format.mma == "uint"

    @property
    def has_row_scales(self) -> bool:
        """e4m3 scales have too little range to do without."""
        return self.format.microscale_dtype == E4M3

    @property
    def run(self) -> int:
        """How many values 16 bytes hold."""
        return WORDS_IN_A_RUN * self.format.packing

    def words(self, k: int) -> int:
        return (k + self.run - 1) // self.run * WORDS_IN_A_RUN

    def groups(self, k: int) -> int:
        return (k + self.group_size - 1) // self.group_size if self.group_size else 1

    def __str__(self) -> str:
        is_chosen = self.group_size and not self.format.scale_block
        return f"{self.word}_g{self.group_size}" if is_chosen else self.word


def scheme_of(problem: Problem) -> Scheme | None:
    if (weight := problem.weight) is None:
        return None
    assert weight.scales is not None
    return Scheme(weight.format.name.split()[0], weight.scales.block)


def weight_fields(weight: Operand) -> tuple[int, str, str, int]:
    """Those of each kernel package's `Weight`."""
    own, scales = weight.format, weight.scales
    assert scales is not None
    return own.bits, own.mma, dtype_name(scales.matrix.dtype), scales.block or 0


def as_dense(a: Tensor, codes: Tensor) -> Tensor:
    """A tensor without memory, of the shape and dtype that a weight has as `b`."""
    shape = *codes.shape[:-2], a.shape[-1], codes.shape[-2]
    return torch.empty(shape, dtype=a.dtype, device="meta")


def with_weight(problem: Problem, scheme: Scheme, tensors: Sequence[Tensor]) -> Problem:
    """From the problem of `as_dense`. The tensors are the codes and their scales."""
    (codes, scales, *row_scales), own, n, k = tensors, scheme.format, problem.n, problem.k
    dtype = own.microscale_dtype or problem.a.matrix.dtype
    stack, pair = tuple(codes.shape[:-2]), 1 + scheme.has_zeros
    _require("codes", codes, torch.int32, (*stack, n, scheme.words(k)))
    stored = torch.uint8 if own.microscale_dtype else dtype
    _require("scales", scales, stored, (*stack, scheme.groups(k), round_up(n, VECTOR_BYTES), pair))
    if not (codes.is_contiguous() and scales.is_contiguous()):
        raise RuntimeError("a weight's codes and scales must be contiguous")
    if any(Layout.of(x).alignment < VECTOR_BYTES for x in (codes, scales)):
        raise RuntimeError("a weight's codes and scales must be 16-byte aligned")

    def matrix(
        x: Tensor, dtype: torch.dtype, rows: int, row: int, col: int, unit: int = 1
    ) -> Matrix:
        batch = tuple(x.stride(0) // unit * bool(s) for s in problem.b.matrix.batch_strides)
        return Matrix(dtype, rows, n, row // unit, col, batch, Layout.of(x).alignment)

    # A scale and its zero point are read as one word.
    words = torch.int32 if scheme.has_zeros else dtype
    of_groups = matrix(scales, words, scheme.groups(k), scales.shape[-2] * pair, 1, pair)
    of_rows = None
    for x in row_scales:
        _require("row scales", x, torch.float32, (*stack, n))
        of_rows = matrix(x, torch.float32, 1, 0, x.stride(-1))
    b = matrix(codes, torch.int32, scheme.words(k), 1, codes.shape[-1])
    return problem._replace(b=Operand(b, own, Scales(of_groups, scheme.group_size, outer=of_rows)))


def _require(name: str, x: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if (x.dtype, x.shape) != (dtype, shape):
        raise RuntimeError(
            f"the weight's {name} must be {dtype_name(dtype)} of shape {shape} for this a, "
            f"not {dtype_name(x.dtype)} of shape {tuple(x.shape)}"
        )
