"""Fit a backend's cost model, and judge its picks on other shapes: `python -m bench.fit`."""

import json
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer
from scipy.optimize import least_squares

from hybrid.cli.common import progress, the_gpu
from hybrid.cli.harness import contest, timing, tuner
from hybrid.cli.harness.compiling import compile_ahead
from hybrid.cli.harness.planning import request_for
from hybrid.dispatch.backends.hopper.adapter import HopperBackend
from hybrid.dispatch.backends.hopper.cost import RATES, Rates, estimate_us
from hybrid.dispatch.backends.hopper.kernels import Kernel
from hybrid.dispatch.backends.hopper.workload import Workload
from hybrid.dispatch.backends.triton import cost as triton_cost
from hybrid.dispatch.backends.triton.portable import TritonBackend, estimate_of
from hybrid.dispatch.planning import winners
from hybrid.dispatch.planning.planner import make_plan
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem import Problem
from hybrid.dispatch.problem.arch import Arch, arch_named, arch_of_device
from hybrid.dispatch.problem.options import Options, changed, using
from hybrid.dispatch.problem.plan import Plan
from hybrid.dispatch.problem.validation import normalise

from .draw import draw
from .limits import MAX_FLOP

HOPPER, TRITON = HopperBackend(), TritonBackend()
MODELS = {HOPPER.name: RATES, TRITON.name: triton_cost.RATES}
QUICK = timing.Schedule(rounds=3, pause_s=0.001)
HOPELESS = 1.5  # candidates estimated at over this many times the best are not timed
# Ranking a shape's candidates matters more than predicting their common level.
LEVEL_WEIGHT = 0.3
CONTENDER_POWER = 4  # an error counts for (best time / this candidate's time) to this power
PRIOR_WEIGHT = 0.12  # keeps a rate that the data does not constrain where it is
CARD = "sm_count", "tensor_flops_per_sm", "memory_bandwidth", "clock_mhz", "cluster_reach"

app = typer.Typer(add_completion=False)


class Timed(NamedTuple):
    label: str
    work: Workload
    kernel: Kernel
    slices: int
    us: float

    def estimate_us(self, arch: Arch, rates: Rates) -> float:
        return estimate_us(self.work, self.kernel, self.slices, arch, rates)


class TritonTimed(NamedTuple):
    """It knows its own GPU, so the timings of several GPUs' code can be fitted together."""

    label: str
    estimate: Callable[[triton_cost.Rates], float]
    us: float

    def estimate_us(self, _arch: Arch, rates: triton_cost.Rates) -> float:
        return self.estimate(rates)


class Sample(NamedTuple):
    """One shape's timed candidates."""

    shape: Shape
    timed: list[Timed | TritonTimed]
    torch_us: float | None

    @property
    def best_us(self) -> float:
        return min(candidate.us for candidate in self.timed)


@app.command()
def measure(
    out: Path,
    count: Annotated[int, typer.Option(help="Of the draw, whose calls are timed.")] = 250,
    seed: int = 1,
    candidates: Annotated[int, typer.Option(help="For each shape. Each may be a compile.")] = 8,
    triton: Annotated[bool, typer.Option(help="Time the portable kernel, not Hopper's.")] = False,
    arch: Annotated[str | None, typer.Option(help="Time an older GPU's Triton code.")] = None,
) -> None:
    """Check and time some candidates of each shape of a draw."""
    device, rng, kernel = the_gpu(), random.Random(seed), (TRITON if triton else HOPPER).name
    own = arch_of_device(device.index)
    card = {name: getattr(own, name) for name in CARD}
    if arch and arch_named(arch).name != own.name:
        card["tensor_flops_per_sm"] *= triton_cost.warp_mma_share(own)
    head = {"name": own.device_name, "arch": arch or own.name, "kernel": kernel, "card": card}
    rows: list[dict[str, object]] = []
    shapes = [case.shape for case in draw(count, seed) if case.shape.flops <= MAX_FLOP]
    with using(changed(arch=arch, backend=_options(kernel).backend)):
        plans = {s: _plausible_plans(s, device, candidates, rng, kernel) for s in shapes}
        compile_ahead(plan for listed in plans.values() for plan in listed)
        for shape in progress([s for s in shapes if plans[s]], "Timing"):
            rows.append(_row(shape, plans[shape], device))
            out.write_text(json.dumps(head | {"rows": rows}))


