"""The tiles of A and B for one K step, loaded through pointers or by TMA."""

import triton
import triton.language as tl

LINE_BITS, PREFETCHED_LINES = tl.constexpr(1024), tl.constexpr(4)  # of L2
POINTERS = tl.constexpr((False, False, "pointers"))


# fmt: off
@triton.jit
def load_tiles(
    operands: tl.tuple, step: int, TILE_K: tl.constexpr, MASKED: tl.constexpr,
    INDEX: tl.constexpr, LOADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # fmt: on
    """With MASKED, what lies outside the operands is zeros. TMA always makes it so.

    `operands` is the addresses of A's rows and of B's columns, their strides along K, which of the
    rows and of the columns are inside, K, and what `locate_boxes` gives. LOADS says whether A runs
    along K, whether B does, and their way: "pointers", "flat" or "tma".
    """
    a_rows, b_cols, a_col, b_row, rows_inside, cols_inside, k, boxes = operands
    ks = (tl.arange(0, TILE_K) + step * TILE_K).to(INDEX)
    if LOADS[2] == "tma":
        a, b = load_boxes(boxes, step * TILE_K, LOADS)
    elif MASKED:
        a_inside = rows_inside[:, None] & (ks < k)[None, :]
        b_inside = (ks < k)[:, None] & cols_inside[None, :]
        a = tl.load(a_rows + ks[None, :] * a_col, a_inside, other=0.0)
        b = _load_b(b_cols + ks[:, None] * b_row, b_inside, LOADS)
    else:
        a = tl.load(a_rows + ks[None, :] * a_col)
        b = _load_b(b_cols + ks[:, None] * b_row, None, LOADS)
    return a, b


@triton.jit
def _load_b(places: tl.tensor, inside: tl.tensor | None, LOADS: tl.constexpr) -> tl.tensor:
    """A "flat" B is loaded as one line.

    Triton stages a tile of single values in shared memory across its lines, where all of a warp's
    lanes meet in one bank. A tensor of one axis has no such wrong order.
    """
    DEPTH: tl.constexpr = places.shape[0]
    if LOADS[2] == "flat":
        if inside is not None:
            inside = _flat(tl.broadcast_to(inside, places.shape), LOADS[1])
        places = _flat(places, LOADS[1])
    tile = tl.load(places) if inside is None else tl.load(places, inside, other=0.0)
    if LOADS[2] == "flat" and LOADS[1]:
        tile = tl.trans(tl.reshape(tile, (tile.numel // DEPTH, DEPTH)))
    elif LOADS[2] == "flat":
        tile = tl.reshape(tile, (DEPTH, tile.numel // DEPTH))
    return tile


@triton.jit
def _flat(tile: tl.tensor, K_MAJOR: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.trans(tile) if K_MAJOR else tile, (tile.numel,))


# fmt: off
@triton.jit
def locate_boxes(
    a_map: tl.tensor_descriptor | None, b_map: tl.tensor_descriptor | None, strides: tl.tuple,
    place: tl.tuple,
) -> tl.tuple:
    # fmt: on
    """Each operand's descriptor, and its coordinates of the tile at (row, column, inner, outer)."""
    boxes: tl.tuple = ()
    if a_map is not None:
        row, col, inner, outer = place
        boxes = (
            (a_map, _along(outer, strides[0][3]), _along(inner, strides[0][2]), row.to(tl.int32)),
            (b_map, _along(outer, strides[1][3]), _along(inner, strides[1][2]), col.to(tl.int32)),
        )
    return boxes


@triton.jit
def load_boxes(boxes: tl.tuple, start: int, LOADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    a = _load_box(boxes[0], start, LOADS[0], True)
    return a, _load_box(boxes[1], start, LOADS[1], False)


@triton.jit
def prefetch(a_rows: tl.tensor, b_cols: tl.tensor, start: int, k: int) -> None:
    """Ask L2 for the first bytes of operands that run along K.

    L2 stays coherent, so this may come before the wait for the kernel that writes them.
    """
    lines = tl.arange(0, PREFETCHED_LINES) * LINE_BITS
    _prefetch(b_cols + _within(lines, b_cols, start, k)[:, None])
    _prefetch(a_rows + _within(lines, a_rows, start, k)[None, :])


@triton.jit
def _within(bits: tl.tensor, operand: tl.tensor, start: int, k: int) -> tl.tensor:
    return tl.minimum(start + bits // operand.dtype.element_ty.primitive_bitwidth, k - 1)


@triton.jit
def _prefetch(addresses: tl.tensor) -> None:
    PTX: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(PTX, "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def _along(batch: int, stride: int) -> tl.tensor:
    """A descriptor has one matrix along a batch that repeats it."""
    return tl.where(stride == 0, 0, batch).to(tl.int32)


@triton.jit
def _load_box(box: tl.tuple, start: int, K_MAJOR: tl.constexpr, K_LAST: tl.constexpr) -> tl.tensor:
    descriptor, outer, inner, line = box
    if K_MAJOR:
        tile = descriptor.load([outer, inner, line, start])
    else:
        tile = descriptor.load([outer, inner, start, line])
    tile = tl.reshape(tile, (tile.shape[2], tile.shape[3]))
    return tile if K_MAJOR == K_LAST else tl.trans(tile)
