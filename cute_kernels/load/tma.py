"""A matrix that TMA moves to or from a ring of swizzled tiles in shared memory."""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, tcgen05

from ..call import DTYPES
from ..schedule.scheduler import select
from ..spec import SWIZZLE_ALIGNMENT, TileRing, require

EVICT_FIRST = 0x12F0 << 48  # the L2 policy that `createpolicy.fractional.L2::evict_first` makes


def ring_layout(ring: TileRing) -> cute.ComposedLayout:
    """The (row, col, slot) layout of a ring. WGMMA and tcgen05 read the same swizzle atoms."""
    if ring.is_flat:
        order = (1, 0, 2) if ring.row_major else (0, 1, 2)
        rows = cute.make_ordered_layout((ring.rows, ring.cols, ring.depth), order)
        return cute.make_composed_layout(cute.make_swizzle(0, 4, 3), 0, rows)
    swizzle = "INTER" if ring.swizzle_bytes == 16 else f"SW{ring.swizzle_bytes}"
    if ring.dtype == "tfloat32" and not (ring.row_major or ring.is_read_by_threads):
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


def view_ring(memory: cute.Tensor, ring: TileRing) -> cute.Tensor:
    """Another ring's memory, as this one."""
    layout = ring_layout(ring)
    pointer = cute.recast_ptr(memory.iterator, layout.inner, DTYPES[ring.dtype])
    return cute.make_tensor(pointer, layout.outer)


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
        boxes = ring.boxes
        atom, coordinates = cpasync.make_tiled_tma_atom(
            op, tensor, ring_layout(boxes), (boxes.rows, boxes.cols), num_multicast=sharers
        )
        return TmaMatrix(ring, sharers, atom, coordinates)

    def prefetch_descriptor(self) -> None:
        cpasync.prefetch_descriptor(self.atom)

    def connect(
        self, shared: cute.Tensor, share: Int32 | int = 0, sharer_mask: Int16 | None = None
    ) -> "TmaChannel":
        """Pair the matrix with its ring. This CTA moves part number `share` of each tile."""
        boxes = self.ring.boxes
        tiles = cute.flat_divide(self.coordinates, (boxes.rows, boxes.cols))
        if self.ring.halves > 1:
            shared = cute.make_tensor(shared.iterator, ring_layout(boxes).outer)
        slots, tiles = cpasync.tma_partition(
            self.atom,
            share,
            cute.make_layout(self.sharers),
            cute.group_modes(shared, 0, 2),
            cute.group_modes(tiles, 0, 2),
        )
        mask = sharer_mask if self.sharers > 1 else None
        return TmaChannel(self.ring, self.atom, self.coordinates, slots, tiles, mask)


@dataclass(frozen=True)
class TmaChannel:
    """Copies between tiles and slots. Call with a whole warp, which then issues one copy."""

    ring: cutlass.Constexpr[TileRing]
    atom: cute.CopyAtom
    coordinates: cute.Tensor
    slots: cute.Tensor  # (tile, slot)
    tiles: cute.Tensor  # (tile, tile row, tile column, inner, outer)
    sharer_mask: Int16 | None

    def shifted(self, rows: Int32 | int, cols: Int32 | int) -> "TmaChannel":
        """The same, with a grid of tiles that starts at another element."""
        elements = cute.make_tensor(self.tiles.iterator, self.coordinates.layout)
        start = cute.domain_offset((rows, cols, 0, 0), elements).iterator
        return replace(self, tiles=cute.make_tensor(start, self.tiles.layout))

    def tile_row(self, row: Int32, inner: Int32, outer: Int32) -> "TileRow":
        """One row of tiles. A broadcast batch mode has only entry 0."""
        # A cluster can overhang the edge by whole tiles, whose results are never stored. TMA fills
        # zeros far more slowly than it loads, so those read row 0 instead.
        row = select(row < self.tiles.shape[1], row, 0)
        if self.ring.halves > 1:  # see `Call._operand`
            inners, outer = list(range(self.ring.halves)), inner
        else:
            inners = [cutlass.min(inner, self.tiles.shape[3] - 1)]
        outer = cutlass.min(outer, self.tiles.shape[4] - 1)
        return TileRow(self, tuple(self.tiles[None, row, None, i, outer] for i in inners))

    def store(self, slot: Int32, row: Int32, col: Int32, *batch: Int32 | int) -> None:
        """To the tile that starts at any element."""
        tile = self.shifted(row, col).tiles[(None, 0, 0, *batch)]
        cute.copy(self.atom, self.slots[None, slot], tile)


@dataclass(frozen=True)
class TileRow:
    """What one output tile needs of an operand, K step by K step."""

    channel: TmaChannel
    halves: tuple[cute.Tensor, ...]  # each (tile, tile column)

    def load(
        self, k_step: Int32, stage: Int32, barrier: cute.Pointer, evict_first: bool = False
    ) -> None:
        channel, hint = self.channel, {"cache_policy": Int64(EVICT_FIRST)} if evict_first else {}
        for half, tile in enumerate(self._tiles(k_step)):
            slot = channel.slots[None, stage * len(self.halves) + half]
            cute.copy(
                channel.atom,
                tile,
                slot,
                tma_bar_ptr=barrier,
                mcast_mask=channel.sharer_mask,
                **hint,
            )

    def prefetch(self, k_step: Int32) -> None:
        """Start a step's tiles on their way to L2."""
        for tile in self._tiles(k_step):
            cute.prefetch(self.channel.atom, tile)

    def _tiles(self, k_step: Int32) -> list[cute.Tensor]:
        column, parts = k_step, self.channel.ring.parts
        if parts:
            # The order of the parts is a table of two bits for each step.
            table = Int32(sum(part << 2 * step for step, part in enumerate(parts)))
            block, step = k_step // len(parts), k_step % len(parts)
            column = block * len(set(parts)) + (table >> 2 * step & 3)
        return [tiles[None, column] for tiles in self.halves]
