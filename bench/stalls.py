"""How long a program waits for compiles. Each scenario runs in a process of its own.

    python -m bench.stalls

An empty cache means empty folders for both ours and Triton's. Times are by the wall clock, with the
GPU synchronised, and the CUDA context and torch's own libraries are warmed up first.
"""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from torch import Tensor

import hybrid
from hybrid.cli.common import print_table, run_alone, the_gpu
from hybrid.cli.harness.compiling import fresh_processes

Work = Callable[[], object]

PROMPTS = 1, 5, 17, 40, 77, 130, 250, 411, 700, 1100, 1536, 2047
WEIGHTS = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)  # of a Llama 3 8B layer
RANK = 16


class Step(NamedTuple):
    seconds: float
    waited_s: float  # of those, for a compile


def layer_prompts() -> Iterator[Work]:
    def multiply(inputs: list[Tensor]) -> list[Tensor]:
        return list(map(torch.nn.functional.linear, inputs, weights))

    weights = [_normal(*shape) for shape in WEIGHTS]
    for tokens in PROMPTS:
        yield functools.partial(multiply, [_normal(tokens, k) for _, k in WEIGHTS])


def one_gemm() -> Iterator[Work]:
    a, weight = _normal(512, 4096), _normal(4096, 4096)
    yield lambda: a @ weight.T


def generation() -> Iterator[Work]:
    from examples.models import build, config_of, sample_tokens

    model = build(config_of("llama", layers=2), torch.bfloat16).eval()
    for tokens in PROMPTS[1:-1]:
        prompt = sample_tokens(model, 1, tokens)
        yield functools.partial(model.generate, prompt, max_new_tokens=8, do_sample=False)


class Lora(torch.nn.Module):
    def __init__(self, base: torch.nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Parameter(_normal(RANK, base.in_features) / base.in_features)
        self.up = torch.nn.Parameter(_normal(base.out_features, RANK) / RANK)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base(x) + x @ self.down.T @ self.up.T
        return result


def lora_training() -> Iterator[Work]:
    from examples.models import build, config_of, sample_tokens

    model = build(config_of("llama", layers=2), torch.bfloat16).requires_grad_(False)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)

    def step(tokens: Tensor) -> None:
        model(tokens, labels=tokens).loss.backward()

    for length in 411, 77, 1100, 17, 250, 2047, 40, 700, 130, 1536:
        yield functools.partial(step, sample_tokens(model, 2, length))


class Scenario(NamedTuple):
    steps: Callable[[], Iterator[Work]]
    compile: str = "auto"
    is_warm: bool = False  # an earlier process has filled the cache


SCENARIOS = {
    "prompts": Scenario(layer_prompts),
    "background": Scenario(layer_prompts, compile="background"),
    "generate": Scenario(generation),
    "lora": Scenario(lora_training),
    "warm": Scenario(one_gemm, is_warm=True),
}


def measure(name: str, mode: str, cache: Path) -> tuple[list[Step], int, int]:
    """The steps' times, the kernels compiled and the calls that a stand-in served."""
    os.environ["HYBRID_CACHE_DIR"], os.environ["TRITON_CACHE_DIR"] = str(cache), f"{cache}/triton"
    os.environ["HYBRID_COMPILE"] = mode
    work, steps = list(SCENARIOS[name].steps()), []
    for step in work:
        step()
    torch.cuda.synchronize()
    hybrid.enable()  # as late as can be, so that it has no head start
    for step in work:
        began, waited_s = time.perf_counter(), hybrid.stats().compile_wait_s
        step()
        torch.cuda.synchronize()
        steps.append(Step(time.perf_counter() - began, hybrid.stats().compile_wait_s - waited_s))
    return steps, hybrid.stats().compiles, hybrid.stats().stand_in_calls


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(SCENARIOS))] = None,
) -> None:
    """Print each step's time, with the part that it waited for a compile in brackets."""
    if unknown := set(names or ()) - set(SCENARIOS):
        raise ValueError(f"a scenario must be one of {', '.join(SCENARIOS)}, not {unknown.pop()}")
    typer.echo(f"{torch.cuda.get_device_name(the_gpu())}, {len(os.sched_getaffinity(0))} cores")
    rows = []
    for name in names or SCENARIOS:
        scenario = SCENARIOS[name]
        with tempfile.TemporaryDirectory() as cache:
            for mode in ["wait"] * scenario.is_warm + [scenario.compile]:
                with fresh_processes(1) as process:
                    steps, *counts = process.submit(measure, name, mode, Path(cache)).result()
        times = (f"{x.seconds:.2f}" + f" ({x.waited_s:.2f})" * (x.waited_s > 0) for x in steps)
        rows.append((name, *map(str, counts), "  ".join(times)))
    print_table(("scenario", ">compiles", ">stand-in calls", "seconds for each step"), rows)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


if __name__ == "__main__":
    run_alone(main)
