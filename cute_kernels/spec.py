"""What a CuTe kernel is compiled for and what it is told at launch. Free of the DSL.

Kernels see A as (M, K), B as (N, K) and the output as (M, N), each followed by an inner and an
outer batch mode.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

FP8_TYPES = "float8_e4m3fn", "float8_e5m2"
FP4 = "float4_e2m1fn"  # outside the tensor cores, an element is a byte of two values along K
ELEMENT_BYTES = (
    dict.fromkeys((*FP8_TYPES, FP4, "float8_e8m0fnu", "int8", "bool"), 1)
    | dict.fromkeys(("float16", "bfloat16"), 2)
    | dict.fromkeys(("float32", "tfloat32", "int32"), 4)
    | {"int64": 8}
)
SCALE_BLOCK = 128  # of K, and of the rows that may share a scale
# Swizzled microscales lie in tiles of 128 rows by 4 blocks of K, which TMA moves as int64 words.
SCALE_TILE_ROWS, SCALE_TILE_BLOCKS, SCALE_TILE_WORDS = 128, 4, 64
REDUCED_RUN = 16  # how many neighbours an epilogue reduces to one partial result

WARP_THREADS = 32
WARPGROUP_THREADS = 128
MBARRIER_BYTES = 8
MAX_TMA_BOX = 256
MAX_CLUSTER_CTAS = 8
SWIZZLE_ALIGNMENT = 1024  # the widest swizzle pattern repeats every 8 rows of 128 bytes

SplitMode = Literal["serial", "parallel", "cluster"]


class ConfigError(ValueError):
    """A kernel configuration that the hardware cannot run."""


def require(holds: bool, rule: str) -> None:
    """Raise `ConfigError(rule)` unless the rule holds."""
    if not holds:
        raise ConfigError(rule)


@dataclass(frozen=True)
class Term:
    """A matrix that the epilogue reads: one of its inputs or, if it is gated, half of one."""

    dtype: str
    input: int = 0
    half: int = 0
    is_scale: bool = False  # an empty group's may hold anything, and reads as zero
    # A bias is constant along one mode. Knowing that lets a thread load each value once.
    along_m: bool = True
    along_n: bool = True
    unit_stride: Literal["row", "col"] | None = None
    in_pairs: bool = False  # an even column and the next can be one aligned load
    suits_tma: bool = False  # and its rows are contiguous

    @property
    def is_vector(self) -> bool:
        return not (self.along_m and self.along_n)

    @property
    def per_register(self) -> int:
        """How many loaded values share one."""
        return 2 if self.in_pairs and ELEMENT_BYTES[self.dtype] == 2 else 1


class Store(NamedTuple):
    """A matrix that the epilogue writes: one of its outputs or, if it is gated, half of one."""

    output: int = 0
    half: int = 0
    step: int = 0
    # Those of the spec's `out_dtype` are staged in shared memory. Any other leaves from registers.
    dtype: str | None = None
    # The output holds a "sum" or an "amax" for each run, or the one value of each "block" of a row.
    reduction: str | None = None
    axis: Literal["m", "n"] | None = None


@dataclass(frozen=True)
class EpilogueSpec:
    """The program from accumulator to outputs, in float32. By default it changes nothing."""

    # Each is a primitive and the numbers of earlier steps, or "acc", "load", "scalar" or "constant"
    # and which half, term or scalar. A constant is given by its bits.
    steps: tuple[tuple[Any, ...], ...] = (("acc", 0),)
    terms: tuple[Term, ...] = ()
    stores: tuple[Store, ...] = (Store(),)
    inputs: int = 0
    scalars: int = 0
    instructions: int = 0  # for each result
    label: str = ""

    @property
    def outputs(self) -> int:
        return self.stores[-1].output + 1

    @property
    def staged(self) -> tuple[Store, ...]:
        return tuple(store for store in self.stores if store.dtype is None)

    @property
    def reduced_axes(self) -> set[str]:
        return {store.axis for store in self.stores if store.axis}

    @property
    def quantizes(self) -> bool:
        return any(op == "block_peak" for op, *_ in self.steps)

    @property
    def has_scales(self) -> bool:
        return any(term.is_scale for term in self.terms)

    @property
    def matrices(self) -> int:
        """How many it writes."""
        return sum(not store.reduction for store in self.stores)

    @property
    def arithmetic(self) -> int:
        """The instructions beyond the one that takes in each term, and the one for the scalars."""
        return max(self.instructions - len(self.terms) - bool(self.scalars), 0)


class BlockScales(NamedTuple):
    """Scales that change with every block of K. How many rows of each operand share one."""

    a_rows: int
    b_rows: int
    # For each operand, whether one block's scales for all rows are adjacent, and 16-byte aligned.
    are_packed: tuple[bool, bool] = False, False


class Microscales(NamedTuple):
    """Swizzled 8-bit scales that the tensor cores apply themselves."""

    dtype: str
    block: int  # how much of K shares one


class Weight(NamedTuple):
    """An A of int32 words, whose codes threads decode to B's dtype.

    Each 16 bytes of a row are eight 16-bit fields, and field `i` holds values `i`, `i + 8`, ...
    """

    bits: int
    kind: str  # "int", "uint" with zero points, "float8_e4m3fn" or FP4
    scale_dtype: str  # int32 holds a scale and then its zero point
    group: int  # how much of K shares a scale. 0 is all of it

    def __str__(self) -> str:
        return f"{self.kind}{self.bits if 'int' in self.kind else ''}_groups{self.group}"


@dataclass(frozen=True)
class GemmSpec:
    """What a kernel computes, however it is tiled."""

    dtype: str
    out_dtype: str
    a_k_major: bool = True
    b_k_major: bool = True
    out_n_major: bool = True
    tma_store: bool = True
    epilogue: EpilogueSpec = EpilogueSpec()
    split: SplitMode | None = None
    # Tensor cores truncate their sums. If set, they restart after this much K.
    promote_every: int | None = None
    # This mode has the gate's half and then the up's, and one result takes a sum from each.
    gated: Literal["m", "n"] | None = None
    row_sums: str | None = None  # also writes each row of A's "sum" or "sumsq"
    # K is blocks of one step for each part, and these pairs of A's and B's parts are multiplied.
    products: tuple[tuple[int, int], ...] = ()
    other_dtype: str | None = None  # B's, where the operands are two kinds of FP8
    block_scales: BlockScales | None = None
    # Offsets on the GPU cut this mode into groups, which the inner batch counts.
    ragged: Literal["m", "n", "k"] | None = None
    triangle: bool = False  # only the tiles that touch the lower triangle are computed
    microscales: Microscales | None = None
    weight: Weight | None = None
    gathers: bool = False  # an index names the operand's row for each place along a ragged M or N

    def __post_init__(self) -> None:
        if self.gated:
            k_major = self.a_k_major if self.gated == "m" else self.b_k_major
            require(k_major, "a gated operand must be K-major, so that its halves stack")
        require(
            self.split != "parallel" or self.splits_in_parallel,
            "a parallel split does not pair gate and up, nor reduce",
        )
        require(not (self.ragged and self.epilogue.reduced_axes), "a group may start within a run")
        require(
            self.row_sums is None or (ELEMENT_BYTES[self.dtype] == 2 and not self.products),
            f"ldmatrix reads whole 16-bit values of A for its {self.row_sums}",
        )
        require(
            not self.block_scales or self.promote_every == SCALE_BLOCK,
            f"block scales are applied in a promotion after every {SCALE_BLOCK} of K",
        )
        require(
            not self.gathers or (self.has_ragged_output and ELEMENT_BYTES[self.dtype] == 2),
            "only 16-bit rows along a ragged M or N are gathered",
        )
        if self.ragged:
            require(self.split is None, "the sizes of groups are unknown, so K cannot be split")
            require(not (self.products and self.ragged == "k"), "a group may end within a part")
            require(
                {"m": self.a_k_major, "n": self.b_k_major, "k": not self.block_scales}[self.ragged],
                "ragged rows must be K-major, and a ragged K can have no block scales",
            )

    def __str__(self) -> str:
        majors = "mk"[self.a_k_major] + "nk"[self.b_k_major] + "mn"[self.out_n_major]
        traits = (
            self.weight and f"{self.weight} by",
            self.dtype,
            self.other_dtype and f"by {self.other_dtype}",
            self.out_dtype != self.dtype and f"to {self.out_dtype}",
            f"major_{majors}",
            self.ragged and f"ragged_{self.ragged}",
            self.gathers and "gathered",
            self.block_scales and "block_scales{}x{}".format(*self.block_scales[:2]),
            self.block_scales and any(self.block_scales.are_packed) and "packed",
            self.microscales and "{}_scales1x{}".format(*self.microscales),
            self.epilogue.label,
            self.row_sums,
            self.products and "bf16x3",
            self.promote_every and "promoted",
            self.triangle and "triangle",
            not self.tma_store and "direct_store",
            self.split and f"{self.split}_split",
        )
        return " ".join(trait for trait in traits if trait)

    @property
    def b_dtype(self) -> str:
        return self.other_dtype or self.dtype

    @property
    def packing(self) -> int:
        """How many values along K one element of an operand holds."""
        return 2 if self.dtype == FP4 else 1

    @property
    def acc_dtype(self) -> str:
        return "int32" if self.dtype == "int8" else "float32"

    @property
    def sum_dtype(self) -> str:
        """Of a tile's finished sums. Promotion adds its runs in float32."""
        return "float32" if self.promote_every else self.acc_dtype

    @property
    def stored_dtype(self) -> str:
        """What the main kernel stores: a parallel split stores its accumulators as they are."""
        return self.sum_dtype if self.split == "parallel" else self.out_dtype

    @property
    def has_ragged_output(self) -> bool:
        """Whether the groups lie side by side in one output."""
        return self.ragged in ("m", "n")

    @property
    def gathered_mode(self) -> str | None:
        return self.ragged if self.gathers else None

    @property
    def halves(self) -> int:
        """How many accumulators make one result."""
        return 2 if self.gated else 1

    @property
    def splits_in_parallel(self) -> bool:
        """A thread of that split's second kernel has only a few neighbouring sums."""
        return not (self.gated or self.epilogue.reduced_axes or self.epilogue.quantizes)

    @property
    def stored_bytes(self) -> tuple[float, float]:
        """For each result: those that are staged, and those that leave from registers."""
        stores = [store for store in self.epilogue.stores if store.dtype]
        sharing = {None: 1, "block": SCALE_BLOCK}
        direct = (
            ELEMENT_BYTES[x.dtype or ""] / sharing.get(x.reduction, REDUCED_RUN) for x in stores
        )
        return len(self.epilogue.staged) * ELEMENT_BYTES[self.out_dtype], sum(direct)

    @property
    def first_input(self) -> int:
        """A launch's addresses are A's and B's, their block scales', and then the inputs'."""
        return 4 if self.block_scales or self.microscales else 2 + bool(self.weight)

    @property
    def first_output(self) -> int:
        """A row index and the offsets come before the outputs, and the row sums after them."""
        return self.first_input + self.epilogue.inputs + self.gathers + bool(self.ragged)

    @property
    def addresses(self) -> int:
        return self.first_output + self.epilogue.outputs + bool(self.row_sums)

    def with_split(self, split: SplitMode | None) -> "GemmSpec":
        """A parallel split's reduction stores thread by thread."""
        return replace(self, split=split, tma_store=self.tma_store and split != "parallel")

    def step_k(self, step_bytes: int) -> int:
        """How much of K is used up, on average, by a step that loads so many bytes of each row."""
        elements = step_bytes // ELEMENT_BYTES[self.dtype] * self.packing
        if not self.products:
            return elements
        return elements * len(set(self._parts(0))) // len(self.products)

    def operand_ring(self, mode: str, rows: int, step_bytes: int, depth: int) -> "TileRing":
        """The stages of A, for mode "m", or of B, for "n"."""
        dtype = self.dtype if mode == "m" else self.b_dtype
        k_major = self.a_k_major if mode == "m" else self.b_k_major
        halves, parts = 2 if self.gated == mode else 1, self._parts("mn".index(mode))
        cols = step_bytes // ELEMENT_BYTES[self.dtype]
        if self.weight and mode == "m":
            dtype, cols = "int32", cols * self.weight.bits // 32
        return TileRing(dtype, rows, cols, k_major, depth, halves, parts)

    def _parts(self, operand: int) -> tuple[int, ...]:
        return tuple(pair[operand] for pair in self.products)


