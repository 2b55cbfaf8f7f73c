"""One stage's WGMMAs, with both operands in shared memory."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ..call import DTYPES
from ..spec import SWIZZLE_ALIGNMENT, GemmSpec
from .config import WGMMA_M, Sm90Config

INSTRUCTION_BYTES = 32  # of K
SWIZZLE_BYTES = 128
# A matrix descriptor counts in 16 bytes. From bit 0: the address; from 16: an offset that this
# swizzle ignores; from 32: the step between groups of 8 rows; from 62: the swizzle.
DESCRIPTOR_UNIT = 16
DESCRIPTOR_ADDRESS_MASK = 0x3FFF
K_MAJOR_DESCRIPTOR = 1 << 16 | SWIZZLE_ALIGNMENT // DESCRIPTOR_UNIT << 32 | 1 << 62


def make_wgmma(spec: GemmSpec, n: int) -> cute.TiledMma:
    """The 64 x n x 16 instruction. TF32's lays out its accumulators in the same way."""
    a_major, b_major = (
        OperandMajorMode.K if k_major else OperandMajorMode.MN
        for k_major in (spec.a_k_major, spec.b_k_major)
    )
    dtype = cutlass.BFloat16 if spec.dtype == "tfloat32" else DTYPES[spec.dtype]
    shape, source = (WGMMA_M, n, INSTRUCTION_BYTES // 2), warpgroup.OperandSource.SMEM
    op = warpgroup.MmaF16BF16Op(dtype, Float32, shape, source, a_major, b_major)
    return cute.make_tiled_mma(cute.make_mma_atom(op))


@dataclass(frozen=True)
class HalfWgmma:
    config: cutlass.Constexpr[Sm90Config]
    a: cute.Tensor  # matrix descriptors: (instruction, 64-row slab, K step, stage)
    b: cute.Tensor

    @staticmethod
    def create(config: Sm90Config, my_rows: cute.Tensor, smem_b: cute.Tensor) -> "HalfWgmma":
        wgmma = make_wgmma(config.spec, config.tiling.tile_n)
        view = wgmma.get_slice(0)  # every thread of a warpgroup holds the same descriptors
        a, b = view.partition_A(my_rows), view.partition_B(smem_b)
        return HalfWgmma(config, wgmma.make_fragment_A(a), wgmma.make_fragment_B(b))

    def issue(self, acc: cute.Tensor, stage: Int32, accumulate: Boolean) -> None:
        wgmma = make_wgmma(self.config.spec, self.config.tiling.tile_n)
        for k in range(cute.size(self.a, [2])):
            wgmma.set(warpgroup.Field.ACCUMULATE, accumulate if k == 0 else True)
            cute.gemm(wgmma, acc, self.a[None, None, k, stage], self.b[None, None, k, stage], acc)


@dataclass(frozen=True)
class Tf32Wgmma:
    """In inline PTX, as the DSL has no such operation. TMA has already rounded the operands."""

    config: cutlass.Constexpr[Sm90Config]
    a: Int64  # matrix descriptors of the first stage
    b: Int64

    @staticmethod
    def create(config: Sm90Config, my_rows: cute.Tensor, smem_b: cute.Tensor) -> "Tf32Wgmma":
        return Tf32Wgmma(config, _descriptor(my_rows), _descriptor(smem_b))

    def issue(self, acc: cute.Tensor, stage: Int32, accumulate: Boolean) -> None:
        a = self.a + Int64(stage * (self.config.a_ring.tile_bytes // DESCRIPTOR_UNIT))
        b = self.b + Int64(stage * (self.config.b_ring.tile_bytes // DESCRIPTOR_UNIT))
        for k_bytes in range(0, SWIZZLE_BYTES, INSTRUCTION_BYTES):
            for slab in range(cute.size(acc, [1])):
                _tf32_wgmma(
                    acc[None, slab, 0],
                    a + (slab * WGMMA_M * SWIZZLE_BYTES + k_bytes) // DESCRIPTOR_UNIT,
                    b + k_bytes // DESCRIPTOR_UNIT,
                    Boolean(accumulate if k_bytes == 0 else True),
                )


def _descriptor(tile: cute.Tensor) -> Int64:
    address = Int32(tile.iterator.toint()) // DESCRIPTOR_UNIT & DESCRIPTOR_ADDRESS_MASK
    return Int64(address) | K_MAJOR_DESCRIPTOR


def _tf32_wgmma(acc: cute.Tensor, a: Int64, b: Int64, accumulate: Boolean) -> None:
    count = cute.size(acc)
    registers, inputs = ", ".join(f"${i}" for i in range(count)), 2 * count
    shape = f"m{WGMMA_M}n{2 * count}k{INSTRUCTION_BYTES // 4}"
    sums = llvm.inline_asm(
        llvm.StructType.get_literal([Float32.mlir_type] * count),
        [value.ir_value() for value in (*(acc[i] for i in range(count)), a, b, accumulate)],
        f"wgmma.mma_async.sync.aligned.{shape}.f32.tf32.tf32 "
        f"{{{registers}}}, ${inputs}, ${inputs + 1}, ${inputs + 2}, 1, 1;",
        ",".join([*["=f"] * count, *map(str, range(count)), "l", "l", "b"]),
        has_side_effects=True,
    )
    for i in range(count):
        acc[i] = Float32(llvm.extractvalue(Float32.mlir_type, sums, [i]))
