"""The planner's pick, beside the best tiling of a search and the best of Inductor's configs.

Each is a tiling of our kernel. Inductor's are read from the installed torch, and do not split K.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch._inductor.choices import InductorChoices

from hybrid.cli.common import print_table, progress
from hybrid.cli.harness import timing, tuner
from hybrid.cli.harness.draw import draw
from hybrid.cli.harness.planning import request_for
from hybrid.dispatch.backends.splits import MAX_SLICES, MIN_STEPS_PER_SLICE
from hybrid.dispatch.backends.triton.portable import TritonBackend
from hybrid.dispatch.backends.triton.tilings import LARGEST_AREA, SQUARE_AREA, side_for
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.plan import Choice, Plan
from hybrid.dispatch.runtime.race import LONGEST_BURST, Clock
from hybrid.triton_kernels.config import Tiling

from ..limits import MAX_FLOP
from .figures import summarise, times_of

GROUPS = "serve_1_64", "serve_65_2k", "train"
SIDES, STEPS, STAGES = (16, 32, 64, 128, 256), (32, 64, 128, 256), (3, 5)
STAGE_ELEMENTS = range(6 * 1024, 24 * 1024 + 1)
FEWEST_SUMS = 256  # that Inductor gives a warp
MOST_WAVES = 8  # a tile that makes more is too small, unless it is among the largest
FINALISTS = 3
TRITON = TritonBackend()


def shapes(count: int, seed: int) -> list[Shape]:
    """Linear layers' forward products. Without their biases, they share most of the compiles."""
    drawn = (case.shape for case in draw(20 * count, seed) if case.group in GROUPS)
    forward = (x for x in drawn if x.layout == "nt" and x.flops <= MAX_FLOP)
    return [replace(x, bias=False) for x in forward][:count]


def plans(shape: Shape, device: torch.device) -> list[Plan]:
    pick, inductors, searched = _field(shape, device)
    return [pick, *inductors, *searched]


def report(drawn: Sequence[Shape], device: torch.device) -> None:
    rows, over_best, over_inductor = [], [], []
    for shape in progress(drawn, "Timing"):
        pick, inductors, searched = _field(shape, device)
        inductors, searched = (_finalists(shape, x, device) for x in (inductors, searched))
        final = {plan.label: plan for plan in (pick, *inductors, *searched)}
        request = request_for(shape, device)
        contenders = [tuner.contender(plan, shape, request) for plan in final.values()]
        us = dict(zip(final, times_of(shape, contenders, device)[1:], strict=True))
        best = min(us, key=us.__getitem__)
        over_best.append(us[best] / us[pick.label])
        over_inductor.append(min(us[plan.label] for plan in inductors) / us[pick.label])
        ratios = f"{over_best[-1]:.2f}", f"{over_inductor[-1]:.2f}"
        rows.append((str(shape), f"{us[pick.label]:.1f}", *ratios, pick.label, best))
    print_table(("Shape", ">us", ">Of the best", ">Of Inductor's", "Pick", "Best"), rows)
    summarise("The pick's speed, over the best tiling's", over_best, 0.97)
    summarise("Over that of Inductor's best config", over_inductor, 1.0)


def _field(shape: Shape, device: torch.device) -> tuple[Plan, list[Plan], list[Plan]]:
    """The pick, Inductor's configs and the search's, where they fit in shared memory."""
    request = request_for(shape, device)
    pick, arch = request.plan(), request.arch()
    assert arch is not None

    def plans_of(choices: Iterator[Choice]) -> Iterator[Plan]:
        for choice in dict.fromkeys(choices):
            # Under `mma.sync`, one stage is in registers.
            ring = replace(choice.tiling, stages=choice.tiling.stages - 1)
            config, workspace = TRITON.configure(pick.problem, arch, choice)
            if workspace.fits and ring.smem_bytes(shape.operand_type.itemsize) <= arch.smem_bytes:
                yield replace(
                    pick, kernel=TRITON.name, choice=choice, config=config, workspace=workspace
                )

    return pick, [*plans_of(_inductors(shape))], [*plans_of(_grid(shape, arch.sm_count))]


def _inductors(shape: Shape) -> Iterator[Choice]:
    """As Inductor does, each is cut down to the product's sizes."""
    for x in InductorChoices().get_config_heuristics("cuda").mm_configs:
        m, n, k = map(min, (x.block_m, x.block_n, x.block_k), map(side_for, shape.sizes))
        yield Choice(Tiling(m, n, k, min(x.num_warps, m * n // FEWEST_SUMS), x.num_stages))


def _grid(shape: Shape, sm_count: int) -> Iterator[Choice]:
    """Each tiling unsplit, and with the splits that give every SM one CTA and two."""
    for m, n, k, stages in itertools.product(SIDES, SIDES[1:], STEPS, STAGES):
        tiles = -(-shape.m // m) * -(-shape.n // n)
        is_shapely = m <= min(2 * n, side_for(shape.m)) and n <= 4 * m and m * n <= LARGEST_AREA
        is_tiny = tiles > MOST_WAVES * sm_count and m * n < SQUARE_AREA
        if not is_shapely or is_tiny or (m + n) * k not in STAGE_ELEMENTS:
            continue
        most = min(shape.k // k // MIN_STEPS_PER_SLICE, MAX_SLICES)
        for warps in (4, 8)[m * n > SQUARE_AREA : 1 + (2 * m * n >= SQUARE_AREA)]:
            for ctas in range(3):
                slices = max(min(ctas * sm_count // tiles, most), 1)
                tiling = Tiling(m, n, k, warps, stages)
                yield Choice(tiling, False, "parallel" if slices > 1 else None, slices)


def _finalists(shape: Shape, field: list[Plan], device: torch.device) -> list[Plan]:
    """The fastest few, by the autotuner's quick clock."""
    request, burst = request_for(shape, device), timing.input_sets(shape, device, LONGEST_BURST)
    clock = Clock(device, 0)

    def quick_us(plan: Plan) -> float:
        call = tuner.contender(plan, shape, request).call
        call(*burst[0])
        return clock.measure(call, burst)

    return sorted(field, key=quick_us)[:FINALISTS]
