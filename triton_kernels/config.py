"""What a Triton kernel is compiled for and what it is told at launch. Free of Triton."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

from .target import Target

ELEMENT_BYTES = {
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "int8", "uint8", "bool"), 1),
    **dict.fromkeys(("float4_e2m1fn_x2", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("float16", "bfloat16"), 2),
    **dict.fromkeys(("float32", "int32"), 4),
    "int64": 8,
}
PART_SCALE = 2.0**23  # makes the parts of every float32 value normal numbers, subnormals' too
FLAG_LINES = 32  # the rows of A, or columns of B, that share a flag of `bf16x3.split`
DECODED_STEP = 32  # a whole block of scales, and a whole run of a weight's codes
WEIGHT_ROWS = 8  # the fewest of a tile. Beside a weight, they are an instruction's columns
REDUCED_RUN = 16  # how many neighbours an epilogue reduces to one partial result
QUANTIZED_BLOCK = 128  # how many columns of FP8 results share a scale


@dataclass(frozen=True)
class Access:
    """What the compiler may assume about a matrix, which decides how wide its accesses are."""

    dtype: str
    unit_stride: Literal["row", "col"] | None = None
    vector: int = 1  # elements that divide the address and every other stride
    whole_vectors: bool = False  # they also divide the contiguous extent
    along: str = "mn"  # an epilogue's input may vary along just one mode, as a bias does


@dataclass(frozen=True)
class EpilogueConfig:
    """An epilogue's program, and the matrices that it reads and writes."""

    outputs: tuple[Access, ...]
    inputs: tuple[Access, ...] = ()
    scalars: int = 0
    # Each is a primitive and the numbers of earlier steps, or "acc", "load", "scalar" or "constant"
    # and which one. A constant is given by its bits.
    steps: tuple[tuple[Any, ...], ...] = (("acc", 0),)
    loads: tuple[tuple[int, int, bool], ...] = ()  # (input, half, whether it is a scale)
    # (output, half, step, reduction, axis). A reduction's output holds a result for each run,
    # and that of "block" one for each block of columns.
    stores: tuple[tuple[int, int, int, str | None, str | None], ...] = ((0, 0, 0, None, None),)
    gated: bool = False  # b holds gate columns and then up columns
    label: str = ""

    @property
    def reduces(self) -> bool:
        return any(axis for *_, axis in self.stores)

    @property
    def quantizes(self) -> bool:
        return any(op == "block_peak" for op, *_ in self.steps)


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int
    bf16x3: bool = False  # float32 values are split into three bfloat16 parts, in registers
    symmetric: bool = False  # those are summed in an order that treats A and B alike
    tma: bool = False  # the operands are loaded through tensor descriptors
    persistent: bool = False  # one program for each SM takes the tiles in turn

    def __post_init__(self) -> None:
        for name, least in ("tile_m", WEIGHT_ROWS), ("tile_n", 16), ("tile_k", 16):
            extent = getattr(self, name)
            if extent < least or extent & (extent - 1):
                raise ValueError(f"{name} must be a power of two of at least {least}, not {extent}")

    def __str__(self) -> str:
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k} warps{self.warps} stages{self.stages}"
        traits = "bf16x3", "symmetric", "tma", "persistent"
        return " ".join([tile, *(name for name in traits if getattr(self, name))])

    @property
    def T(self) -> "Tiling":
        return replace(self, tile_m=self.tile_n, tile_n=self.tile_m)

    @property
    def area(self) -> int:
        return self.tile_m * self.tile_n

    @property
    def fills_warpgroups(self) -> bool:
        """Whether Triton uses WGMMA or tcgen05 where the GPU has them, and not `mma.sync`."""
        return self.tile_m >= 64 and self.warps >= 4

    def smem_bytes(self, element_bytes: int) -> int:
        """Every stage of both operands."""
        return (self.tile_m + self.tile_n) * self.tile_k * element_bytes * self.stages


@dataclass(frozen=True)
class BlockScales:
    """Which elements of 8-bit operands share a float32 scale."""

    block: int  # of K
    a_rows: int
    b_cols: int

    def __str__(self) -> str:
        return f"scales{self.a_rows}x{self.b_cols}x{self.block}"


@dataclass(frozen=True)
class Microscales:
    """The 8-bit scales of operands that registers decode to bfloat16."""

    block: int  # of K
    dtype: str
    swizzled: bool

    def __str__(self) -> str:
        return f"scales{self.block} {self.dtype}{' swizzled' * self.swizzled}"


