"""The candidates that the self-check tries: between them, each trait of the generated tilings."""

from ...cute_kernels.sm100.config import Tiling
from ..backends.blackwell.candidates import Candidate
from .kinds import Kind

SAMPLE = (
    Candidate.of(Tiling(256, 256)),
    Candidate.of(Tiling(256, 192)),
    Candidate.of(Tiling(256, 128)),
    Candidate.of(Tiling(128, 256)),
    Candidate.of(Tiling(128, 128)),
    Candidate.of(Tiling(128, 64)),
    Candidate.of(Tiling(128, 96), swapped=True),
    Candidate.of(Tiling(128, 32), swapped=True),
)
# Widths of 64 and 192 start within a tile of scales, and 256 overlaps the accumulators.
WITH_MICROSCALES = (
    Candidate.of(Tiling(256, 256)),
    Candidate.of(Tiling(256, 192)),
    Candidate.of(Tiling(256, 64)),
    Candidate.of(Tiling(128, 256)),
    Candidate.of(Tiling(128, 128)),
    Candidate.of(Tiling(128, 64), swapped=True),
)
WITH_GATED_MICROSCALES = tuple(x for x in WITH_MICROSCALES if x.tiling.tile_n == 256)
UNSWAPPED = tuple(candidate for candidate in SAMPLE if not candidate.swapped)
# 96 columns hold the three parts of a narrow float32 b.
WITH_ROW_SUMS = tuple(Candidate.of(Tiling(128, tile_n)) for tile_n in (256, 128, 96, 64))


def sample_for(kind: Kind) -> tuple[Candidate, ...]:
    """Those that have the layout of tiles that a kind's fusion needs."""
    if kind.row_sums[0]:
        return WITH_ROW_SUMS
    if kind.is_microscaled:
        return WITH_GATED_MICROSCALES if kind.graphs[0].gated else WITH_MICROSCALES
    return UNSWAPPED if kind.graphs[0].gated or kind.graphs[0].reduces else SAMPLE
