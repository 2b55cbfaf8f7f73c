"""Parts of a fused call's work, timed beside it to show what the rest costs."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hybrid.dispatch.options import Options
from hybrid.dispatch.shape import Shape
from hybrid.harness import contest
from hybrid.harness.contest import Contender

BARE, READ = "bare GEMM", "read a once"
TARGETS = {BARE: 1.08, READ: 1.15}  # the most that a fused call should take, as a multiple


def bare_product(shape: Shape) -> Shape | None:
    """A fused shape's product alone. Operands of two dtypes have none."""
    return replace(shape, bias=False, op="") if shape.op and not shape.work.a_dtype else None


def beside(shape: Shape, device: torch.device, options: Options) -> Iterator[Contender]:
    """Of several with one name, the fastest counts."""
    if bare := bare_product(shape):
        ours = contest.ours(BARE, bare, device, options)
        yield ours._replace(repack=lambda a, b, *_: (a, b, None), is_yardstick=True)
    elif shape.op:
        yield Contender(READ, "torch.sum", torch.sum, _words_of_a, is_yardstick=True)
        yield Contender(READ, "triton", _read_in_triton, _words_of_a, is_yardstick=True)


def _words_of_a(a: Tensor, *_: object) -> tuple[Tensor]:
    """Its bytes as float32, which is the least arithmetic for each byte."""
    values = a.flatten()
    return (values[: len(values) // 2 * 2].view(torch.float32),)


def _read_in_triton(words: Tensor) -> Tensor:
    from .reading import block_sums  # the other groups can run without Triton

    return block_sums(words)
