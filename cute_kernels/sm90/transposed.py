"""TF32 fragments of an M-major A, which threads load for WGMMAs that take A from registers."""

import itertools
from dataclasses import dataclass

from cutlass import Boolean, Int32, cute

from ..schedule.scheduler import select
from ..spec import WARP_THREADS, WARPGROUP_THREADS
from .tiling import WGMMA_M

INSTRUCTION_K = 8
QUAD = 4  # lanes that share a row
WARP_ROWS = 16
FRAGMENT = 4  # a thread's row and the one 8 below it, at its place along K and then 4 further on


@dataclass(frozen=True)
class TransposedFragments:
    """One warpgroup's rows. A line of a stage holds 32 rows at one place along K."""

    stages: cute.Tensor  # (row, K, stage), without the swizzle, which `offsets` include
    offsets: tuple[Int32, ...]  # of this thread's loads for the first instruction
    is_odd: Boolean
    loaded: cute.Tensor  # registers: (fragment, 64-row slab, instruction)

    @staticmethod
    def create(stages: cute.Tensor) -> "TransposedFragments":
        thread = cute.arch.thread_idx()[0] % WARPGROUP_THREADS
        lane = thread % WARP_THREADS
        row, k = thread // WARP_THREADS * WARP_ROWS + lane // QUAD, lane % QUAD
        # The swizzle puts lines 2i and 2i + 1 in the same banks for a warp's eight rows. So odd
        # lanes load the second half of their fragment first.
        first_k = k + (k & 1) * QUAD
        offsets = tuple(
            _swizzled(stages.layout((row + down, first_k ^ further, 0)))
            for further, down in itertools.product((0, QUAD), (0, WARP_ROWS // 2))
        )
        rows, step_k = cute.size(stages, [0]), cute.size(stages, [1])
        return TransposedFragments(
            cute.make_tensor(cute.recast_ptr(stages.iterator, dtype=Int32), stages.layout),
            # The shuffle stops ptxas from deriving them again in every step.
            tuple(Int32(cute.arch.shuffle_sync(offset, lane)) for offset in offsets),
            is_odd=(k & 1) == 1,
            loaded=cute.make_rmem_tensor(
                (FRAGMENT, rows // WGMMA_M, step_k // INSTRUCTION_K), Int32
            ),
        )

    @property
    def instructions(self) -> int:
        """Of a stage, for each slab."""
        return int(cute.size(self.loaded, [2]))

    def load(self, stage: Int32, instruction: int) -> None:
        """Call once the WGMMAs that read these registers for the last stage are done."""
        for slab in range(cute.size(self.loaded, [1])):
            place = slab * WGMMA_M, instruction * INSTRUCTION_K, stage
            start = self.stages.iterator + self.stages.layout(place)
            values = [cute.make_tensor(start + offset, 1)[0] for offset in self.offsets]
            for i in range(FRAGMENT):
                self.loaded[i, slab, instruction] = select(self.is_odd, values[i ^ 2], values[i])

    def fragment(self, slab: int, instruction: int) -> list[Int32]:
        return [self.loaded[i, slab, instruction] for i in range(FRAGMENT)]


def _swizzled(offset: Int32) -> Int32:
    """Of a 32-bit value: the 16 bytes that hold it move by its line's place among eight."""
    return Int32(offset) ^ (Int32(offset) >> 5 & 7) << 2
