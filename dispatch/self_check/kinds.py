"""The kinds of kernel that each earn a verdict. A new kernel feature adds a row to `KINDS`."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..plan import Choice, Split
from ..problem import Problem
from ..validation import tma_can_store


class Kind(NamedTuple):
    """Which plans need the verdict, and how its trials differ from a plain GEMM."""

    covers: Callable[[Problem, Choice], bool]
    dtypes: tuple[torch.dtype, ...] = torch.bfloat16, torch.float16  # float32 stands for TF32
    out_dtype: torch.dtype | None = None
    odd_out_pitch: bool = False
    addend: bool = False
    split: Split | None = None


def _split_kind(split: Split) -> Kind:
    return Kind(lambda _, choice: choice.split == split, split=split)


# Every plan needs the first, so if the kernel is wholly broken, one check and one warning say so.
KINDS = {
    "plain": Kind(lambda _problem, _choice: True),
    "TF32": Kind(lambda problem, _: problem.tf32, dtypes=(torch.float32,)),
    "float32 output": Kind(
        lambda problem, _: problem.out.dtype != problem.a.dtype, out_dtype=torch.float32
    ),
    "direct store": Kind(lambda problem, _: not tma_can_store(problem.out), odd_out_pitch=True),
    "addend": Kind(lambda problem, _: problem.scaled or problem.addend is not None, addend=True),
    "serial split-K": _split_kind("serial"),
    "parallel split-K": _split_kind("parallel"),
}


def kinds_of(problem: Problem, choice: Choice) -> list[str]:
    return [name for name, kind in KINDS.items() if kind.covers(problem, choice)]
