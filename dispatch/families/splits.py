"""Which ways of cutting K are worth costing, given what the user asked for."""

from collections.abc import Iterator, Sequence

from ..options import Options
from ..plan import Choice, Split
from ..validation import UnusableError
from ..workspace import FLAG_BYTES, PARTIAL_BYTES, WORKSPACE_LIMIT

MIN_STEPS_PER_SLICE = 2
MAX_SLICES = 128
STREAM_K_BELOW_FILL = 0.92  # fuller waves gain too little to be worth a workspace
CLUSTER_SLICES = (2, 3, 4, 6, 8)


def split_choices(
    modes: Sequence[Split],
    options: Options,
    tiles: int,
    tile_elements: int,
    k_steps: int,
    slots: int,
    max_cluster_slices: int = 1,
    row_sums: int = 0,
) -> Iterator[tuple[Split | None, int]]:
    """(mode, slices) pairs for `tiles` tiles, of which `slots` can run at once.

    `row_sums` is how many each slice writes, whatever the mode.
    """
    # A cluster-split kernel also runs unsplit, which saves compiling a second one.
    unsplit: tuple[Split | None, int] = ("cluster", 1) if "cluster" in modes else (None, 1)
    if options.batch_invariant or options.split_k == 1:
        yield unsplit
        return
    if options.split_k is not None:
        usual = "parallel" if "parallel" in modes else "serial"
        mode: Split = "serial" if (options.split_k_mode or usual) == "serial" else "parallel"
        slices = min(options.split_k, k_steps, _room(mode, tiles, tile_elements, row_sums))
        if mode in modes and slices > 1:
            yield mode, slices
        else:
            yield unsplit
        return

    yield unsplit
    if 2 * tiles > slots and "stream" not in modes:
        return
    most = min(k_steps // MIN_STEPS_PER_SLICE, MAX_SLICES)
    filling = min(slots // tiles, most)
    for mode in modes:
        if options.split_k_mode not in (None, mode):
            continue
        if mode == "cluster":
            largest = min(filling, max_cluster_slices)
            fitting = [slices for slices in CLUSTER_SLICES if slices <= largest]
            yield from ((mode, slices) for slices in fitting[-3:])
        elif mode == "serial" and "parallel" in modes and options.split_k_mode is None:
            continue  # its slices finish one after another, so it is only for those who ask
        elif mode == "stream" and not row_sums:
            waves = -(-tiles // slots)
            if waves > 1 and most and tiles < STREAM_K_BELOW_FILL * waves * slots:
                yield mode, 1
        elif mode != "stream" and filling > 1:
            yield mode, filling


def require_cuttable(choice: Choice, k_steps: int) -> None:
    if not 1 <= choice.slices <= k_steps:
        raise UnusableError(f"K has {k_steps} steps, which do not make {choice.slices} slices")


def _room(mode: Split, tiles: int, tile_elements: int, row_sums: int) -> int:
    """The most slices that the workspace limit allows."""
    # One flag per 32 accumulators is more than any kernel uses.
    tile_bytes = tile_elements * PARTIAL_BYTES + tile_elements // 32 * FLAG_BYTES
    output_bytes, slice_bytes = tiles * tile_bytes, row_sums * PARTIAL_BYTES
    if mode == "parallel":
        return min(WORKSPACE_LIMIT // (output_bytes + slice_bytes), MAX_SLICES)
    return min((WORKSPACE_LIMIT - output_bytes) // max(slice_bytes, 1), MAX_SLICES)
