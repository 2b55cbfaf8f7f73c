"""Which ways of cutting K are worth costing, given what the user asked for."""

from collections.abc import Iterator, Sequence

from ..options import Options
from ..plan import Split
from ..workspace import FLAG_BYTES, PARTIAL_BYTES, WORKSPACE_LIMIT

MIN_STEPS_PER_SLICE = 2
MAX_SLICES = 128
CLUSTER_SLICES = (2, 3, 4, 8)
UNSPLIT: tuple[Split | None, int] = None, 1


def split_choices(
    modes: Sequence[Split],
    options: Options,
    tiles: int,
    tile_elements: int,
    k_steps: int,
    slots: int,
    max_cluster_slices: int = 1,
) -> Iterator[tuple[Split | None, int]]:
    """(mode, slices) pairs for `tiles` tiles, of which `slots` can run at once."""
    if options.batch_invariant or options.split_k == 1:
        yield UNSPLIT
    elif options.split_k is not None:
        yield from _forced(modes, options, tiles, tile_elements, k_steps)
    else:
        yield UNSPLIT
        most = min(slots // tiles, k_steps // MIN_STEPS_PER_SLICE, MAX_SLICES)
        for mode in modes:
            if options.split_k_mode not in (None, mode):
                continue
            if mode == "cluster":
                yield from ((mode, n) for n in CLUSTER_SLICES if n <= min(most, max_cluster_slices))
            elif mode == "stream":
                if tiles > slots and tiles % slots and k_steps >= MIN_STEPS_PER_SLICE:
                    yield mode, 1
            elif most > 1:
                yield mode, most


def _forced(
    modes: Sequence[Split], options: Options, tiles: int, tile_elements: int, k_steps: int
) -> Iterator[tuple[Split | None, int]]:
    """As many of the slices asked for as K and the workspace limit allow."""
    assert options.split_k is not None
    # One flag per row of 32 accumulators is more than any kernel uses.
    tile_bytes = tile_elements * PARTIAL_BYTES + tile_elements // 32 * FLAG_BYTES
    copies = WORKSPACE_LIMIT // (tiles * tile_bytes)
    for mode in modes:
        if mode == (options.split_k_mode or "parallel"):
            room = copies if mode == "parallel" else MAX_SLICES * bool(copies)
            slices = min(options.split_k, k_steps, MAX_SLICES, room)
            yield (mode, slices) if slices > 1 else UNSPLIT
