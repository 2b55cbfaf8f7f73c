"""The tcgen05 instruction, and its views of shared and tensor memory."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float4E2M1FN, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers

from ..call import DTYPES
from ..load.tma import require_affine, ring_layout
from ..spec import FP4, SCALE_TILE_ROWS, TileRing
from .config import ACC_STAGES, Sm100Config
from .microscales import ScaleCopy


def cta_group(config: Sm100Config) -> tcgen05.CtaGroup:
    return tcgen05.CtaGroup.TWO if config.ctas > 1 else tcgen05.CtaGroup.ONE


def make_mma(config: Sm100Config) -> cute.TiledMma:
    """One instruction covers the whole tile, for 32 bytes of K."""
    spec = config.spec
    a, b = (Float4E2M1FN if x == FP4 else DTYPES[x] for x in (spec.dtype, spec.b_dtype))
    a_major, b_major = (
        OperandMajorMode.K if k_major else OperandMajorMode.MN
        for k_major in (spec.a_k_major, spec.b_k_major)
    )
    if spec.microscales:
        scales = DTYPES[spec.microscales.dtype], spec.microscales.block
        return blackwell_helpers.make_blockscaled_trivial_tiled_mma(
            a, b, a_major, b_major, *scales, cta_group(config), config.worker_tile[:2]
        )
    return blackwell_helpers.make_trivial_tiled_mma(
        a, b, a_major, b_major, DTYPES[spec.acc_dtype], cta_group(config), config.worker_tile[:2]
    )


def accumulators(config: Sm100Config, tmem_base: cute.Pointer) -> cute.Tensor:
    """This CTA's accumulators, as ((row, column), 1, 1, slot)."""
    mma = make_mma(config)
    one = mma.make_fragment_C(mma.partition_shape_C(config.worker_tile[:2])).layout
    first = cute.recast_ptr(tmem_base, dtype=DTYPES[config.spec.acc_dtype])
    return cute.make_tensor(
        first, cute.append(one, cute.make_layout(ACC_STAGES, stride=config.acc_pitch))
    )


def by_instruction(config: Sm100Config, ring: cute.Tensor) -> cute.Tensor:
    """An operand's ring as ((row, K), 1, instruction, stage)."""
    instruction_k = cute.size(make_mma(config).shape_mnk, [2])
    return cute.tiled_divide(ring, (cute.size(ring, [0]), instruction_k))


def as_values(ring: TileRing, stages: cute.Tensor) -> cute.Tensor:
    """The tensor cores count FP4 by values, where TMA counts bytes."""
    if ring.dtype != FP4:
        return stages
    pointer = cute.recast_ptr(stages.iterator, ring_layout(ring).inner, Float4E2M1FN)
    return cute.make_tensor(pointer, cute.recast_tensor(stages, Float4E2M1FN).layout)


@dataclass(frozen=True)
class TensorCore:
    config: cutlass.Constexpr[Sm100Config]
    a: cute.Tensor  # matrix descriptors. In a pair, each names the same place in both CTAs.
    b: cute.Tensor
    acc: cute.Tensor
    scales: tuple[ScaleCopy, ...]  # A's and B's microscales, or none

    @staticmethod
    def create(
        config: Sm100Config,
        smem_a: cute.Tensor,
        smem_b: cute.Tensor,
        smem_scales: tuple[cute.Tensor, ...],
        tmem_base: cute.Pointer,
    ) -> "TensorCore":
        require_affine("a", smem_a)
        require_affine("b", smem_b)
        mma = make_mma(config)
        a = mma.make_fragment_A(by_instruction(config, as_values(config.a_ring, smem_a)))
        b = mma.make_fragment_B(by_instruction(config, as_values(config.b_ring, smem_b)))
        scales = (ScaleCopy.create(config, mma, *x, tmem_base) for x in enumerate(smem_scales))
        return TensorCore(config, a, b, accumulators(config, tmem_base), tuple(scales))

    def multiply(self, stage: Int32, slot: Int32, col: Int32, accumulate: Boolean) -> None:
        """Start one stage's MMAs for a tile in column `col`.

        Call with a whole warp: each instruction elects its own lane.
        """
        mma, acc = make_mma(self.config), self.acc[None, None, None, slot]
        for scales in self.scales:
            scales.start(stage)
        for k in range(cute.size(self.a, [2])):
            mma.set(tcgen05.Field.ACCUMULATE, accumulate if k == 0 else True)
            if self.scales:
                first_row = col * self.config.tiling.tile_n & SCALE_TILE_ROWS - 1
                mma.set(tcgen05.Field.SFA, self.scales[0].address(k))
                mma.set(tcgen05.Field.SFB, self.scales[1].address(k, first_row))
            cute.gemm(mma, acc, self.a[None, None, k, stage], self.b[None, None, k, stage], acc)
