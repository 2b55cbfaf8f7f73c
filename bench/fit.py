"""Fit the Hopper cost model, and judge its picks on other shapes: `python -m bench.fit`."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
import typer
from scipy.optimize import least_squares

from hybrid.cli.common import progress, the_gpu
from hybrid.dispatch import executor
from hybrid.dispatch.arch import ARCHS, Arch, arch_of_device
from hybrid.dispatch.families.registry import FAMILIES
from hybrid.dispatch.families.sm90_cost import Rates, estimate_us
from hybrid.dispatch.families.sm90_workload import Workload
from hybrid.dispatch.options import Options
from hybrid.dispatch.plan import Choice, Plan
from hybrid.dispatch.request import Request
from hybrid.dispatch.shape import Shape
from hybrid.dispatch.validation import normalise
from hybrid.harness import timing
from hybrid.harness.compiling import compile_ahead
from hybrid.harness.planning import request_for
from hybrid.harness.tuner import shortlist

from . import cases
from .model_shapes import Gemm, draw

HOPPER = FAMILIES["sm90"]
QUICK = timing.Schedule(rounds=3)
GRAPH_US = 400
INPUT_SETS = 48
HOPELESS = 2.0  # candidates estimated at over this many times the best are not timed
# Ranking a shape's candidates matters more than predicting their common level.
LEVEL_WEIGHT = 0.3
CONTENDER_POWER = 4  # an error counts for (best time / this candidate's time) to this power
PRIOR_WEIGHT = 0.03  # keeps a rate that the data does not constrain where it is

app = typer.Typer(add_completion=False)


class Sample(NamedTuple):
    """One shape's timed candidates."""

    gemm: Gemm
    work: Workload
    choices: list[Choice]
    us: list[float]
    torch_us: float


@app.command()
def measure(out: Path, count: int = 300, seed: int = 1) -> None:
    """Time the candidates of shapes drawn from model sizes. None is a case of the benchmark."""
    device = the_gpu()
    benchmarked = [case.shape for case in cases.load()]
    gemms = draw(count, seed, {Gemm(s.layout, s.m, s.n, s.k, s.batch) for s in benchmarked})
    plans = {gemm: _plausible_plans(gemm, device) for gemm in gemms}
    compile_ahead(plan for listed in plans.values() for plan in listed)

    arch = arch_of_device(device.index)
    rows: list[dict[str, object]] = []
    for gemm in progress(gemms, "Timing"):
        rows.append({"gemm": gemm, "us": _time(gemm, plans[gemm], device)})
        card = {"card": arch.device_name, "sms": arch.sm_count, "bandwidth": arch.memory_bandwidth}
        out.write_text(json.dumps(card | {"rows": rows}))


@app.command()
def judge(
    timings: Path,
    seen: Annotated[
        Path | None, typer.Option("--except", help="Leave out the shapes of these timings.")
    ] = None,
) -> None:
    """How far the committed model's picks are from the best candidates."""
    arch, samples = load(timings)
    if seen is not None:
        known = {sample.gemm for sample in load(seen)[1]}
        samples = [sample for sample in samples if sample.gemm not in known]
        if not samples:
            raise typer.BadParameter(f"it has every shape of {timings}", param_hint="--except")
    _report("committed rates", samples, arch, Rates())


@app.command()
def fit(
    timings: Path, held_out: Annotated[int, typer.Option(help="One shape in this many.")] = 3
) -> None:
    """Print rates for `sm90_cost.Rates`, and how they do on the shapes that were held out."""
    arch, samples = load(timings)
    fitted_on = [sample for i, sample in enumerate(samples) if i % held_out]
    rates = fit_rates(fitted_on, arch)
    for name, value in rates._asdict().items():
        print(f"{name}: float = {value:.3g}")
    _report("fitted shapes", fitted_on, arch, rates)
    _report("held-out shapes", samples[::held_out], arch, rates)


