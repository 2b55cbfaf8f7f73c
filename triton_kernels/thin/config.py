"""What a thin kernel is compiled for and what it is told at launch. Free of Triton."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..config import Access, EpilogueConfig


@dataclass(frozen=True)
class FmaTiling:
    """A thread sums a tile in its registers, alone or as one of `lanes` that share out K."""

    tile_m: int
    tile_n: int
    depth: int  # how much of K one thread takes in a step
    lanes: int
    threads: int  # of a block
    lanes_adjacent: bool = True  # neighbouring threads share a tile, and not a place along K
    # How many of a thread's rows, columns and places along K are neighbours.
    vector_m: int = 1
    vector_n: int = 1
    vector_k: int = 1

    @property
    def tile_k(self) -> int:
        return self.depth * self.lanes

    @property
    def tiles_per_block(self) -> int:
        return self.threads // self.lanes

    @property
    def registers(self) -> int:
        """Of a thread. Left to guess, ptxas saves registers by waiting between a step's loads."""
        if self.tile_m * self.tile_n <= 4:
            return 64
        # Across K each load keeps an address of its own. An SM holds three such small blocks.
        return 128 if self.lanes_adjacent or self.threads > 128 else 168

    def __str__(self) -> str:
        lanes = f"{'lanes' if self.lanes_adjacent else 'layers'}{self.lanes}"
        return f"fma {self.tile_m}x{self.tile_n}x{self.depth} {lanes}"


@dataclass(frozen=True)
class MmaTiling:
    """A block sums one tile on the tensor cores, or each of its warps sums whole tiles."""

    tile_m: int
    tile_n: int
    tile_k: int
    tiles_per_block: int
    threads: int
    stages: int

    def __str__(self) -> str:
        return f"mma {self.tile_m}x{self.tile_n}x{self.tile_k} tiles{self.tiles_per_block}"


Tiling = FmaTiling | MmaTiling


@dataclass(frozen=True)
class ThinConfig:
    module: ClassVar[str] = "thin.launch"

    tiling: Tiling
    a: Access
    b: Access
    epilogue: EpilogueConfig  # of one output
    one_step: bool = False  # the tiling takes all of K at once
    split: bool = False  # slices of K write partial sums, which a second kernel adds
    promotes: bool = False  # the tensor cores' sums restart at every step
    wide_offsets: bool = False

    @property
    def out(self) -> Access:
        return self.epilogue.outputs[0]

    def __str__(self) -> str:
        traits = (
            self.a.dtype,
            self.out.dtype != self.a.dtype and f"to {self.out.dtype}",
            str(self.tiling),
            f"vectors{self.a.vector}x{self.b.vector}x{self.out.vector}",
            self.epilogue.label,
            self.one_step and "one_step",
            self.promotes and "promoted",
            self.wide_offsets and "int64",
            self.split and "parallel_split",
        )
        return " ".join(trait for trait in traits if trait)


class Geometry(NamedTuple):
    """Every integer of a launch. A is (M, K), B is (K, N). None of them is compiled in."""

    m: int
    n: int
    k: int
    inners: int  # the sizes of the two batch dimensions
    outers: int
    slices: int
    strides: tuple[tuple[int, ...], ...]  # of A, B, the epilogue's inputs and the output
