"""The tcgen05 instruction, and its views of shared and tensor memory."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers

from ..call import DTYPES
from ..load.tma import require_affine
from .config import ACC_STAGES, Sm100Config


def cta_group(config: Sm100Config) -> tcgen05.CtaGroup:
    return tcgen05.CtaGroup.TWO if config.ctas > 1 else tcgen05.CtaGroup.ONE


def make_mma(config: Sm100Config) -> cute.TiledMma:
    """One instruction covers the whole tile, for 32 bytes of K."""
    spec = config.spec
    a, b = DTYPES[spec.dtype], DTYPES[spec.b_dtype]
    a_major, b_major = (
        OperandMajorMode.K if k_major else OperandMajorMode.MN
        for k_major in (spec.a_k_major, spec.b_k_major)
    )
    return blackwell_helpers.make_trivial_tiled_mma(
        a, b, a_major, b_major, DTYPES[spec.acc_dtype], cta_group(config), config.worker_tile[:2]
    )


def accumulators(config: Sm100Config, tmem_base: cute.Pointer) -> cute.Tensor:
    """This CTA's accumulators, as ((row, column), 1, 1, slot)."""
    mma = make_mma(config)
    shape = cute.append(mma.partition_shape_C(config.worker_tile[:2]), ACC_STAGES)
    first = cute.recast_ptr(tmem_base, dtype=DTYPES[config.spec.acc_dtype])
    return cute.make_tensor(first, mma.make_fragment_C(shape).layout)


def by_instruction(config: Sm100Config, ring: cute.Tensor) -> cute.Tensor:
    """An operand's ring as ((row, K), 1, instruction, stage)."""
    instruction_k = cute.size(make_mma(config).shape_mnk, [2])
    return cute.tiled_divide(ring, (cute.size(ring, [0]), instruction_k))


@dataclass(frozen=True)
class TensorCore:
    config: cutlass.Constexpr[Sm100Config]
    a: cute.Tensor  # matrix descriptors. In a pair, each names the same place in both CTAs.
    b: cute.Tensor
    acc: cute.Tensor

    @staticmethod
    def create(
        config: Sm100Config, smem_a: cute.Tensor, smem_b: cute.Tensor, acc: cute.Tensor
    ) -> "TensorCore":
        require_affine("a", smem_a)
        require_affine("b", smem_b)
        mma = make_mma(config)
        a = mma.make_fragment_A(by_instruction(config, smem_a))
        b = mma.make_fragment_B(by_instruction(config, smem_b))
        return TensorCore(config, a, b, acc)

    def multiply(self, stage: Int32, slot: Int32, accumulate: Boolean) -> None:
        """Start one stage's MMAs. Call with a whole warp: each one elects its own lane."""
        mma, acc = make_mma(self.config), self.acc[None, None, None, slot]
        for k in range(cute.size(self.a, [2])):
            mma.set(tcgen05.Field.ACCUMULATE, accumulate if k == 0 else True)
            cute.gemm(mma, acc, self.a[None, None, k, stage], self.b[None, None, k, stage], acc)
