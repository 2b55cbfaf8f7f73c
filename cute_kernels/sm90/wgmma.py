"""One stage's WGMMAs."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ..call import DTYPES
from ..spec import ELEMENT_BYTES, SWIZZLE_ALIGNMENT, WARPGROUP_THREADS, GemmSpec
from .config import Sm90Config
from .tiling import WGMMA_M
from .transposed import TransposedFragments
from .weights import WeightFragments

INSTRUCTION_BYTES = 32  # of K
SWIZZLE_BYTES = 128
PTX_TYPES = {"tfloat32": "tf32", "bfloat16": "bf16", "float16": "f16"}
# A matrix descriptor counts in 16 bytes. From bit 0: the address; from 16: an offset that this
# swizzle ignores; from 32: the step between groups of 8 rows; from 62: the swizzle.
DESCRIPTOR_UNIT = 16
DESCRIPTOR_ADDRESS_MASK = 0x3FFF
K_MAJOR_DESCRIPTOR = 1 << 16 | SWIZZLE_ALIGNMENT // DESCRIPTOR_UNIT << 32 | 1 << 62


class Product(NamedTuple):
    """Which part of which stages to multiply."""

    a_stage: Int32
    b_stage: Int32
    part: int = 0  # of the warpgroup's rows, if the accumulators hold only some
    k_bytes: range | None = None  # None: the whole step


def fragment_layout(n: int) -> cute.TiledMma:
    """An instruction that is never issued. Every 64 x n one has its layout of accumulators."""
    return _make_wgmma(GemmSpec("bfloat16", "bfloat16"), n)


def fragment_places(rows: int, cols: int) -> cute.Tensor:
    """The (row, column) of each of this thread's accumulators, in a warpgroup's block."""
    mine = fragment_layout(cols).get_slice(cute.arch.thread_idx()[0] % WARPGROUP_THREADS)
    return mine.partition_C(cute.make_identity_tensor((rows, cols)))


def _make_wgmma(spec: GemmSpec, n: int) -> cute.TiledMma:
    a, b, acc = DTYPES[spec.dtype], DTYPES[spec.b_dtype], DTYPES[spec.acc_dtype]
    a_major, b_major = (
        OperandMajorMode.K if k_major else OperandMajorMode.MN
        for k_major in (spec.a_k_major, spec.b_k_major)
    )
    shape = WGMMA_M, n, INSTRUCTION_BYTES // ELEMENT_BYTES[spec.dtype]
    rest = acc, shape, warpgroup.OperandSource.SMEM, a_major, b_major
    if a.width == 16:
        op = warpgroup.MmaF16BF16Op(a, *rest)
    else:
        op = (warpgroup.MmaI8Op if spec.dtype == "int8" else warpgroup.MmaF8Op)(a, b, *rest)
    return cute.make_tiled_mma(cute.make_mma_atom(op))


def _instructions(config: Sm90Config, product: Product) -> range:
    """The offset of each in a stage's rows, in bytes."""
    return (product.k_bytes or range(config.tiling.step_bytes))[::INSTRUCTION_BYTES]


@dataclass(frozen=True)
class DslWgmma:
    """For operands of 8 and 16 bits."""

    config: cutlass.Constexpr[Sm90Config]
    a: cute.Tensor  # matrix descriptors: (instruction, 64-row slab, K step, stage)
    b: cute.Tensor

    @staticmethod
    def create(config: Sm90Config, my_rows: cute.Tensor, smem_b: cute.Tensor) -> "DslWgmma":
        wgmma = _make_wgmma(config.spec, config.tiling.tile_n)
        view = wgmma.get_slice(0)  # every thread of a warpgroup holds the same descriptors
        a, b = view.partition_A(my_rows), view.partition_B(smem_b)
        return DslWgmma(config, wgmma.make_fragment_A(a), wgmma.make_fragment_B(b))

    def issue(self, acc: cute.Tensor, product: Product, accumulate: Boolean | bool) -> None:
        wgmma = _make_wgmma(self.config.spec, self.config.tiling.tile_n)
        for i, k_bytes in enumerate(_instructions(self.config, product)):
            wgmma.set(warpgroup.Field.ACCUMULATE, accumulate if i == 0 else True)
            k = k_bytes // INSTRUCTION_BYTES
            a, b = self.a[None, None, k, product.a_stage], self.b[None, None, k, product.b_stage]
            a = cute.local_tile(a, (1, cute.size(acc, [1])), (0, product.part))
            cute.gemm(wgmma, acc, a, b, acc)