class Weight(NamedTuple):
    """A packed weight, which registers decode to the activations' dtype."""

    bits: int
    kind: str  # "int", "uint" with zero points, "float8_e4m3fn" or "float4_e2m1fn"
    scale_dtype: str  # int32 holds a scale and then its zero point
    group: int  # how much of K shares a scale. 0 is all of it

    def constant(self, target: Target) -> tuple[Any, ...]:
        """As a kernel is told it."""
        return "weight", *self, target.has_paired_fma

    def __str__(self) -> str:
        return f"{self.kind}{self.bits if 'int' in self.kind else ''} groups{self.group}"


@dataclass(frozen=True)
class GemmConfig:
    module: ClassVar[str] = "launch"

    tiling: Tiling
    a: Access
    b: Access
    epilogue: EpilogueConfig
    row_sums: str | None = None  # "sum" or "sumsq" of each row of a
    tf32: Literal["round", "rounded"] | None = None  # whether the kernel has to round
    part_block: int | None = None  # the operands are from `bf16x3.split`, in blocks of this K
    fallback: bool = False  # redoes only the tiles that a product in parts could not compute
    masks_last_step: bool = True  # some tile of the last K step reaches outside an operand
    wide_offsets: bool = False  # some offset needs 64 bits
    split: Literal["serial", "parallel"] | None = None
    promote_every: int | None = None  # how much K the tensor cores sum at a stretch
    block_scales: BlockScales | None = None
    decodes: bool = False  # FP8 becomes float16 in registers
    ragged: Literal["m", "k"] | None = None  # the mode that offsets cut into groups
    gathers: bool = False  # an index names the row of `a` for each place along a ragged M
    triangle: bool = False  # leaves out the tiles that lie wholly above the diagonal
    registers: int | None = None  # the most that a thread may use
    general: bool = False  # is told at launch where K is cut and promoted
    microscales: Microscales | None = None
    weight: Weight | None = None  # `b` is its codes

    def __post_init__(self) -> None:
        block = self.block_scales and self.block_scales.block
        if block and block % self.tiling.tile_k:
            raise ValueError(f"tile_k must divide the scales' {block}, not {self.tiling.tile_k}")
        if (self.microscales or self.weight) and self.tiling.tile_k < DECODED_STEP:
            raise ValueError(f"tile_k must be at least {DECODED_STEP}, not {self.tiling.tile_k}")
        if self.tiling.tile_m == WEIGHT_ROWS and not self.weight:
            raise ValueError(f"only a packed weight's tile may have {WEIGHT_ROWS} rows")
        if self.row_sums and self.tiling.tile_k < 32:
            raise ValueError(f"row sums need a tile_k of at least 32, not {self.tiling.tile_k}")
        if self.tiling.bf16x3 and (self.b.dtype != "float32" or self.tf32 or self.row_sums):
            raise ValueError("bf16x3 is for full float32, without row sums")
        if self.epilogue.reduces and not holds_runs(self.tiling, self.epilogue.gated):
            raise ValueError(f"a reduction needs {REDUCED_RUN} lines of results in {self.tiling}")
        if self.epilogue.quantizes and not holds_blocks(self.tiling, self.epilogue.gated):
            raise ValueError(f"scales need {QUANTIZED_BLOCK} columns of results in {self.tiling}")
        if (self.epilogue.reduces or self.epilogue.quantizes) and self.split == "parallel":
            raise ValueError("a parallel split's second kernel holds no whole runs to reduce")
        if self.ragged and self.split:
            raise ValueError(f"a grouped product is not split, and split is {self.split!r}")
        if self.tiling.tma and (self.epilogue.gated or self.ragged == "k" or self.row_sums):
            raise ValueError("TMA loads no gated pairs, groups of K or rows to be summed")
        if self.gathers and (self.ragged != "m" or self.tiling.tma or self.block_scales):
            raise ValueError("rows are gathered through pointers, for groups of M without scales")
        is_converted = self.decodes or self.microscales or self.weight or self.tiling.bf16x3
        if self.tiling.tma and (is_converted or self.part_block):
            raise ValueError("TMA loads only operands that the tensor cores take as they are")
        is_plain = not (self.split or self.ragged or self.triangle or self.promote_every)
        is_plain &= self.tiling.tma and ELEMENT_BYTES[self.a.dtype] == 2
        if self.tiling.persistent and not is_plain:
            raise ValueError("a persistent kernel loads 16-bit values by TMA, and sums all of K")

    @property
    def out(self) -> Access:
        return self.epilogue.outputs[0]

    @property
    def promotes_steps(self) -> bool:
        """Whether FP8 sums move to float32 after every step."""
        is_fp8 = self.a.dtype.startswith("float8") and not self.microscales
        return self.promote_every is not None and is_fp8

    @property
    def has_any_run(self) -> bool:
        """Whether the length of a run is a launch's to give, as a long K would shorten it."""
        return self.general and ELEMENT_BYTES[self.a.dtype] > 1

    @property
    def sum_dtype(self) -> str:
        return "int32" if self.a.dtype == "int8" and self.promote_every is None else "float32"

    def __str__(self) -> str:
        traits = (
            self.a.dtype != self.b.dtype and f"{self.a.dtype} by",
            "tf32" if self.tf32 else str(self.weight or self.b.dtype),
            self.tf32 == "rounded" and "rounded",
            self.out.dtype != self.b.dtype and f"to {self.out.dtype}",
            str(self.tiling),
            f"vectors{self.a.vector}x{self.b.vector}x{self.out.vector}",
            self.ragged and f"ragged_{self.ragged}",
            self.gathers and "gathered",
            self.decodes and "decoded",
            self.block_scales and str(self.block_scales),
            self.microscales and str(self.microscales),
            self.epilogue.label,
            self.row_sums,
            self.part_block and "bf16x3",
            self.fallback and "fallback",
            self.promote_every and "promoted",
            self.triangle and "triangle",
            self.general and "general",
            self.wide_offsets and "int64",
            self.split and f"{self.split}_split",
        )
        return " ".join(trait for trait in traits if trait)


