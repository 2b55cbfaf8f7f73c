"""Host time of a warm call, beside torch's: `python -m bench.host_time`."""

import itertools
import json
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

import hybrid
from hybrid.cli.common import print_table, run_alone, the_gpu
from hybrid.dispatch.options import changed, using
from hybrid.dispatch.request import Request
from hybrid.dispatch.shape import Shape

from .model_shapes import draw

RESULTS_FILE = Path(__file__).with_name("host_time.json")
SIZE = 128
CALLS = 200  # between synchronisations: a launch queue holds about 1,000, and would then block
ROUNDS = 51
PLANNED_SHAPES = 300


class Contender(NamedTuple):
    name: str
    statement: str
    baseline: str  # the name of torch's equivalent
    backend: str | None = None
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext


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


def ours(backend: str) -> list[Contender]:
    @contextmanager
    def as_default() -> Iterator[None]:
        """As on a GPU whose first choice this is."""
        with using(changed(backend=backend)):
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


def planning_us(device: torch.device) -> list[float]:
    """How long each of some unseen shapes takes from its tensors to its plan."""
    times = []
    for layout, m, n, k, batch in draw(PLANNED_SHAPES, seed=0):
        a, b, _ = Shape(m, n, k, batch, layout=layout).tensors(device)
        start = time.perf_counter()
        Request.of(a, b).plan()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def host_time(
    out: Annotated[Path, typer.Option()] = RESULTS_FILE,
) -> None:
    """Time the host's side of a small bfloat16 product, on each back end that this GPU has."""
    device = the_gpu()
    a, b, trained = (torch.randn(SIZE, SIZE, device=device).bfloat16() for _ in range(3))
    names = {"torch": torch, "hybrid": hybrid, "F": torch.nn.functional, "a": a, "b": b}
    names |= {"bias": b[0].clone(), "trained": trained.requires_grad_()}
    backends = dict.fromkeys([hybrid.explain(a, b).backend, "triton"])
    contenders = [c for backend in backends if backend != "torch" for c in ours(backend)]

    rows = [
        {"call": c.name, "backend": c.backend or "torch", **figures._asdict()}
        for c, figures in measure(contenders, names).items()
    ]
    print_table(
        ["call", "back end", ">us", ">of torch's"],
        ([f"{r['call']}", f"{r['backend']}", f"{r['us']:.2f}", f"{r['ratio']:.2f}"] for r in rows),
    )
    deciles = statistics.quantiles(planning_us(device), n=10)
    print(
        f"Planning an unseen shape: median {deciles[4]:.0f} us, 9 in 10 under {deciles[8]:.0f} us"
    )
    results: dict[str, Any] = {
        "card": torch.cuda.get_device_name(device),
        "torch": torch.__version__,
        "rows": rows,
    }
    results["planning_us"] = {"median": deciles[4], "ninth_decile": deciles[8]}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    run_alone(host_time)
