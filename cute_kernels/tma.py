"""A matrix that TMA moves to or from a ring of swizzled tiles in shared memory."""

from dataclasses import dataclass

import cutlass
from cutlass import Int16, Int32, cute
from cutlass.cute.nvgpu import cpasync, tcgen05

from .call import DTYPES
from .scheduler import select
from .spec import SWIZZLE_ALIGNMENT, TileRing, require


def ring_layout(ring: TileRing) -> cute.ComposedLayout:
    """The (row, col, slot) layout of a ring. WGMMA and tcgen05 read the same swizzle atoms."""
    swizzle = "INTER" if ring.swizzle_bytes == 16 else f"SW{ring.swizzle_bytes}"
    if ring.dtype == "tfloat32" and not ring.row_major:
        swizzle = "SW128_32B"  # the only one in which the tensor core transposes 32-bit values
    kind = tcgen05.SmemLayoutAtomKind[f"{'K' if ring.row_major else 'MN'}_{swizzle}"]
    atom = tcgen05.make_smem_layout_atom(kind, DTYPES[ring.dtype])
    # Atoms stack across the contiguous mode first, which makes each TMA box as tall as the tile.
    order = (0, 1, 2) if ring.row_major else (1, 0, 2)
    return cute.tile_to_shape(atom, (ring.rows, ring.cols, ring.depth), order)


def allocate_ring(smem: cutlass.memory.SmemAllocator, ring: TileRing) -> cute.Tensor:
    """A ring's shared tensor: an affine layout, with the swizzle on the pointer."""
    layout = ring_layout(ring)
    return smem.allocate_tensor(
        DTYPES[ring.dtype], layout.outer, byte_alignment=SWIZZLE_ALIGNMENT, swizzle=layout.inner
    )


def require_affine(name: str, tensor: cute.Tensor) -> None:
    """Refuse a swizzle in the layout, from which no matrix descriptor can be built."""
    require(
        not isinstance(tensor.layout, cute.ComposedLayout),
        f"{name}: a tensor-core operand needs an affine layout with the swizzle on the pointer, "
        f"not the composed layout {tensor.layout}",
    )


@dataclass(frozen=True)
class TmaMatrix:
    """The descriptor, built on the host and passed to the kernel."""

    ring: cutlass.Constexpr[TileRing]
    sharers: cutlass.Constexpr[int]
    atom: cute.CopyAtom
    coordinates: cute.Tensor

    @staticmethod
    def for_load(
        tensor: cute.Tensor,
        ring: TileRing,
        sharers: int = 1,
        cta_group: tcgen05.CtaGroup = tcgen05.CtaGroup.ONE,
    ) -> "TmaMatrix":
        """`sharers` CTAs need each tile: each loads a part, and multicasts it to them all."""
        if sharers > 1:
            op = cpasync.CopyBulkTensorTileG2SMulticastOp(cta_group)
        else:
            op = cpasync.CopyBulkTensorTileG2SOp(cta_group)
        return TmaMatrix._make(op, tensor, ring, sharers)

    @staticmethod
    def for_store(tensor: cute.Tensor, ring: TileRing) -> "TmaMatrix":
        return TmaMatrix._make(cpasync.CopyBulkTensorTileS2GOp(), tensor, ring, 1)

    @staticmethod
    def _make(
        op: cpasync.TmaCopyOp, tensor: cute.Tensor, ring: TileRing, sharers: int
    ) -> "TmaMatrix":
        atom, coordinates = cpasync.make_tiled_tma_atom(
            op, tensor, ring_layout(ring), (ring.rows, ring.cols), num_multicast=sharers
        )
        return TmaMatrix(ring, sharers, atom, coordinates)

    def prefetch_descriptor(self) -> None:
        cpasync.prefetch_descriptor(self.atom)

    def connect(
        self, shared: cute.Tensor, share: Int32 | int = 0, sharer_mask: Int16 | None = None
    ) -> "TmaChannel":
        """Pair the matrix with its ring. This CTA moves part number `share` of each tile."""
        tiles = cute.flat_divide(self.coordinates, (self.ring.rows, self.ring.cols))
        slots, tiles = cpasync.tma_partition(
            self.atom,
            share,
            cute.make_layout(self.sharers),
            cute.group_modes(shared, 0, 2),
            cute.group_modes(tiles, 0, 2),
        )
        return TmaChannel(self.atom, slots, tiles, sharer_mask if self.sharers > 1 else None)


@dataclass(frozen=True)
class TmaChannel:
    """Copies between tiles and slots. Call with a whole warp: each copy elects its own lane."""

    atom: cute.CopyAtom
    slots: cute.Tensor  # (tile, slot)
    tiles: cute.Tensor  # (tile, tile row, tile column, inner, outer)
    sharer_mask: Int16 | None

    def tile_row(self, row: Int32, inner: Int32, outer: Int32) -> cute.Tensor:
        """One row of tiles, as (tile, K). A broadcast batch mode has only entry 0."""
        # A cluster can overhang the edge by whole tiles, whose results are never stored. TMA fills
        # zeros far more slowly than it loads, so those read row 0 instead.
        row = select(row < self.tiles.shape[1], row, 0)
        inner = cutlass.min(inner, self.tiles.shape[3] - 1)
        outer = cutlass.min(outer, self.tiles.shape[4] - 1)
        return self.tiles[None, row, None, inner, outer]

    def load(self, tile: cute.Tensor, slot: Int32, barrier: cute.Pointer) -> None:
        destination = self.slots[None, slot]
        cute.copy(self.atom, tile, destination, tma_bar_ptr=barrier, mcast_mask=self.sharer_mask)

    def prefetch(self, tile: cute.Tensor) -> None:
        """Start a tile on its way to L2."""
        cute.prefetch(self.atom, tile)

    def store(self, slot: Int32, position: cute.Coord) -> None:
        cute.copy(self.atom, self.slots[None, slot], self.tiles[(None, *position)])