def holds_runs(tiling: Tiling, gated: bool) -> bool:
    return min(tiling.tile_m, tiling.tile_n // (1 + gated)) >= REDUCED_RUN


def holds_blocks(tiling: Tiling, gated: bool) -> bool:
    return tiling.tile_n // (1 + gated) >= QUANTIZED_BLOCK


@dataclass(frozen=True)
class PointwiseConfig:
    """An epilogue that reads no product."""

    module: ClassVar[str] = "launch"

    tiling: Tiling
    epilogue: EpilogueConfig
    wide_offsets: bool = False

    def __str__(self) -> str:
        return f"pointwise {self.epilogue.label}"


@dataclass(frozen=True)
class ReduceConfig:
    """From a matrix of partial results to the sum or the maximum of each row."""

    module: ClassVar[str] = "launch"

    reduction: str
    unit_stride: Literal["row", "col"]

    def __str__(self) -> str:
        return f"{self.reduction} of partial results"


@dataclass(frozen=True)
class Parts:
    """How a copy cuts float32 values into bfloat16 parts."""

    block: tuple[int, int]  # the rows and columns that it pads to
    own_rows: bool  # the parts are neighbouring rows, and not neighbouring blocks of columns
    limit: float | None  # of the magnitudes that raise no flag, if there are flags


@dataclass(frozen=True)
class CopyConfig:
    """A copy into rows that start on 16-byte boundaries or, to join parts, back from them."""

    module: ClassVar[str] = "launch"

    source: Access
    long_rows: bool  # the source's rows are contiguous, and long enough to copy a few at a time
    wide_offsets: bool = False
    action: Literal["copy", "round", "split", "join"] = "copy"
    parts: Parts | None = None  # for "split"
    in_words: bool = False  # the source has lines of bytes, which move four at a time

    def __str__(self) -> str:
        width = "words" if self.in_words else f"vectors{self.source.vector}"
        return f"{self.action} {self.source.dtype} {width}"


@dataclass(frozen=True)
class SwizzleConfig:
    """A copy of microscales into swizzled tiles."""

    module: ClassVar[str] = "launch"

    unit_stride: Literal["row", "col"] | None
    is_swizzled: bool  # the source
    ragged: bool

    def __str__(self) -> str:
        source = "swizzled" if self.is_swizzled else f"unit_{self.unit_stride}"
        return f"swizzle of {source} scales{' in groups' * self.ragged}"


@dataclass(frozen=True)
class MirrorConfig:
    """A copy of the lower triangle onto the upper."""

    module: ClassVar[str] = "launch"

    out: Access
    wide_offsets: bool = False

    def __str__(self) -> str:
        return f"mirror {self.out.dtype} vectors{self.out.vector}"


class Strides(NamedTuple):
    """In elements. A stride of 0 broadcasts."""

    row: int
    col: int
    inner: int
    outer: int


class Geometry(NamedTuple):
    """Every integer of a GEMM launch. A is (M, K), B is (K, N). None of them is compiled in."""

    m: int
    n: int  # of the output
    k: int  # of one part, for operands in parts
    inner: int  # the size of the inner batch
    slices: int
    cut_steps: int  # slices start on multiples of this many K steps
    run_steps: int  # how many K steps the tensor cores sum at a stretch
    tiles: int
    strides: tuple[tuple[int, ...], ...]  # a `Strides` for each address
    outer: int = 1  # the size of the outer batch, which only a tensor descriptor needs
    sm_count: int = 1  # which only a persistent kernel needs