def load(path: Path) -> tuple[Arch, list[Sample]]:
    stored = json.loads(path.read_text())
    arch = replace(ARCHS["sm_90"], sm_count=stored["sms"], memory_bandwidth=stored["bandwidth"])
    samples = []
    for row in stored["rows"]:
        gemm = Gemm(*row["gemm"])
        a, b, _ = _shape(gemm).tensors("meta")
        problem, times = normalise(Request.of(a, b).problem), row["us"]
        timed = [c for _, c in HOPPER.candidates(problem, arch, Options()) if str(c) in times]
        us = [times[str(choice)] for choice in timed]
        samples.append(Sample(gemm, Workload.of(problem, arch), timed, us, times["torch"]))
    return arch, [sample for sample in samples if sample.choices]


def estimates(sample: Sample, arch: Arch, rates: Rates) -> list[float]:
    views = sample.work, sample.work.T
    return [estimate_us(views[c.swapped], c, arch.sm_count, rates) for c in sample.choices]


def fit_rates(samples: Sequence[Sample], arch: Arch) -> Rates:
    start = np.log(Rates())
    weights = [np.divide(min(s.us), s.us) ** CONTENDER_POWER for s in samples]

    def residuals(logs: np.ndarray) -> np.ndarray:
        rates = Rates(*np.exp(logs).tolist())
        errors = (np.log(np.divide(estimates(s, arch, rates), s.us)) for s in samples)
        ranking = [
            weight * (error - (1 - LEVEL_WEIGHT) * (weight @ error) / weight.sum())
            for error, weight in zip(errors, weights, strict=True)
        ]
        return np.concatenate([*ranking, PRIOR_WEIGHT * (logs - start)])

    best = least_squares(residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=25)
    return Rates(*np.exp(best.x).tolist())


def picked_us(sample: Sample, arch: Arch, rates: Rates) -> float:
    """The measured time of the candidate that the model would choose."""
    return sample.us[int(np.argmin(estimates(sample, arch, rates)))]


def _report(title: str, samples: Sequence[Sample], arch: Arch, rates: Rates) -> None:
    picks = [(sample, picked_us(sample, arch, rates)) for sample in samples]
    lost = [us / min(sample.us) - 1 for sample, us in picks]
    speed_up = statistics.geometric_mean(sample.torch_us / us for sample, us in picks)
    print(
        f"{title}: {len(lost)} picks, {statistics.mean(lost):.1%} from the best on average, "
        f"{max(lost):.0%} at worst, {speed_up:.3f} times as fast as torch"
    )


def _shape(gemm: Gemm) -> Shape:
    return Shape(gemm.m, gemm.n, gemm.k, gemm.batch, layout=gemm.layout)


def _plausible_plans(gemm: Gemm, device: torch.device) -> list[Plan]:
    plans = [plan for plan in shortlist(_shape(gemm), device) if plan.kernel == HOPPER.name]
    limit = HOPELESS * (plans[0].estimate_us or 0)
    return [plan for plan in plans if (plan.estimate_us or 0) <= limit]


def _time(gemm: Gemm, plans: Sequence[Plan], device: torch.device) -> dict[str, float]:
    torch.cuda.empty_cache()
    shape = _shape(gemm)
    sets, result = timing.input_sets(shape, device, INPUT_SETS), request_for(shape, device).result

    def call_of(run: executor.Execute) -> timing.Call:
        return lambda a, b, _: run(a, b, None, 1.0, 1.0, None)

    calls = {"torch": lambda a, b, _: a @ b}
    calls |= {str(plan.choice): call_of(executor.bind(plan, result, device)) for plan in plans}
    recordings: list[timing.Recording] = []
    for call in calls.values():
        recordings.append(timing.record(call, sets, next(iter(recordings), None), GRAPH_US))
    return dict(zip(calls, timing.race(recordings, QUICK), strict=True))


if __name__ == "__main__":
    app()
