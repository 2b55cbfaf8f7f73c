"""Which ways of cutting K are worth costing, given what the user asked for."""

from collections.abc import Iterator, Sequence

from ..problem.epilogue.graph import Graph
from ..problem.options import Options
from ..problem.plan import Choice, Split
from ..problem.validation import UnusableError
from ..problem.workspace import FLAG_BYTES, PARTIAL_BYTES, WORKSPACE_LIMIT

MIN_STEPS_PER_SLICE = 2
MAX_SLICES = 128
UNSPLIT = None, 1


def split_choices(
    modes: Sequence[Split],
    options: Options,
    tiles: int,
    tile_elements: int,
    k_steps: int,
    slots: int,
    row_sums: int = 0,
) -> Iterator[tuple[Split | None, int]]:
    """(mode, slices) pairs for `tiles` tiles, of which `slots` can run at once.

    `row_sums` is how many each slice writes, whatever the mode.
    """
    if options.batch_invariant or options.split_k == 1:
        yield UNSPLIT
        return
    if options.split_k is not None:
        usual = "parallel" if "parallel" in modes else "serial"
        mode: Split = "serial" if (options.split_k_mode or usual) == "serial" else "parallel"
        slices = min(options.split_k, k_steps, _room(mode, tiles, tile_elements, row_sums))
        if mode in modes and slices > 1:
            yield mode, slices
        else:
            yield UNSPLIT
        return

    yield UNSPLIT
    if 2 * tiles > slots:
        return
    most = min(k_steps // MIN_STEPS_PER_SLICE, MAX_SLICES)
    filling = min(slots // tiles, most)
    for mode in modes:
        if options.split_k_mode not in (None, mode):
            continue
        if mode == "serial" and "parallel" in modes and options.split_k_mode is None:
            continue  # its slices finish one after another, so it is only for those who ask
        if filling > 1:
            yield mode, filling


def usable_splits(graph: Graph, modes: Sequence[Split], pairs: bool = False) -> tuple[Split, ...]:
    """A parallel split's second kernel cannot reduce, nor gate unless it `pairs` the halves."""
    is_plain = not (graph.reduces or graph.quantizes or (graph.gated and not pairs))
    return tuple(mode for mode in modes if mode != "parallel" or is_plain)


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
