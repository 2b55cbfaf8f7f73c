"""The Triton tilings that suit each kind of GPU, and what each would cost."""

import functools

from ...triton_kernels.config import Tiling
from ..arch import Arch
from ..plan import Choice
from ..problem import Problem

# Largest first. Each is cut down to the stages that a GPU's shared memory holds.
TENSOR_CORE_TILINGS = (
    Tiling(128, 256, 64, warps=8, stages=3),
    Tiling(128, 128, 64, warps=4, stages=3),
    Tiling(64, 128, 64, warps=4, stages=4),
    Tiling(64, 64, 64, warps=4, stages=4),
    Tiling(16, 64, 128, warps=4, stages=4),
)
FLOAT32_TILINGS = (
    Tiling(128, 128, 16, warps=8, stages=3),
    Tiling(64, 64, 32, warps=4, stages=3),
    Tiling(16, 64, 32, warps=4, stages=3),
)


def tilings_for(problem: Problem, arch: Arch, batch_invariant: bool) -> tuple[Tiling, ...]:
    tilings = _fitting(problem.dtype, problem.a.dtype.itemsize, arch)
    return tilings[1:2] if batch_invariant else tilings


@functools.cache
def _fitting(dtype: str, element_bytes: int, arch: Arch) -> tuple[Tiling, ...]:
    menu = (
        FLOAT32_TILINGS
        if element_bytes == 4 or not arch.has_tensor_core_code
        else TENSOR_CORE_TILINGS
    )
    return tuple(t for t in menu if t.smem_bytes(element_bytes) <= arch.smem_bytes)


def estimate_us(
    problem: Problem, arch: Arch, choice: Choice, tiles: int, vector_share: float
) -> float:
    tiling = choice.tiling
    step = (tiling.tile_m + 64) * (tiling.tile_n + 64) * tiling.tile_k / 6e6 / vector_share**0.7
    waves = -(-tiles * choice.slices // arch.sm_count)
    return (
        2
        + waves * -(-problem.k // tiling.tile_k) / choice.slices * step
        + {None: 0, "parallel": 3, "serial": 3 + choice.slices}[choice.split]
    )
