"""Tilings that between them have every trait of a CuTe backend's, with the splits to try."""

from dataclasses import replace

from hybrid.cute_kernels.sm90.tiling import Tiling
from hybrid.cute_kernels.sm100 import config as sm100
from hybrid.dispatch.backends.blackwell.candidates import Candidate as Entry
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.backends.splits import usable_splits
from hybrid.dispatch.problem.plan import Choice
from hybrid.dispatch.self_check import sample
from tests import support
from tests.support import UNFUSED, graph_for

BACKEND = REGISTRY[support.ARCH.backends[0] if support.HAS_CUTE else "sm90"]
CLUSTER, WORKSPACE = ("cluster",), ("parallel", "serial")


def narrow(tile_n, stages=None):
    return Tiling(64, tile_n, 128, consumers=1, stages=stages, prefetch=6)


PLAIN = (
    Entry(Tiling(128, 256, cluster_m=2, prefetch=4), splits=WORKSPACE),
    Entry(Tiling(128, 192, pingpong=True, cluster_m=2)),
    Entry(Tiling(128, 112, pingpong=True, cluster_n=2), swapped=True),
    Entry(Tiling(64, 64, pingpong=True, prefetch=4)),
    Entry(Tiling(256, 152, cluster_n=2, prefetch=4), swapped=True),
    Entry(Tiling(192, 192, consumers=3, prefetch=4), splits=CLUSTER),
    Entry(Tiling(192, 72, consumers=3, cluster_n=2, prefetch=6), swapped=True),
    Entry(Tiling(128, 232, prefetch=4), swapped=True),
    Entry(Tiling(128, 96, cluster_m=2, prefetch=4), splits=CLUSTER),
    Entry(Tiling(128, 64, 128, cluster_n=2, prefetch=6), splits=(*CLUSTER, "parallel")),
    Entry(Tiling(64, 128, consumers=1, prefetch=4), swapped=True, splits=CLUSTER),
    Entry(Tiling(64, 64, 128, consumers=1, in_order=True), splits=WORKSPACE),
    Entry(narrow(48), splits=CLUSTER),
    Entry(narrow(16), splits=CLUSTER),
    Entry(narrow(40), swapped=True, splits=CLUSTER),
    Entry(narrow(16, stages=5), swapped=True, splits=CLUSTER),
    Entry(narrow(8), swapped=True, splits=(*CLUSTER, *WORKSPACE)),
)
GATED = (
    *(entry for entry in PLAIN if not entry.swapped and entry.tiling.tile_k == 64),
    Entry(Tiling(128, 176, cluster_n=2, prefetch=4)),
    *(
        Entry(Tiling(128, tile_n, consumers=1, prefetch=6), True, ("cluster", "serial"))
        for tile_n in (64, 24, 8)
    ),
)
REDUCING = (
    Entry(Tiling(128, 256, cluster_m=2, prefetch=4), splits=WORKSPACE),
    Entry(Tiling(192, 192, consumers=3, prefetch=4), splits=CLUSTER),
    Entry(Tiling(256, 144, cluster_n=2, prefetch=4)),
    Entry(Tiling(128, 128, cluster_m=2, prefetch=4), splits=(*CLUSTER, *WORKSPACE)),
    Entry(Tiling(128, 72, 128, prefetch=6, streams_a=True), splits=CLUSTER),
    Entry(replace(narrow(16), streams_a=True), splits=CLUSTER),
    Entry(Tiling(64, 64, consumers=1, prefetch=6), splits=(*CLUSTER, *WORKSPACE)),
)
TWO_SLABS = Tiling(256, 128, stages=3, staging=4, prefetch=4)
PROMOTED_FP8 = (
    Entry(replace(TWO_SLABS, cluster_n=2)),
    Entry(replace(TWO_SLABS, tile_n=112, staging=14, cluster_m=2), swapped=True),
    Entry(Tiling(192, 128, consumers=3, cluster_n=2, prefetch=4)),
)
GROUPED = (
    Entry(Tiling(128, 256, cluster_m=2)),
    Entry(Tiling(256, 176, cluster_n=2)),
    Entry(Tiling(64, 128, pingpong=True)),
    Entry(Tiling(192, 96, consumers=3)),
    Entry(Tiling(128, 128, cluster_n=2)),
    Entry(Tiling(64, 64, consumers=1)),
    Entry(Tiling(64, 16, 128, consumers=1), swapped=True),
)
RAGGED = {
    "m": GROUPED,
    "n": tuple(entry._replace(swapped=not entry.swapped) for entry in GROUPED),
    "k": GROUPED,
}
ALL_OF_BLACKWELL = [sm100.Tiling(m, n) for m in (128, 256) for n in range(m // 4, 257, m // 4)]


def entries(fusion=UNFUSED, backend=BACKEND):
    """Tilings are generated, so these are a sample. Blackwell's is that of its self-check."""
    if backend.name != "sm90":
        plain = sample.UNSWAPPED if fusion.gated else sample.SAMPLE
        return sample.WITH_ROW_SUMS if fusion.row_sums else plain
    return GATED if fusion.gated else REDUCING if fusion.row_sums else PLAIN


def choices(fusion=UNFUSED, backend=BACKEND):
    """Every entry, unsplit and with each of its splits."""
    return [
        Choice(tiling, swapped, split, 3 if split else 1)
        for tiling, swapped, splits in entries(fusion, backend)
        for split in (None, *usable_splits(graph_for(fusion), splits))
    ]


def kinds(fusion=UNFUSED):
    """One of each kind of kernel: every schedule and split, swapped and not."""
    listed = reversed(choices(fusion))
    by_kind = {(c.swapped, c.split, getattr(c.tiling, "pingpong", False)): c for c in listed}
    return list(by_kind.values())
