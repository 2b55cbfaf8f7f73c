"""When the portable kernel loads its operands through tensor descriptors.

It gives the same bits either way. TMA frees the registers and the instructions that addresses take,
which a large tile is short of, and each launch pays for two descriptors on the host.
"""

import functools
import threading
from dataclasses import replace
from typing import Any

import torch

from ....triton_kernels.config import Tiling
from ...problem import Problem
from ...problem.arch import Arch
from ...problem.validation import tma_fault
from ..base import Kernel
from .matrices import access
from .tilings import BARRIER_BYTES, SQUARE_AREA, Demands, Method

SHORTEST_US = 20.0  # of a kernel that hides the host's time, to which descriptors add 7 us
PERSISTENT_STAGES = 5, 4, 3  # each costs every step some instructions, so more are slower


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


def can_persist(problem: Problem, arch: Arch, demands: Demands) -> bool:
    """Of a product that TMA can load.

    Its epilogue needs shared memory beside the stages, and `suits` can bound only a light one's.
    """
    if arch.capability != 90 or demands.element_bytes != 2 or demands.is_doubled:
        return False
    _, inputs, (out, *others) = problem.epilogue
    if problem.ragged or others or any(x.row_stride and x.col_stride for x in inputs):
        return False
    return out.dtype.itemsize == 2 and access(out).whole_vectors


def suits(tiling: Tiling, element_bytes: int, arch: Arch) -> bool:
    results = tiling.area * element_bytes * tiling.persistent
    fits = tiling.smem_bytes(element_bytes) + results + BARRIER_BYTES <= arch.smem_bytes
    return tiling.fills_warpgroups and fits


def is_worth_describing(tiling: Tiling, estimate_us: float) -> bool:
    return estimate_us >= SHORTEST_US and 2 * tiling.area >= SQUARE_AREA


def persistent_warps(problem: Problem, tiling: Tiling) -> int:
    """One warpgroup multiplies a square tile faster than two, but is slow over an activation."""
    preset = problem.graph.preset
    return 4 if preset and not preset.activation and tiling.area == SQUARE_AREA else tiling.warps


@functools.cache
def described(
    tiling: Tiling, element_bytes: int, arch: Arch, persistent_warps: int | None
) -> tuple[Tiling, ...]:
    """The tiling's forms with TMA, the likeliest first. A persistent one has what stages fit."""
    plain, found = replace(tiling, tma=True), []
    if persistent_warps and min(tiling.tile_m, tiling.tile_n) ** 2 >= SQUARE_AREA:
        persistent = replace(plain, warps=persistent_warps, persistent=True)
        rings = (replace(persistent, stages=stages) for stages in PERSISTENT_STAGES)
        found = [x for x in rings if suits(x, element_bytes, arch)][:1]
    return (*found, plain) if suits(plain, element_bytes, arch) else ()


def with_context(kernel: Kernel, device: int) -> Kernel:
    """Triton encodes descriptors before its launcher gives a new thread a CUDA context."""
    thread = threading.local()

    def launch(*arguments: Any) -> None:
        if not vars(thread):
            torch.cuda.set_device(device)  # which is current already, but may not be bound
            thread.has_context = True
        kernel(*arguments)

    return launch
