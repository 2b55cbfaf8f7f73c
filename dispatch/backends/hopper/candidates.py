"""Hopper tilings, generated from a problem's sizes.

A tile's rows come in slabs of 64, but its columns in eights. So for each number of rows, and each
way round, the tile is made just wide enough to cover the product in whole waves. The planner has
time to weigh only the likeliest few, and the tuner gets them all.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from ....cute_kernels.sm90.tiling import WGMMA_M
from ....cute_kernels.spec import MAX_CLUSTER_CTAS
from ...problem import round_up
from ...problem.arch import Arch
from ...problem.options import Options
from ...problem.plan import Choice, Split
from ...problem.repack import PADDED_PITCH
from ...problem.workspace import PARTIAL_BYTES
from ..splits import MAX_SLICES, split_choices
from .cost import estimate_us, least_split_us
from .kernels import ANYWHERE, SLIM, Crew, Kernel, Kernels, Placement, unsplit_mode
from .workload import Workload

FEW_WAVES = 4  # beyond them, small steps in width gain too little to be worth a compile
COARSE_WIDTH = 64
CLUSTER_SLICES = 8, 6, 4, 3, 2
PARTIALS_PER_LINE = PADDED_PITCH // PARTIAL_BYTES

ROW_EFFORT = 24  # loading a row of an operand keeps an SM about as busy as so many sums do
SLACK = 1.1  # the most effort, over the least, that is worth an estimate
FINALISTS = 4
# What a tile has to gain, by how many unusual traits it has. A smaller gain would not be worth
# another kernel to compile.
RELUCTANCE = 1.0, 1.01, 1.02
# CTAs that leave room can pair up on the SMs that the kernel before left idle, and each then
# decodes its weight more slowly. Beyond so many bytes for each SM, that costs more than the early
# start gains. It shows in a model's step, and not in a loop of one kernel.
BRIEF_DECODING_BYTES = 128 * 1024

PAIR_ALONG_M, PAIR_ALONG_N = Placement(cluster_m=2), Placement(cluster_n=2)
IN_ORDER, LEAVING_ROOM = Placement(in_order=True), Placement(leaves_room=True)


class View(NamedTuple):
    """A problem, as a kernel sees it that takes its operands one way round."""

    work: Workload
    kernels: Kernels
    swapped: bool


class Tile(NamedTuple):
    """A shape and a split, whose placement is still open."""

    view: View
    crew: Crew
    tile_n: int
    rows: int  # of tiles in one matrix
    columns: int
    split: Split | None = None
    slices: int = 1


Estimate = tuple[float, Choice]


@functools.lru_cache(4096)
def likeliest(views: tuple[View, ...], arch: Arch, options: Options) -> list[Estimate]:
    """The choices that stand a chance, with their estimated microseconds."""
    if options.split_k not in (None, 1):
        return list(every(views, arch, options))
    # Where M would leave half a slab empty, it goes along the tile's columns.
    views = tuple(v for v in views if 2 * v.work.m > WGMMA_M or v.work.m >= v.work.n) or views
    tiles = [tile for view in views for tile in _whole_tiles(view, arch.sm_count, prunes=True)]
    if not (found := _weighed(_least_effort(tiles, arch.sm_count), arch, prunes=True)):
        return list(every(views, arch, options))
    if least_split_us(views[-1].work, arch) < min(us for us, _ in found):
        tiles = [tile for view in views for tile in _cut_tiles(view, arch, options, prunes=True)]
        found += _weighed(tiles, arch, prunes=True)
    return found


@functools.lru_cache(1024)
def listed(views: tuple[View, ...], arch: Arch, options: Options) -> list[Estimate]:
    return list(every(views, arch, options))


def every(views: tuple[View, ...], arch: Arch, options: Options) -> Iterator[Estimate]:
    """The same, with the proportions and the placements that the planner passes over."""
    for view in views:
        whole, cut = _whole_tiles(view, arch.sm_count), _cut_tiles(view, arch, options)
        yield from _weighed(dict.fromkeys((*whole, *cut)), arch)


def _whole_tiles(view: View, sm_count: int, prunes: bool = False) -> Iterator[Tile]:
    work, kernels, _ = view
    for crew, widest in _crews(view, sm_count, 1) if prunes else kernels.crews:
        tile_m, _, pingpong = crew
        rows, columns = work.grid(tile_m, widest)
        rows *= work.batch
        waves = -(-rows * columns // sm_count)
        fitting = waves * sm_count // rows
        # Half a wave leaves the other SMs to the next kernel's prefetch, and one more wave may be
        # fuller. Pairs of CTAs need an even number of rows or of columns.
        other = fitting // 2 if fitting >= 2 * columns else (waves + 1) * sm_count // rows
        counts = {fitting, other, max(fitting - fitting % 2 * (rows % 2), columns)}
        if fitting < 4 * columns:
            counts.add(columns)
        length = work.row_length(tile_m)
        step = COARSE_WIDTH if waves > FEW_WAVES and length > widest else 8
        widths = {-(-length // (count * step)) * step for count in counts}
        if work.n_groups:  # most groups fit a tile of twice their mean
            widths = {round_up(2 * work.n // work.n_groups + 1, SLIM)}
        elif work.triangle or (pingpong and length > 2 * WGMMA_M):
            widths.add(tile_m if work.triangle else 2 * WGMMA_M)
        for tile_n in sorted({kernels.at_least(crew, width) for width in widths}):
            rows, columns = work.grid(tile_m, tile_n)
            is_one_wave = rows * columns * work.batch <= sm_count
            # One wave leaves ping-pong's second consumer idle, and has no epilogue to hide.
            is_lone = crew.consumers == 1 and is_one_wave and not work.n_groups
            is_likely = is_lone or _is_in_proportion(crew, tile_n, work)
            if not prunes or (is_likely and not (pingpong and is_one_wave)):
                yield Tile(view, crew, tile_n, rows, columns)


def _cut_tiles(view: View, arch: Arch, options: Options, prunes: bool = False) -> Iterator[Tile]:
    """Tiles that are too few to fill the GPU, with as many slices as then fill it."""
    work, kernels, _ = view
    spec, is_free = kernels.spec, not (options.split_k or options.split_k_mode)
    if spec.ragged:
        return
    for crew, widest in _crews(view, arch.sm_count, MAX_SLICES) if prunes else kernels.crews:
        tile_m, _, pingpong = crew
        if pingpong:
            continue
        widest = min(widest, 2 * tile_m) if prunes else widest
        rows, columns = work.grid(tile_m, widest)
        rows *= work.batch
        *_, (mode, most) = split_choices(
            ("parallel", "serial") if spec.splits_in_parallel else ("serial",),
            options,
            tiles=rows * columns,
            tile_elements=tile_m * round_up(widest, PARTIALS_PER_LINE),
            k_steps=work.k // kernels.step_k,
            slots=arch.sm_count,
            row_sums=work.m * work.batch if spec.row_sums else 0,
        )
        if mode is None:
            continue
        cuts = _free_cuts(mode, most, rows * columns, arch, prunes) if is_free else [(mode, most)]
        for split, slices in cuts:
            sms = arch.sms_in_clusters(slices) if split == "cluster" else arch.sm_count
            fitting, length = max(sms // (slices * rows), columns), work.row_length(tile_m)
            counts = {fitting, max(fitting // 2, columns) if tile_m == WGMMA_M else fitting}
            for tile_n in sorted({kernels.at_least(crew, -(-length // n)) for n in counts}):
                if not prunes or _is_in_proportion(crew, tile_n, work):
                    yield Tile(view, crew, tile_n, *work.grid(tile_m, tile_n), split, slices)


def _free_cuts(
    mode: Split, most: int, tiles: int, arch: Arch, prunes: bool
) -> list[tuple[Split, int]]:
    """The most slices that fill one wave, and about half as many, for narrower tiles."""
    fitting = [s for s in CLUSTER_SLICES if s <= most and tiles * s <= arch.sms_in_clusters(s)]
    if prunes:
        fitting = fitting[:1] + [s for s in fitting[1:] if 2 * s <= fitting[0] + 1][:1]
    cuts: list[tuple[Split, int]] = [("cluster", slices) for slices in fitting]
    if not prunes or most > max(fitting, default=1) + 1:
        cuts += ((mode, most >> i) for i in range(3) if i == 0 or most >> i >= MAX_CLUSTER_CTAS)
    return cuts


def _crews(view: View, sm_count: int, most_slices: int) -> list[tuple[Crew, int]]:
    """Those whose rows may suit an SM's share of the sums, with their widest tiles."""
    work, crews = view.work, view.kernels.crews
    if len(crews) == 1:
        return crews
    rows, share = work.group_m, work.sums / sm_count
    is_small = share <= 8 * WGMMA_M**2 or min(rows, work.n) < 4 * WGMMA_M
    fewest = WGMMA_M if is_small else 2 * WGMMA_M
    # Neither half padding, nor four times as tall as it is wide.
    most = min(2 * rows - 1, 2 * math.sqrt(share * most_slices), 4 * round_up(work.n, 8) - 1)
    if work.n <= WGMMA_M < rows:
        # In one column of tiles, more rows save a wave. They also read longer lines of an A that
        # runs across K, and a split can then make up for their being fewer.
        slabs = -(-rows // (sm_count * WGMMA_M))
        wants_lines = most_slices > 1 and not view.kernels.spec.a_k_major
        most = max(most, (slabs + (slabs > 1 or wants_lines)) * WGMMA_M)
    most = WGMMA_M if work.n_groups else max(most, WGMMA_M)
    return [pair for pair in crews if fewest <= pair[0].tile_m <= most]


def _is_in_proportion(crew: Crew, tile_n: int, work: Workload) -> bool:
    """Of two tiles with one area, the squarer loads less."""
    if crew.tile_m > WGMMA_M:
        return crew.consumers == 1 or 4 * tile_n > crew.tile_m or tile_n >= work.n
    return tile_n <= 2 * (SLIM if work.n_groups else WGMMA_M)


def _least_effort(tiles: Iterable[Tile], sm_count: int) -> list[Tile]:
    """Tiles of one slab wait for memory, and all stay. Larger ones differ mostly in wave fill."""
    kept: list[Tile] = []
    cooperative: list[tuple[float, Tile]] = []
    pingpong: list[tuple[float, Tile]] = []
    for tile in tiles:
        view, (tile_m, _, is_pingpong), tile_n, rows, columns, _, _ = tile
        if tile_m == WGMMA_M:
            kept.append(tile)
            continue
        # The busiest SM's effort. It leaves out the epilogue, so ping-pong is ranked apart.
        waves = -(-rows * columns * view.work.batch // sm_count)
        effort = waves * (tile_m * tile_n + ROW_EFFORT * (tile_m + tile_n)) * _reluctance(tile)
        (pingpong if is_pingpong else cooperative).append((effort, tile))
    for ranked in cooperative, pingpong:
        ranked.sort(key=itemgetter(0))
        kept += (tile for effort, tile in ranked[:FINALISTS] if effort <= SLACK * ranked[0][0])
    return kept


def _weighed(tiles: Iterable[Tile], arch: Arch, prunes: bool = False) -> list[Estimate]:
    found = []
    for tile in tiles:
        (work, _, swapped), slices, reluctance = tile.view, tile.slices, _reluctance(tile)
        for kernel in _placed(tile, arch.sm_count, prunes):
            us = estimate_us(work, kernel, slices, arch) * reluctance
            found.append((us, Choice(kernel.tiling, swapped, kernel.split, slices, work.triangle)))
    return found


def _reluctance(tile: Tile) -> float:
    (work, _, swapped), (tile_m, _, _), tile_n, _, _, _, _ = tile
    is_odd_shape = tile_m > 2 * WGMMA_M or (tile_n > WGMMA_M and tile_n % WGMMA_M > 0)
    is_odd_swap = swapped and work.n > 4 * WGMMA_M and not (work.m_groups or work.n_groups)
    return RELUCTANCE[is_odd_shape + is_odd_swap]


def _placed(tile: Tile, sm_count: int, prunes: bool) -> list[Kernel]:
    """A tile's kernels. Pruning leaves the placement that the GPU is known to favour, if one is."""
    (work, kernels, _), crew, tile_n, rows, columns, split, slices = tile
    ctas, is_dense = rows * columns * work.batch * slices, kernels.spec.ragged is None
    placements, is_favoured = [], False
    if crew.tile_m > WGMMA_M and tile_n >= WGMMA_M:
        if 2 * (slices if split == "cluster" else 1) <= min(MAX_CLUSTER_CTAS, sm_count):
            # A pair that hangs over the edge wastes CTAs, which only many of them can spare.
            placements += [PAIR_ALONG_M] * (rows % 2 == 0 or rows > 8 * FEW_WAVES)
            placements += [PAIR_ALONG_N] * (columns % 2 == 0 or columns > 8 * FEW_WAVES)
            # A pair should share its larger operand, but it should not waste CTAs to do so.
            if rows % 2 > columns % 2 or (rows % 2 == columns % 2 and tile_n < crew.tile_m):
                placements.reverse()
        # Without multicast, wide tiles depend on which blocks happen to share a GPC. In a single
        # wave they keep in step, and a pair only starts later.
        is_wide = not (crew.pingpong and tile_n <= 128)
        has_spare = ctas + max(rows, columns) * work.batch <= round_up(ctas, sm_count)
        is_whole = rows % 2 == 0 or columns % 2 == 0
        is_favoured = is_dense and is_wide and ctas > sm_count and (is_whole or has_spare)
        is_favoured &= split != "cluster"
    elif is_dense and tile_n >= WGMMA_M and ctas <= sm_count and split != "cluster":
        placements = [IN_ORDER]
    elif is_dense and tile_n <= SLIM and sm_count < 2 * ctas <= 2 * sm_count:
        # A parallel split starts no kernel early. And if A runs across K, TMA has so many lines to
        # fetch that two CTAs on one SM hold each other up.
        is_brief = not kernels.spec.weight or work.traffic_bytes <= BRIEF_DECODING_BYTES * sm_count
        placements = [LEAVING_ROOM] * (split != "parallel" and kernels.spec.a_k_major and is_brief)

    found: list[Kernel] = []
    for placement in *placements, ANYWHERE:
        if prunes and found and (is_favoured or placement is not ANYWHERE):
            continue
        mode = split or unsplit_mode(kernels.spec, tile_n, crew.pingpong, placement.in_order)
        kernel = kernels.get(crew, tile_n, mode, placement)
        if kernel and (slices - 1) * kernel.step_k < work.k:
            found.append(kernel)
    return found
