"""Eager calls, host time included, beside torch's: `python -m bench.host_time`."""

import functools
import itertools
import json
import os
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

import hybrid
from hybrid.cli.common import print_table, run_alone, the_gpu
from hybrid.cli.harness import samples
from hybrid.dispatch.internals import Library, destroy_library
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem.formats import dtype_name
from hybrid.dispatch.problem.options import changed, using
from hybrid.dispatch.runtime.gemm import forget_plans
from hybrid.dropin.aten import original_kernel

from .cliffs import CLIFFS, Cliff, Step
from .draw import draw

RESULTS_FILE = Path(__file__).with_name("host_time.json")
SIZE = 128
CALLS = 200  # between synchronisations: a launch queue holds about 1,000, and would then block
ROUNDS = 51
PLANNED_SHAPES = 300
CLIFF_ROUNDS = 9
WARM_UP_STEPS = 30
ROUND_US = 20_000
PAUSE_S = 0.005  # before each round, to keep under the power limit

Rows = list[dict[str, Any]]
Setting = Callable[[], AbstractContextManager[Any]]


class Contender(NamedTuple):
    name: str
    statement: str
    baseline: str  # the name of torch's equivalent
    backend: str | None = None
    setting: Setting = nullcontext


class Figures(NamedTuple):
    """Medians over the rounds."""

    us: float
    ratio: float  # to the baseline's time in the same round


TORCHS = [
    Contender(name, statement, name)
    for name, statement in [
        ("torch.matmul", "torch.matmul(a, b)"),
        ("a @ b", "a @ b"),
        ("torch.matmul, recording", "torch.matmul(a, trained)"),
        ("F.linear", "F.linear(a, b, bias)"),
    ]
]


def ours(backend: str, is_first_choice: bool = False) -> list[Contender]:
    @contextmanager
    def as_default() -> Iterator[None]:
        """As on a GPU whose first choice this is."""
        with nullcontext() if is_first_choice else using(changed(backend=backend)):
            yield

    @contextmanager
    def enabled() -> Iterator[None]:
        with hybrid.override(), as_default():
            yield

    @contextmanager
    def in_options() -> Iterator[None]:
        with hybrid.override(), hybrid.options(backend=backend):
            yield

    rows = [
        ("hybrid.matmul", "hybrid.matmul(a, b)", "torch.matmul", as_default),
        ("hybrid.matmul, recording", "hybrid.matmul(a, trained)", TORCHS[2].name, as_default),
        ("hybrid.linear", "hybrid.linear(a, b, bias)", "F.linear", as_default),
        ("a @ b, enabled", "a @ b", "a @ b", enabled),
        ("a @ b, enabled, in options()", "a @ b", "a @ b", in_options),
        ("F.linear, enabled", "F.linear(a, b, bias)", "F.linear", enabled),
    ]
    return [Contender(*row[:3], backend, row[3]) for row in rows]


def round_us(contender: Contender, names: dict[str, Any]) -> float:
    timer = timeit.Timer(contender.statement, timer=time.perf_counter, globals=names)
    with contender.setting():
        timer.timeit(10)
        torch.cuda.synchronize()
        before = hybrid.stats().calls
        seconds = timer.timeit(CALLS)
    torch.cuda.synchronize()
    made = {name: n - before[name] for name, n in hybrid.stats().calls.items() if n > before[name]}
    if made != ({contender.backend: CALLS} if contender.backend else {}):
        raise RuntimeError(f"{contender.name} should run on {contender.backend}, and ran {made}")
    return seconds / CALLS * 1e6


def measure(contenders: list[Contender], names: dict[str, Any]) -> dict[Contender, Figures]:
    """The figures of torch's calls, and then of ours.

    A host's speed can change from one second to the next. So each of ours is timed right beside its
    baseline, first and second in turn, and only the two times of one round are ever divided.
    """
    baselines = {contender.name: contender for contender in TORCHS}
    times: dict[Contender, list[float]] = {c: [] for c in (*TORCHS, *contenders)}
    ratios: dict[Contender, list[float]] = {c: [] for c in contenders}
    for index, contender in itertools.product(range(ROUNDS), contenders):
        baseline = baselines[contender.baseline]
        for timed in (contender, baseline) if index % 2 else (baseline, contender):
            times[timed].append(round_us(timed, names))
        ratios[contender].append(times[contender][-1] / times[baseline][-1])
    return {
        c: Figures(statistics.median(us), statistics.median(ratios.get(c, [1.0])))
        for c, us in times.items()
        if us
    }


def warm_calls(device: torch.device) -> Rows:
    """A small bfloat16 product, on each back end that this GPU has."""
    a, b, trained = (torch.randn(SIZE, SIZE, device=device).bfloat16() for _ in range(3))
    names = {"torch": torch, "hybrid": hybrid, "F": torch.nn.functional, "a": a, "b": b}
    names |= {"bias": b[0].clone(), "trained": trained.requires_grad_()}
    first = hybrid.explain(a, b).backend
    backends = [backend for backend in dict.fromkeys([first, "triton"]) if backend != "torch"]
    contenders = [c for backend in backends for c in ours(backend, backend == first)]
    return [
        {"call": c.name, "back end": c.backend or "torch", "us": us, "of torch's": ratio}
        for c, (us, ratio) in measure(contenders, names).items()
    ]


