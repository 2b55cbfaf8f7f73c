"""When the portable kernel loads its operands through tensor descriptors.

It gives the same bits either way. TMA frees the registers and the instructions that addresses take,
which a large tile is short of, and each launch pays for two descriptors on the host.
"""

import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ....triton_kernels.config import Tiling
from ...problem import Problem
from ...problem.arch import Arch
from ...problem.plan import Choice
from ...problem.validation import tma_fault
from ..base import Kernel
from .tilings import SQUARE_AREA, Method

Estimates = Iterator[tuple[float, Choice]]

SHORTEST_US = 20.0  # of a kernel that hides the host's time
BARRIER_BYTES = 1024  # of shared memory: the stages' mbarriers, and aligning them


def can_describe(problem: Problem, arch: Arch, method: Method) -> bool:
    """Whether TMA can load the operands, and the tensor cores take them as they arrive."""
    if not arch.has_tma or method != "plain":
        return False
    if problem.graph.gated or problem.row_sums or problem.gathered:
        return False
    # A box starts on a multiple of 16 bytes, and a group starts anywhere.
    if problem.ragged == "k" or (problem.ragged and not problem.a.matrix.row_major):
        return False
    # Where registers feed FP8 to the tensor cores, the order of its sums may follow the loads.
    if problem.is_fp8 and not (arch.multiplies_from_smem and problem.layout == "nt"):
        return False
    return not (tma_fault(problem.a.matrix) or tma_fault(problem.b.matrix))


def suits(tiling: Tiling, element_bytes: int, arch: Arch) -> bool:
    fits = tiling.smem_bytes(element_bytes) + BARRIER_BYTES <= arch.smem_bytes
    return tiling.fills_warpgroups and fits


def with_tma(estimates: Estimates, element_bytes: int, arch: Arch, others: bool) -> Estimates:
    """Each choice with the loads that should be faster or, for `others`, with the other kind."""
    for us, choice in estimates:
        tiling = choice.tiling
        is_likely = us >= SHORTEST_US and 2 * tiling.area >= SQUARE_AREA
        if (is_likely or others) and suits(tiling, element_bytes, arch):
            yield us, choice._replace(tiling=replace(tiling, tma=is_likely != others))
        elif not others:
            yield us, choice


def with_context(kernel: Kernel, device: int) -> Kernel:
    """Triton encodes descriptors before its launcher gives a new thread a CUDA context."""
    thread = threading.local()

    def launch(*arguments: Any) -> None:
        if not vars(thread):
            torch.cuda.set_device(device)  # which is current already, but may not be bound
            thread.has_context = True
        kernel(*arguments)

    return launch
