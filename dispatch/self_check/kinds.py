"""The kinds of kernel that each earn a verdict. A new kernel feature adds a row to `KINDS`."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..backends.accuracy import tcgen05_run
from ..problem import NO_FUSION, Fusion, Problem
from ..problem.plan import Choice, Split
from ..problem.validation import tma_can_store

# For a feature that a split handles with code of its own.
EVERY_SPLIT: tuple[Split | None, ...] = None, "parallel", "serial"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Kind(NamedTuple):
    """Which plans need the verdict, and how its trials differ from a plain GEMM.

    Successive trials take the members of each tuple in turn.
    """

    covers: Callable[[Problem, Choice], bool]
    dtypes: tuple[torch.dtype, ...] = torch.bfloat16, torch.float16
    b_dtypes: tuple[torch.dtype, ...] = ()  # where they are not a's
    out_dtype: torch.dtype | None = None
    scales: bool = False
    is_bf16x3: bool = False  # otherwise float32 operands stand for TF32
    long_k: bool = False
    odd_out_pitch: bool = False
    addend: bool = False
    residual: bool = False
    fusions: tuple[Fusion, ...] = (NO_FUSION,)  # relu is the one activation that is exact
    splits: tuple[Split | None, ...] = (None,)


def _split_kind(split: Split) -> Kind:
    return Kind(lambda _, choice: choice.split == split, splits=(split,))


# Every plan needs the first, so if the kernel is wholly broken, one check and one warning say so.
KINDS = {
    "plain": Kind(lambda _problem, _choice: True),
    "TF32": Kind(lambda problem, _: problem.tf32, dtypes=(torch.float32,)),
    "float32 output": Kind(
        lambda problem, _: problem.out.dtype == torch.float32 != problem.a.dtype,
        out_dtype=torch.float32,
    ),
    "direct store": Kind(lambda problem, _: not tma_can_store(problem.out), odd_out_pitch=True),
    "addend": Kind(lambda problem, _: problem.scaled or problem.addend is not None, addend=True),
    "serial split-K": _split_kind("serial"),
    "parallel split-K": _split_kind("parallel"),
    "fused epilogue": Kind(
        lambda problem, _: problem.fusion.activation is not None or problem.residual is not None,
        residual=True,
        fusions=(Fusion("relu", saves_slopes=True), Fusion("relu"), Fusion()),
        splits=EVERY_SPLIT,
    ),
    "gated": Kind(
        lambda problem, _: problem.fusion.gated,
        dtypes=(torch.bfloat16,),  # a gate times its up would overflow float16
        addend=True,
        fusions=(Fusion("relu", gated=True, saves_slopes=True), Fusion("relu", gated=True)),
        splits=EVERY_SPLIT,
    ),
    "row sums": Kind(
        lambda problem, _: problem.fusion.reduction is not None,
        fusions=(Fusion(reduction="sum"), Fusion(reduction="sumsq")),
        splits=EVERY_SPLIT,
    ),
    "promoted": Kind(
        lambda problem, _: tcgen05_run(problem) is not None,
        out_dtype=torch.float32,
        long_k=True,
        splits=EVERY_SPLIT,
    ),
    "float32 parts": Kind(
        lambda problem, _: problem.is_bf16x3,
        dtypes=(torch.float32,),
        is_bf16x3=True,
        splits=EVERY_SPLIT,
    ),
    "FP8": Kind(
        lambda problem, _: problem.is_fp8,
        dtypes=(E4M3, E5M2),
        b_dtypes=(E4M3, E5M2, E5M2, E4M3),
        out_dtype=torch.bfloat16,
        scales=True,
        long_k=True,  # a step takes twice as much of it
        addend=True,
        splits=EVERY_SPLIT,
    ),
}


def kinds_of(problem: Problem, choice: Choice) -> list[str]:
    """`problem` is as the kernel sees it, after its repacks."""
    return [name for name, kind in KINDS.items() if kind.covers(problem, choice)]