def eager_us(step: Step, steps: int) -> float:
    """The time of a step, whichever of the host and the GPU it waits for."""
    torch.cuda.synchronize()
    time.sleep(PAUSE_S)
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps * 1e6


def race(cliff: Cliff, device: torch.device, switch: Setting) -> dict[str, Any]:
    """A program's time on torch alone, and with something switched on."""
    randn = functools.partial(torch.randn, dtype=cliff.dtype, device=device)
    programs = {side: cliff.make(randn) for side in ("torch", "hybrid")}

    def timed(side: str, steps: int) -> float:
        with switch() if side == "hybrid" else nullcontext():
            return eager_us(programs[side], steps)

    for side in programs:
        timed(side, WARM_UP_STEPS)
    steps = max(round(ROUND_US / max(timed(side, 3) for side in programs)), 3)
    orders = itertools.islice(itertools.cycle(itertools.permutations(programs)), CLIFF_ROUNDS)
    rounds = [{side: timed(side, steps) for side in order} for order in orders]
    return {
        "program": cliff.name + ", only_faster" * cliff.only_faster,
        "dtype": dtype_name(cliff.dtype),
        **{f"{side} us": statistics.median(us[side] for us in rounds) for side in programs},
        "speed-up": statistics.median(us["torch"] / us["hybrid"] for us in rounds),
        "target": cliff.target,
    }


def cliff_row(cliff: Cliff, device: torch.device) -> dict[str, Any]:
    before = hybrid.stats().calls
    row = race(cliff, device, functools.partial(hybrid.override, cliff.only_faster))
    made = {name: n - before[name] for name, n in hybrid.stats().calls.items()}
    return row | {"share of GEMMs ours": 1 - made["torch"] / sum(made.values())}


def cliffs(device: torch.device) -> Rows:
    return [cliff_row(cliff, device) for cliff in CLIFFS]


@contextmanager
def idle_override(device: torch.device) -> Iterator[None]:
    """Kernels that are registered from Python, as ours are, and that only call torch's own."""
    library, key = Library("aten", "IMPL"), device.type.upper()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op in torch.ops.aten.mm.default, torch.ops.aten.addmm.default:
            library.impl(op, original_kernel(op, key), key, allow_override=True)
    try:
        yield
    finally:
        destroy_library(library)


def floors(device: torch.device) -> Rows:
    """What the way through Python costs by itself, in the programs that wait for the host."""
    switch = functools.partial(idle_override, device)
    return [race(cliff, device, switch) for cliff in CLIFFS if cliff.is_host_bound]


def unseen_shapes(device: torch.device) -> Rows:
    """From tensors to a plan, for drawn shapes; and the whole first call, for a known weight."""
    planning = []
    for _, shape, _ in draw(PLANNED_SHAPES, seed=0):
        if not (shape.work.scaling or shape.work.ragged or shape.work.a_dtype):
            a, b, *_ = samples.operands(shape, device)
            planning.append(_us_of(lambda a, b: Request.of(a, b).plan(), a, b))
    x, weight = (torch.randn(2048, 2048, device=device).bfloat16() for _ in range(2))
    counts = range(20, len(x), 16)  # each in a bucket of its own, with the two after it

    def first_calls(offset: int) -> list[float]:
        return [_us_of(hybrid.linear, x[: m + offset], weight) for m in counts]

    first_calls(0)  # compiles and loads their kernels
    forget_plans()
    times = {
        "planning a drawn shape": planning,
        "a call with a new M, the first of its bucket": first_calls(0),
        "the second of its bucket": first_calls(1),
        "a later one": first_calls(2),
    }
    deciles = {name: statistics.quantiles(us, n=10) for name, us in times.items()}
    return [{"what": name, "median us": d[4], "9 in 10 under": d[8]} for name, d in deciles.items()]


def _us_of(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1e6


PARTS = {"warm": warm_calls, "unseen": unseen_shapes, "cliffs": cliffs, "floor": floors}


def host_time(
    out: Annotated[Path, typer.Option()] = RESULTS_FILE,
    part: Annotated[
        list[str] | None, typer.Option(help=f"Only this: {', '.join(PARTS)}. May be repeated.")
    ] = None,
) -> None:
    """Time eager calls beside torch's: warm ones, those of unseen shapes, and awkward programs."""
    if unknown := set(part or ()) - set(PARTS):
        raise typer.BadParameter(f"there is no part {unknown.pop()!r}", param_hint="--part")
    # No stand-in is to be timed. An `options` block would add its own cost to every call.
    os.environ["HYBRID_COMPILE"] = "wait"
    device = the_gpu()
    results: dict[str, Any] = {
        "card": torch.cuda.get_device_name(device),
        "torch": torch.__version__,
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    for name in part or PARTS:
        results[name] = rows = PARTS[name](device)
        print_table(
            [">" * isinstance(value, float) + title for title, value in rows[0].items()],
            ([f"{x:.2f}" if isinstance(x, float) else x for x in row.values()] for row in rows),
        )
        out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    run_alone(host_time)
