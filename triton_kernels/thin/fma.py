"""The thin GEMM without tensor cores: each thread sums a small tile in its registers.

Operands go from global memory straight to registers. What several threads read, L1 shares.

Every load and store is flat, in the order (register, thread, element of a vector), which is the one
way in which Triton lays out a flat tensor. Reshaping then moves nothing between threads, and the
loop holds no shuffle and no shared memory. Triton gives accesses of one shape one vector width, so
those of A, B and the output have one, two and three axes.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..epilogue.evaluator import evaluate, store
from ..numerics import widen
from ..runtime import loop
from .epilogue import places_in
from .grid import locate, offset


# fmt: off
@triton.jit
def thin_fma(
    addresses: tl.tuple, scalars: tl.tuple,
    m: int, n: int, k: int, slices: int, steps: int, tiles: int,
    tiles_n: int, by_tiles_n: int, tiles_m: int, by_tiles_m: int,
    inners: int, by_inners: int, outers: int, by_outers: int, strides: tl.tuple,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, DEPTH: tl.constexpr, TILES: tl.constexpr,
    LANES: tl.constexpr, LANES_ADJACENT: tl.constexpr,
    VECTOR_M: tl.constexpr, VECTOR_N: tl.constexpr, VECTOR_K: tl.constexpr,
    A_VECTORS: tl.constexpr, B_VECTORS: tl.constexpr, OUT_VECTORS: tl.constexpr,
    SPLIT: tl.constexpr, EPILOGUE: tl.constexpr, INDEX: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """A block sums TILES tiles, each by LANES threads.

    A_VECTORS and its like name the mode, if any, along which that matrix moves in whole vectors:
    "m", "n" or "k".
    """
    grid = tiles, tiles_n, by_tiles_n, tiles_m, by_tiles_m, inners, by_inners, outers, by_outers
    first_tile, thread = tl.program_id(0) * TILES, tl.arange(0, TILES * LANES)[None, :]
    if LANES_ADJACENT:
        tile, lane = first_tile + thread // LANES, thread % LANES
    else:
        tile, lane = first_tile + thread % TILES, thread // TILES
    row, col, inner, outer, k_slice = locate(tile, grid, SPLIT)
    rows = _lines_to_load(row, tiles_m, m, TILE_M, VECTOR_M, A_VECTORS == "m")
    cols = _lines_to_load(col, tiles_n, n, TILE_N, VECTOR_N, B_VECTORS == "n")
    ks = k_slice * (DEPTH * LANES) + lane * VECTOR_K
    a = addresses[0] + offset((rows, ks, inner, outer), strides[0], INDEX)
    b = addresses[1] + offset((ks, cols, inner, outer), strides[1], INDEX)
    a_col, b_row = strides[0][1], strides[1][0]
    sums = tl.zeros((TILE_M, TILE_N, TILES * LANES), tl.float32)

    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    # Slices take the steps in turn, so all of them have as many, and only the last needs a mask.
    stride = slices * (DEPTH * LANES)
    # fmt: off
    for step in loop(0, steps - 1):
        sums = _step(
            sums, a, b, a_col, b_row, step * stride, None,
            DEPTH, LANES, VECTOR_M, VECTOR_N, VECTOR_K, A_VECTORS, B_VECTORS, SOFT_BFLOAT16,
        )
    last = (steps - 1) * stride
    sums = _step(
        sums, a, b, a_col, b_row, last, k - last - ks,
        DEPTH, LANES, VECTOR_M, VECTOR_N, VECTOR_K, A_VECTORS, B_VECTORS, SOFT_BFLOAT16,
    )
    # fmt: on
    if LANES == 1:
        sums += 0.0  # as the zeros of a last step do to -0, so that DEPTH changes no bit
    elif LANES_ADJACENT:
        sums = tl.sum(tl.reshape(sums, (TILE_M, TILE_N, TILES, LANES)), 3)
    else:
        sums = tl.sum(tl.reshape(sums, (TILE_M, TILE_N, LANES, TILES)), 2)

    # From here on, (i, j) is where each of a tile's vectors starts.
    WIDTH: tl.constexpr = _width(OUT_VECTORS, VECTOR_M, VECTOR_N, 1)
    first = tl.arange(0, TILE_M * TILE_N // WIDTH)[:, None] * WIDTH
    if OUT_VECTORS == "m":
        sums = tl.permute(sums, (1, 0, 2))
        i, j = first % TILE_M, first // TILE_M
    else:
        i, j = first // TILE_N, first % TILE_N
    sums = tl.permute(tl.reshape(sums, (TILE_M * TILE_N // WIDTH, WIDTH, TILES)), (0, 2, 1))
    tile = first_tile + tl.arange(0, TILES)[None, :]
    row, col, inner, outer, k_slice = locate(tile, grid, SPLIT)
    rows, cols = _line(row, tiles_m, i, VECTOR_M), _line(col, tiles_n, j, VECTOR_N)
    place = rows, cols, inner, k_slice * outers + outer
    inside = _flat_mask((tile < tiles) & (rows < m) & (cols < n), WIDTH)[None, None, :]
    results = places_in(addresses, strides, place, INDEX), strides, inside
    sums = tl.reshape(sums, inside.shape)
    evaluate((sums,), scalars, results, _read, _write, EPILOGUE, SOFT_BFLOAT16)


@triton.jit
def _read(results: tl.tuple, LOAD: tl.constexpr) -> tl.tensor:
    """LOAD's form is "vectors" if they are the output's, and otherwise the mode of those."""
    starts, inside = results[0][LOAD[0]], results[2]
    WIDTH: tl.constexpr = inside.numel // starts.numel
    if LOAD[3] == "vectors":
        places = _flat_vectors(starts, WIDTH)
    else:
        stride = results[1][LOAD[0]][0 if LOAD[3] == "m" else 1]
        places = _flat(starts, WIDTH) + tl.arange(0, inside.numel) % WIDTH * stride
    return tl.load(places[None, None, :], inside)


@triton.jit
def _write(
    results: tl.tuple, values: tl.tensor, STORE: tl.constexpr, SOFT_BFLOAT16: tl.constexpr
) -> None:
    starts, inside = results[0][STORE[0]], results[2]
    places = _flat_vectors(starts, inside.numel // starts.numel)
    store(places[None, None, :], values, inside, SOFT_BFLOAT16)


@triton.jit
def _line(tile: tl.tensor, tiles: int, index: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """A tile's row or column in the matrix. Tiles take vectors in turn, so that they coalesce."""
    return (tile + index // VECTOR * tiles) * VECTOR + index % VECTOR


# fmt: off
@triton.jit
def _lines_to_load(
    tile: tl.tensor, tiles: int, extent: int,
    LINES: tl.constexpr, VECTOR: tl.constexpr, IN_VECTORS: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """A tile's rows or columns, or the first of each vector of them.

    One past the edge repeats the last, so it needs no mask. Its sums are never stored.
    """
    WIDTH: tl.constexpr = VECTOR if IN_VECTORS else 1
    lines = _line(tile, tiles, tl.arange(0, LINES // WIDTH)[:, None] * WIDTH, VECTOR)
    return tl.minimum(lines, extent - WIDTH)


# fmt: off
@triton.jit
def _step(
    sums: tl.tensor, a: tl.tensor, b: tl.tensor, a_col: int, b_row: int,
    first: int, left: tl.tensor | None, DEPTH: tl.constexpr, LANES: tl.constexpr,
    VECTOR_M: tl.constexpr, VECTOR_N: tl.constexpr, VECTOR_K: tl.constexpr,
    A_VECTORS: tl.constexpr, B_VECTORS: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Add DEPTH products to each sum. The last step is told how much of K each thread has left."""
    a, b = a + first * a_col, b + first * b_row
    of_a = _load(a, a_col, left, DEPTH, LANES, VECTOR_M, VECTOR_K, A_VECTORS, 1, SOFT_BFLOAT16)
    of_b = _load(b, b_row, left, DEPTH, LANES, VECTOR_N, VECTOR_K, B_VECTORS, 2, SOFT_BFLOAT16)
    for i in tl.static_range(DEPTH):
        sums = tl.fma(of_a[i][:, None, :], of_b[i][None, :, :], sums)
    return sums


# fmt: off
@triton.jit
def _load(
    starts: tl.tensor, stride: int, left: tl.tensor | None,
    DEPTH: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr, VECTOR_K: tl.constexpr,
    VECTORS: tl.constexpr, AXES: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """One operand's float32 values: a (lines, threads) for each of DEPTH places along K."""
    WIDTH: tl.constexpr = _width(VECTORS, VECTOR, VECTOR, VECTOR_K)
    COUNT: tl.constexpr = starts.shape[0]
    THREADS: tl.constexpr = starts.shape[1]
    loaded: tl.tuple = ()
    for i in tl.static_range(0, DEPTH, WIDTH if VECTORS == "k" else 1):
        ahead = i // VECTOR_K * (VECTOR_K * LANES) + i % VECTOR_K
        places = _flat_vectors(starts + ahead * stride, WIDTH)
        if AXES == 2:
            places = places[None, :]
        if left is None:
            values = tl.load(places)
        else:
            inside = _flat_mask(tl.broadcast_to(ahead < left, starts.shape), WIDTH)
            values = tl.load(places, inside, other=0.0)
        values = tl.reshape(widen(values, SOFT_BFLOAT16), (COUNT, THREADS, WIDTH))
        if VECTORS == "k":
            loaded += _unstack(values)
        else:
            loaded += (tl.reshape(tl.permute(values, (0, 2, 1)), (COUNT * WIDTH, THREADS)),)
    return loaded


@triton.jit
def _unstack(vectors: tl.tensor) -> tl.tuple:
    """From (lines, threads, width) to a (lines, threads) for each element of the width."""
    LINES: tl.constexpr = vectors.shape[0]
    THREADS: tl.constexpr = vectors.shape[1]
    if vectors.shape[2] == 2:
        elements = tl.split(vectors)
    else:
        even, odd = tl.split(tl.reshape(vectors, (LINES, THREADS, vectors.shape[2] // 2, 2)))
        even, odd, elements = _unstack(even), _unstack(odd), ()
        for i in tl.static_range(vectors.shape[2] // 2):
            elements += (even[i], odd[i])
    return elements


@triton.constexpr_function
def _width(mode: str | None, vector_m: int, vector_n: int, vector_k: int) -> int:
    return {"m": vector_m, "n": vector_n, "k": vector_k, None: 1}[mode]


@triton.jit
def _flat(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """From (vectors, threads), with each value repeated for every element of its vector."""
    repeated = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], WIDTH))
    return tl.reshape(repeated, (repeated.numel,))


@triton.jit
def _flat_mask(inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    # A hint on the reshape itself would be lost, since Triton rebuilds reshapes.
    return tl.max_constancy(_flat(inside.to(tl.int32), WIDTH) != 0, WIDTH)


@triton.jit
def _flat_vectors(starts: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The addresses of whole, aligned vectors."""
    places = _flat(starts, WIDTH) + tl.arange(0, starts.numel * WIDTH) % WIDTH
    BYTES: tl.constexpr = WIDTH * starts.dtype.element_ty.primitive_bitwidth // 8
    return tl.max_contiguous(tl.multiple_of(places, BYTES), WIDTH)
