"""The Hopper kernel's compile-time choices."""

from dataclasses import dataclass
from functools import cached_property

from ..spec import WARPGROUP_THREADS

WGMMA_M = 64
WGMMA_N = range(8, 257, 8)
SMEM_PER_CTA = 227 * 1024
SCALE_LOADERS = 3  # the warps that the producer's warpgroup has to spare
ROW_LOADERS = 2  # of those, the ones that gather an operand's rows
# A weight is decoded so much of K at a time, and a consumer has registers for so many such pieces.
DECODED_K, DECODED_PIECES = 32, 2


@dataclass(frozen=True)
class Tiling:
    """The choices that trade one kind of shape against another."""

    tile_m: int
    tile_n: int
    tile_k: int = 64  # in 16-bit values
    consumers: int = 2
    pingpong: bool = False  # consumers take alternate tiles, instead of a slab of each
    cluster_m: int = 1
    cluster_n: int = 1
    stages: int | None = None  # None: as many as fit
    staging: int = 2  # buffers of each consumer, for subtiles on their way out
    prefetch: int = 0  # K steps fetched into L2 while the previous kernel ends
    # Starts only on an empty GPU, where blocks fill one GPC after another. Neighbouring tiles then
    # share a GPC, which makes one request to L2 for what several of its SMs read.
    in_order: bool = False
    streams_a: bool = False  # L2 drops A first, and so keeps the B that every CTA reads

    @property
    def consumers_per_tile(self) -> int:
        return 1 if self.pingpong else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.tile_m // self.consumers_per_tile

    @property
    def accumulator_registers(self) -> int:
        return self.consumer_rows * self.tile_n // WARPGROUP_THREADS

    @property
    def step_bytes(self) -> int:
        """Of each operand row, in one stage."""
        return 2 * self.tile_k

    @cached_property
    def cluster_ctas(self) -> int:
        return self.cluster_m * self.cluster_n

    @cached_property
    def worker_tile(self) -> tuple[int, int, int]:
        return self.tile_m * self.cluster_m, self.tile_n * self.cluster_n, self.tile_k

    def __str__(self) -> str:
        schedule = "pingpong" if self.pingpong else f"coop{self.consumers}"
        cluster = f" cluster{self.cluster_m}x{self.cluster_n}" if self.cluster_ctas > 1 else ""
        traits = (
            f" stages{self.stages}" * bool(self.stages)
            + " in order" * self.in_order
            + " streaming" * self.streams_a
        )
        return f"{self.tile_m}x{self.tile_n}x{self.tile_k} {schedule}{cluster}{traits}"