@dataclass(frozen=True)
class TileRing:
    """`depth` equal tiles in shared memory: the stages of an operand, or the output's staging."""

    dtype: str
    rows: int
    cols: int
    row_major: bool
    depth: int
    halves: int = 1  # 2: each tile stacks rows of the gate on the same rows of the up
    parts: tuple[int, ...] = ()  # which of a block's tiles successive K steps load
    is_read_by_threads: bool = False  # and not by the tensor cores
    is_flat: bool = False  # TMA leaves each row as it lies in global memory

    @property
    def boxes(self) -> "TileRing":
        """The same memory as TMA sees it, with a slot for each half."""
        rows, depth = self.rows // self.halves, self.depth * self.halves
        return replace(self, rows=rows, depth=depth, halves=1)

    @property
    def tile_bytes(self) -> int:
        return self.rows * self.cols * ELEMENT_BYTES[self.dtype]

    @property
    def bytes(self) -> int:
        return self.tile_bytes * self.depth

    @property
    def swizzle_bytes(self) -> int:
        """The widest swizzle that tiles the contiguous mode. 16 bytes means none."""
        run = (self.cols if self.row_major else self.rows) * ELEMENT_BYTES[self.dtype]
        return min(run & -run, 128)


class Strides(NamedTuple):
    """In elements. A batch stride of 0 broadcasts."""

    row: int
    col: int
    inner: int
    outer: int