@app.command()
def judge(
    timings: Path,
    seen: Annotated[
        Path | None, typer.Option("--except", help="Leave out the shapes of these timings.")
    ] = None,
) -> None:
    """How far the planner's picks are from the best candidates that were timed."""
    (arch, samples), kernel = load(timings), _kernel_of([timings])
    if seen is not None:
        known = {sample.shape for sample in load(seen)[1]}
        samples = [sample for sample in samples if sample.shape not in known]
        if not samples:
            raise typer.BadParameter(f"it has every shape of {timings}", param_hint="--except")
    labels = (make_plan(_problem(s.shape), arch, _options(kernel)).label for s in samples)
    pairs = zip(samples, labels, strict=True)
    picks = [(s, timed.us) for s, label in pairs for timed in s.timed if timed.label == label]
    _report(f"the planner, whose pick was timed for {len(picks)} of {len(samples)} shapes", picks)
    _report("the rates alone", _picks(samples, arch, MODELS[kernel]))


@app.command()
def fit(
    timings: list[Path], held_out: Annotated[int, typer.Option(help="One shape in this many.")] = 3
) -> None:
    """Print a backend's `Rates`, and how they do on the shapes that were held out."""
    kernel, loaded = _kernel_of(timings), [load(path) for path in timings]
    arch, samples = loaded[0][0], [sample for _, listed in loaded for sample in listed]
    if kernel == HOPPER.name and any(other != arch for other, _ in loaded):
        raise typer.BadParameter("Hopper's rates are fitted to one card at a time")
    spared = [*dict.fromkeys(sample.shape for sample in samples)][::held_out]
    fitted_on = [sample for sample in samples if sample.shape not in spared]
    rates = fit_rates(fitted_on, arch, MODELS[kernel])
    for name, value in rates._asdict().items():
        print(f"{name}: float = {value:.3g}")
    _report("fitted shapes", _picks(fitted_on, arch, rates))
    _report("held-out shapes", _picks([s for s in samples if s.shape in spared], arch, rates))


def load(path: Path) -> tuple[Arch, list[Sample]]:
    """Kernels are stored as winners are, so timings outlive a change in what is generated."""
    stored = json.loads(path.read_text())
    card = stored["card"] | {"cluster_reach": tuple(stored["card"]["cluster_reach"])}
    arch, samples = replace(arch_named(stored.get("arch", "sm_90")), **card), []
    for row in stored["rows"]:
        shape = Shape(**row["shape"])
        problem, timed = _problem(shape), []
        for winner, us in row["us"]:
            if (plan := winners.restore(winner, problem, arch, Options())) is None:
                raise typer.BadParameter(f"{winner} can no longer run {shape}")
            timed.append(_timed(plan, us))
        samples.append(Sample(shape, timed, row["torch_us"]))
    return arch, [sample for sample in samples if sample.timed]


def estimates(sample: Sample, arch: Arch, rates: Any) -> list[float]:
    return [timed.estimate_us(arch, rates) for timed in sample.timed]


