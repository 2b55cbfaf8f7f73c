"""The examples' step times with and without `enable()`: `python -m bench.models`."""

import functools
import json
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

import hybrid
from examples.generate import Decoder, captured
from examples.models import NAMES, build, config_of, sample_tokens
from examples.train import make_step
from hybrid.cli.common import print_table, run_alone, the_gpu

RESULTS_FILE = Path(__file__).with_name("models.json")
ROUNDS = 5
TRAINING_BATCH, TRAINING_LENGTH, TRAINING_STEPS = 16, 1024, 3
DECODING_BATCH, PROMPT_LENGTH, DECODING_STEPS = 8, 128, 32

Step = Callable[[], Any]


class Timing(NamedTuple):
    model: str
    task: str
    tokens: int  # in one step
    torch_ms: float
    hybrid_ms: float
    calls: dict[str, int]  # GEMMs by back end; a graph's are counted once

    def figures(self) -> dict[str, float]:
        return {
            "torch_tokens_per_s": self.tokens / self.torch_ms * 1e3,
            "hybrid_tokens_per_s": self.tokens / self.hybrid_ms * 1e3,
            "speedup": self.torch_ms / self.hybrid_ms,
        }


def race(prepare: Callable[[], Step], steps: int) -> tuple[float, float, dict[str, int]]:
    """Median wall-clock ms of a step, without and with the drop-in, over interleaved rounds."""
    before = hybrid.stats().calls
    settings: list[Any] = [nullcontext, hybrid.override]
    sides: list[tuple[Any, Step, list[float]]] = []
    for setting in settings:
        with setting():
            sides.append((setting, prepare(), []))
    for index in range(ROUNDS + 1):  # round 0 compiles and warms up
        for setting, step, times in sides[:: -1 if index % 2 else 1]:
            with setting():
                times.append(_step_ms(step, steps))
    torchs, ours = (statistics.median(times[1:]) for _, _, times in sides)
    return torchs, ours, {name: n - before[name] for name, n in hybrid.stats().calls.items()}


def _step_ms(step: Step, steps: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps * 1e3


def time_training(name: str, layers: int) -> Timing:
    model = build(config_of(name, layers), torch.float32)
    tokens = sample_tokens(model, TRAINING_BATCH, TRAINING_LENGTH)
    step = functools.partial(make_step(model), tokens)
    return Timing(name, "training", tokens.numel(), *race(lambda: step, TRAINING_STEPS))


def time_decoding(name: str, layers: int) -> Timing:
    model = build(config_of(name, layers), torch.bfloat16)
    prompt = sample_tokens(model, DECODING_BATCH, PROMPT_LENGTH)
    decoders = []  # a graph does not keep its tensors alive

    def prepare() -> Step:
        decoders.append(Decoder(model, prompt, (ROUNDS + 1) * DECODING_STEPS + 8))
        return captured(decoders[-1].step)

    return Timing(name, "decoding", DECODING_BATCH, *race(prepare, DECODING_STEPS))


def models(
    layers: Annotated[int, typer.Option(min=1)] = 4,
    out: Annotated[Path, typer.Option()] = RESULTS_FILE,
) -> None:
    """Time bfloat16 training, and decoding under CUDA graphs, for GPT-2 and a Llama shape."""
    card = torch.cuda.get_device_name(the_gpu())
    timings = [task(name, layers) for name in NAMES for task in (time_training, time_decoding)]
    columns = ">torch ms", ">hybrid ms", ">torch tokens/s", ">hybrid tokens/s", ">speed-up"
    specs = ".3f", ".3f", ",.0f", ",.0f", ".2f"
    print_table(
        ["model", "task", *columns],
        (
            [t.model, t.task, *map(format, (t.torch_ms, t.hybrid_ms, *t.figures().values()), specs)]
            for t in timings
        ),
    )
    rows = [timing._asdict() | timing.figures() for timing in timings]
    results = {"card": card, "torch": torch.__version__, "layers": layers, "rows": rows}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    run_alone(models)