class Sizes(NamedTuple):
    m: int
    n: int
    k: int
    inner: int
    outer: int


class Partition(NamedTuple):
    """How tiles are dealt to workers. A worker is the CTAs of one multicast group.

    Whole tiles are dealt out in turn. Under split-K, every slice of every tile has its own worker.
    """

    workers: int
    swizzle: int  # the size of a swizzle group: tile rows that are walked together
    slices: int = 1
    cut_steps: int = 1  # a slice starts on a multiple of this many K steps


def folded_grid(rows: int, tile_m: int, tile_n: int) -> tuple[int, int]:
    """The rows and columns of a rectangle that holds the tiles of a lower triangle.

    Each of its rows joins a long row of the triangle's tiles and a short one. Square tiles fill it
    exactly, and others leave at most one place of a row spare.
    """
    overhang = 2 * (tile_n - math.gcd(tile_m, tile_n))  # of the two tiles on the diagonal
    return (rows + 1) // 2, ((rows | 1) * tile_m + overhang) // tile_n


class Geometry(NamedTuple):
    """Every integer of a launch. None of them is compiled in."""

    sizes: Sizes
    partition: Partition
    partials: Strides  # of a parallel split; slices follow one another along the outer batch
    # The `Strides` for each address. Block scales are (rows, blocks of K), as the operands are.
    strides: tuple  # type: ignore[type-arg]  # the DSL takes its length from the example


class KernelConfig(Protocol):
    """What the shared parts ask of an architecture's config."""

    module: ClassVar[str]  # holds the kernel's `launch`

    @property
    def spec(self) -> GemmSpec: ...

    @property
    def worker_tile(self) -> tuple[int, int, int]:
        """The (M, N, K) block that one worker multiplies in one step."""

    @property
    def semaphores(self) -> int:
        """How many warps hold a worker's tile. A serial split has a flag for each."""