def fit_rates(samples: Sequence[Sample], arch: Arch, prior: Any = RATES) -> Any:
    """`prior` is the committed `Rates` of the backend that was timed."""
    start, times = np.log(prior), [np.array([x.us for x in s.timed]) for s in samples]
    # A slow candidate matters too, if the model would pick it.
    beliefs = (np.array(estimates(sample, arch, prior)) for sample in samples)
    weights = [
        np.maximum(us.min() / us, believed.min() / believed) ** CONTENDER_POWER
        for us, believed in zip(times, beliefs, strict=True)
    ]

    def residuals(logs: np.ndarray) -> np.ndarray:
        rates = prior._make(np.exp(logs).tolist())
        pairs = zip(samples, times, strict=True)
        errors = (np.log(estimates(sample, arch, rates) / us) for sample, us in pairs)
        ranking = [
            weight * (error - (1 - LEVEL_WEIGHT) * (weight @ error) / weight.sum())
            for error, weight in zip(errors, weights, strict=True)
        ]
        return np.concatenate([*ranking, PRIOR_WEIGHT * (logs - start)])

    best = least_squares(residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=25)
    return prior._make(np.exp(best.x).tolist())


def _picks(samples: Sequence[Sample], arch: Arch, rates: Any) -> list[tuple[Sample, float]]:
    """The measured time of the candidate with the best estimate."""
    return [(s, s.timed[int(np.argmin(estimates(s, arch, rates)))].us) for s in samples]


def _report(title: str, picks: Sequence[tuple[Sample, float]]) -> None:
    if not picks:
        print(f"{title}: nothing to judge")
        return
    lost = [us / sample.best_us - 1 for sample, us in picks]
    speed_up = statistics.geometric_mean(s.torch_us / us for s, us in picks if s.torch_us)
    print(
        f"{title}: {len(lost)} picks, {statistics.mean(lost):.1%} from the best on average, "
        f"{max(lost):.0%} at worst, {speed_up:.3f} times as fast as torch"
    )


def _row(shape: Shape, plans: Sequence[Plan], device: torch.device) -> dict[str, object]:
    request = request_for(shape, device)
    contenders = [tuner.contender(plan, shape, request) for plan in plans]
    torchs, *ours = contest.compare(shape, contenders, device, QUICK)
    for outcome in ours:
        if outcome.fault:
            print(f"{shape}, {outcome.kernel}: {outcome.fault}")
    pairs = zip(plans, ours, strict=True)
    us = [(winners.describe(plan), outcome.us) for plan, outcome in pairs if outcome.us]
    return {"shape": asdict(shape), "torch_us": torchs.us, "us": us}


def _timed(plan: Plan, us: float) -> Timed | TritonTimed:
    choice = plan.choice
    assert choice is not None
    if plan.kernel == TRITON.name:
        return TritonTimed(plan.label, estimate_of(plan), us)
    work = HOPPER.view(plan.problem, choice.swapped, choice.triangle).work
    return Timed(plan.label, work, Kernel.of(plan.config), choice.slices, us)


def _kernel_of(timings: Sequence[Path]) -> str:
    kernel, *others = {str(json.loads(x.read_text()).get("kernel", HOPPER.name)) for x in timings}
    if others:
        raise typer.BadParameter("these are timings of different kernels")
    return kernel


def _options(kernel: str) -> Options:
    return Options(backend=TRITON.language if kernel == TRITON.name else None)


def _problem(shape: Shape) -> Problem:
    return normalise(request_for(shape).problem)


def _plausible_plans(
    shape: Shape, device: torch.device, count: int, rng: random.Random, kernel: str = HOPPER.name
) -> list[Plan]:
    """The pick and the next best, and as many again by lot, which test what the model believes."""

    def is_bare(plan: Plan) -> bool:
        return plan.kernel == kernel and not (plan.repacks or plan.mirrors)

    pick, *others = tuner.shortlist(shape, device, limit=1000)
    if not is_bare(pick):
        return []
    limit = HOPELESS * (pick.estimate_us or 0)
    others = [plan for plan in others if is_bare(plan) and (plan.estimate_us or 0) <= limit]
    best, rest = others[: count // 2], others[count // 2 :]
    return [pick, *best, *rng.sample(rest, min(len(rest), count - 1 - len(best)))]


if __name__ == "__main__":
    app()