@dataclass(frozen=True)
class PtxWgmma:
    """In inline PTX: for TF32, which the DSL lacks, and for an A that threads put in registers."""

    config: cutlass.Constexpr[Sm90Config]
    a: "Int64 | TransposedFragments | WeightFragments"  # or the first stage's matrix descriptor
    b: Int64

    @staticmethod
    def create(config: Sm90Config, my_rows: cute.Tensor, smem_b: cute.Tensor) -> "PtxWgmma":
        """For TF32, whose operands TMA has already rounded."""
        a = TransposedFragments.create if config.has_a_in_registers else _descriptor
        return PtxWgmma(config, a(my_rows), _descriptor(smem_b))

    @staticmethod
    def of_weight(fragments: WeightFragments, smem_b: cute.Tensor) -> "PtxWgmma":
        return PtxWgmma(fragments.config, fragments, _descriptor(smem_b))

    def issue(self, acc: cute.Tensor, product: Product, accumulate: Boolean | bool) -> None:
        ring = self.config.b_ring
        b = self.b + Int64(product.b_stage * (ring.tile_bytes // DESCRIPTOR_UNIT))
        for i, k_bytes in enumerate(_instructions(self.config, product)):
            lines, within = divmod(k_bytes, SWIZZLE_BYTES)
            for slab in range(cute.size(acc, [1])):
                _wgmma(
                    ring.dtype,
                    acc[None, slab, 0],
                    self._a(product.a_stage, product.part * cute.size(acc, [1]) + slab, k_bytes),
                    b + (lines * ring.rows * SWIZZLE_BYTES + within) // DESCRIPTOR_UNIT,
                    Boolean(accumulate if i == 0 else True),
                )

    def _a(self, stage: Int32, slab: int, k_bytes: int) -> list[Int64] | list[Int32]:
        if isinstance(self.a, TransposedFragments | WeightFragments):
            return self.a.fragment(slab, k_bytes // INSTRUCTION_BYTES)
        stage_start = self.a + Int64(stage * (self.config.a_ring.tile_bytes // DESCRIPTOR_UNIT))
        return [stage_start + (slab * WGMMA_M * SWIZZLE_BYTES + k_bytes) // DESCRIPTOR_UNIT]


def _descriptor(tile: cute.Tensor) -> Int64:
    address = Int32(tile.iterator.toint()) // DESCRIPTOR_UNIT & DESCRIPTOR_ADDRESS_MASK
    return Int64(address) | K_MAJOR_DESCRIPTOR


def _wgmma(
    dtype: str, acc: cute.Tensor, a: list[Int64] | list[Int32], b: Int64, accumulate: Boolean
) -> None:
    """`a` is a matrix descriptor, or a fragment's four registers."""
    count = cute.size(acc)
    registers = ", ".join(f"${i}" for i in range(count))
    *of_a, of_b, of_accumulate = (f"${2 * count + i}" for i in range(len(a) + 2))
    a_operand, a_kinds = (of_a[0], "l") if len(a) == 1 else (f"{{{', '.join(of_a)}}}", "rrrr")
    shape = f"m{WGMMA_M}n{2 * count}k{INSTRUCTION_BYTES // ELEMENT_BYTES[dtype]}"
    kind, b_is_transposed = PTX_TYPES[dtype], ", 0" * (ELEMENT_BYTES[dtype] == 2)
    sums = llvm.inline_asm(
        llvm.StructType.get_literal([Float32.mlir_type] * count),
        [value.ir_value() for value in (*(acc[i] for i in range(count)), *a, b, accumulate)],
        f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} "
        f"{{{registers}}}, {a_operand}, {of_b}, {of_accumulate}, 1, 1{b_is_transposed};",
        ",".join([*["=f"] * count, *map(str, range(count)), *a_kinds, "l", "b"]),
        has_side_effects=True,
    )
    for i in range(count):
        acc[i] = Float32(llvm.extractvalue(Float32.mlir_type, sums, [i]))
