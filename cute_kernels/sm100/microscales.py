"""The 8-bit scales of MXFP8, MXFP4 and NVFP4, which the MMAs read from tensor memory.

They come by TMA with their stage, in the swizzled tiles that `tcgen05.cp` takes. The MMA warp
copies a step's tiles into the columns after the accumulators, just before that step's MMAs.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import tcgen05
from cutlass.utils import blockscaled_layout

from ..call import DTYPES
from ..load.tma import TileRow, TmaChannel, TmaMatrix, ring_layout
from ..schedule.groups import group_origin
from ..schedule.scheduler import Work
from ..spec import SCALE_TILE_ROWS
from .config import SCALE_TILE_COLUMNS, Sm100Config

TMA_ALIGNMENT = 128  # of a tile in shared memory that has no swizzle
ROWS_PER_COLUMN = SCALE_TILE_ROWS // SCALE_TILE_COLUMNS


def allocate_scales(
    smem: cutlass.memory.SmemAllocator, config: Sm100Config
) -> tuple[cute.Tensor, ...]:
    """A's stages and B's, or none."""
    return tuple(
        smem.allocate_tensor(DTYPES[ring.dtype], ring_layout(ring).outer, TMA_ALIGNMENT)
        for ring in config.microscale_rings
    )


@dataclass(frozen=True)
class ScaleChannels:
    """The TMA warp's part."""

    config: cutlass.Constexpr[Sm100Config]
    channels: tuple[TmaChannel, ...]  # A's and B's, or none

    @staticmethod
    def connect(
        config: Sm100Config, sources: tuple[TmaMatrix, ...], staged: tuple[cute.Tensor, ...]
    ) -> "ScaleChannels":
        return ScaleChannels(config, tuple(map(TmaMatrix.connect, sources, staged)))

    def of_tile(self, work: Work, rank: Int32) -> "TileScales":
        return TileScales(
            tuple(
                tuple(
                    channel.tile_row(row, work.inner, work.outer)
                    for row in self._rows(mode, work, rank)
                )
                for mode, channel in enumerate(self.channels)
            )
        )

    def _rows(self, mode: int, work: Work, rank: Int32) -> list[Int32]:
        """The rows of tiles that hold A's scales, for mode 0, or B's. See `Call.microscales`."""
        config, first = self.config, Int32(0)
        if config.spec.ragged == "mn"[mode]:
            first = group_origin(config.spec, work)[mode] // SCALE_TILE_ROWS + work.inner
        if mode == 0:
            return [first + work.row * config.ctas + rank]
        if config.spec.gated:
            return [work.col, work.col + self.channels[mode].tiles.shape[1] // 2]
        first += work.col * config.tiling.tile_n // SCALE_TILE_ROWS
        return [first + i for i in range(config.scale_tiles[mode])]


@dataclass(frozen=True)
class TileScales:
    """What one output tile needs of the scales, K step by K step."""

    operands: tuple[tuple[TileRow, ...], ...]

    def load(self, k_step: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        for rows in self.operands:
            for i, row in enumerate(rows):
                row.load(k_step, stage * len(rows) + i, barrier)


@dataclass(frozen=True)
class ScaleCopy:
    """One operand's way from its stages into TMEM."""

    copy: cute.TiledCopy
    descriptors: cute.Tensor
    targets: cute.Tensor
    first_column: cute.Pointer
    by_instruction: cute.Tensor  # the same columns, as the MMAs name them

    @staticmethod
    def create(
        config: Sm100Config, mma: cute.TiledMma, mode: int, staged: cute.Tensor, base: cute.Pointer
    ) -> "ScaleCopy":
        assert config.spec.microscales is not None
        dtype, block = DTYPES[config.spec.microscales.dtype], config.spec.microscales.block
        in_smem, in_tmem = (
            (blockscaled_layout.make_smem_layout_sfa, blockscaled_layout.make_tmem_layout_sfa),
            (blockscaled_layout.make_smem_layout_sfb, blockscaled_layout.make_tmem_layout_sfb),
        )[mode]
        stages = in_smem(mma, config.worker_tile, block, config.stages)
        step = in_tmem(mma, config.worker_tile, block, cute.slice_(stages, (None, None, None, 0)))
        first = base + config.first_scale_column + mode * config.scale_tiles[2] * SCALE_TILE_COLUMNS
        source = cute.make_tensor(cute.recast_ptr(staged.iterator, dtype=dtype), stages)
        target = cute.make_tensor(cute.recast_ptr(first, dtype=dtype), step)

        # A scale is repeated along its block with a stride of 0, and is copied once.
        source, distinct = cute.filter_zeros(source), cute.filter_zeros(target)
        atom = cute.make_copy_atom(tcgen05.Cp4x32x128bOp(mma.op.cta_group), dtype)
        copy = tcgen05.make_s2t_copy(atom, distinct)
        whole = copy.get_slice(0)
        descriptors = tcgen05.get_s2t_smem_desc_tensor(copy, whole.partition_S(source))
        return ScaleCopy(copy, descriptors, whole.partition_D(distinct), first, target)

    def start(self, stage: Int32) -> None:
        """Call with a whole warp. In a pair, it copies in both CTAs."""
        cute.copy(self.copy, self.descriptors[None, None, None, None, stage], self.targets)

    def address(self, instruction: int, first_row: Int32 | int = 0) -> cute.Pointer:
        """Of one MMA's scales, for a tile that starts `first_row` rows into the copied ones."""
        scales, start = self.by_instruction, self.first_column + first_row // ROWS_PER_COLUMN
        moved = cute.make_tensor(cute.recast_ptr(start, dtype=scales.element_type), scales.layout)
        return moved[None, None, instruction].iterator
