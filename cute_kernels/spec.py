"""What a CuTe kernel is compiled for and what it is told at launch. Free of the DSL.

Kernels see A as (M, K), B as (N, K) and the output as (M, N), each followed by an inner and an
outer batch mode.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol

ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "tfloat32": 4}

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
class EpilogueSpec:
    """The float32 arithmetic between accumulator and output: alpha * acc + beta * addend."""

    scaled: bool = False
    addend_dtype: str | None = None
    # A bias is constant along one mode. Knowing that lets a thread load each value once.
    addend_along_m: bool = True
    addend_along_n: bool = True
    addend_unit_stride: Literal["row", "col"] | None = None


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

    def __str__(self) -> str:
        majors = "mk"[self.a_k_major] + "nk"[self.b_k_major] + "mn"[self.out_n_major]
        traits = (
            self.dtype,
            self.out_dtype != self.dtype and f"to {self.out_dtype}",
            f"major_{majors}",
            self.epilogue.scaled and "scaled",
            self.epilogue.addend_dtype and "addend",
            self.promote_every and "promoted",
            not self.tma_store and "direct_store",
            self.split and f"{self.split}_split",
        )
        return " ".join(trait for trait in traits if trait)

    @property
    def stored_dtype(self) -> str:
        """What the main kernel stores: a parallel split stores float32 partials."""
        return "float32" if self.split == "parallel" else self.out_dtype


@dataclass(frozen=True)
class TileRing:
    """`depth` equal tiles in shared memory: the stages of an operand, or the output's staging."""

    dtype: str
    rows: int
    cols: int
    row_major: bool
    depth: int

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

    The first `whole_tiles` are dealt out in turn. The others are cut along K, so that every
    `share_workers` workers get equal parts of `share_tiles` tiles. That is split-K when
    `share_tiles` is 1, and stream-K when `share_workers` is every worker.
    """

    workers: int
    band: int  # tile rows that are walked together
    whole_tiles: int
    share_tiles: int = 0
    share_workers: int = 1


class Geometry(NamedTuple):
    """Every integer of a launch. None of them is compiled in."""

    sizes: Sizes
    a: Strides
    b: Strides
    out: Strides
    addend: Strides
    partials: Strides  # of a parallel split; slices follow one another along the outer batch
    partition: Partition


class KernelConfig(Protocol):
    """What the shared parts ask of an architecture's config."""

    module: ClassVar[str]  # holds the kernel's `launch`

    @property
    def spec(self) -> GemmSpec: ...

    @property
    def worker_tile(self) -> tuple[int, int, int]:
        """The (M, N, K) block that one worker multiplies in one step."""

    @property
    def relay_warps(self) -> int:
        """How many warps hold a worker's tile. A serial split has a flag for each."""
