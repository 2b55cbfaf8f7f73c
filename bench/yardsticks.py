"""Easier work, timed beside a fused or an odd call to show what the rest costs."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hybrid.cli.harness import contest, samples
from hybrid.cli.harness.contest import Contender
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.validation import FP8_DTYPES

BARE, READ, ALIGNED = "bare GEMM", "read a once", "aligned GEMM"
TARGETS = {BARE: 1.08, READ: 1.15}  # the most that a fused call should take, as a multiple
RATE_TARGETS = {ALIGNED: 0.7}  # the least of the yardstick's rate that an odd call should reach
WHOLE_TILE = 128


def bare_product(shape: Shape) -> Shape | None:
    """A fused shape's product alone. Operands of two dtypes have none."""
    has_one = shape.work.is_fused and not shape.work.a_dtype
    return replace(shape, bias=False, op="") if has_one else None


def aligned_product(shape: Shape) -> Shape | None:
    """For FP8 with an odd N or K, the nearest shape that has whole tiles and needs no repack."""
    if shape.dtype not in FP8_DTYPES or not (shape.n % 2 or shape.k % 2):
        return None
    m, n, k = (round(size / WHOLE_TILE) * WHOLE_TILE or size for size in shape.sizes)
    return replace(shape, m=m, n=n, k=k, layout="nt", align_a=None, align_b=None)


def beside(shape: Shape, device: torch.device, options: Options) -> Iterator[Contender]:
    """Of several with one name, the fastest counts."""
    if bare := bare_product(shape):
        ours = contest.ours(BARE, bare, device, options)
        yield ours._replace(repack=lambda a, b, *_: (a, b, None), is_yardstick=True)
    elif aligned := aligned_product(shape):
        ours = contest.ours(ALIGNED, aligned, device, options)
        yield ours._replace(repack=lambda *_: samples.operands(aligned, device), is_yardstick=True)
    elif shape.work.is_fused:
        yield Contender(READ, "torch.sum", torch.sum, _words_of_a, is_yardstick=True)
        yield Contender(READ, "triton", _read_in_triton, _words_of_a, is_yardstick=True)


def _words_of_a(a: Tensor, *_: object) -> tuple[Tensor]:
    """Its bytes as float32, which is the least arithmetic for each byte."""
    values = a.flatten()
    return (values[: len(values) // 2 * 2].view(torch.float32),)


def _read_in_triton(words: Tensor) -> Tensor:
    from .reading import block_sums  # the other groups can run without Triton

    return block_sums(words)
