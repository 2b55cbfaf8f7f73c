"""`hybrid bench`."""

import statistics
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..dispatch.planning.shape import Shape
from ..dispatch.problem.options import changed
from . import shapes
from .common import (
    BackendOption,
    BatchInvariantOption,
    figure,
    note,
    print_table,
    progress,
    the_gpu,
)
from .harness import contest
from .harness.compiling import compile_ahead
from .harness.equivalents import AS_GIVEN
from .harness.planning import plans_for

# One of each kind: square, training, prefill, decoding, deep K, batched, unaligned, symmetric,
# fused, FP8, int8 and grouped.
SAMPLES = (
    Shape(4096, 4096, 4096),
    Shape(8192, 8192, 2048, layout="nt"),
    Shape(2048, 8192, 8192, layout="tn"),
    Shape(640, 5120, 5120, layout="nt"),
    Shape(4, 5120, 5120, layout="nt"),
    Shape(512, 512, 32768, layout="tn"),
    Shape(512, 512, 64, batch=128, layout="nt"),
    Shape(2048, 30522, 1024, layout="nt"),
    Shape(2048, 2048, 8192, layout="nt", op="symmetric"),
    Shape(4096, 11008, 2048, layout="nt", op="swiglu"),
    Shape(2048, 5120, 5120, dtype="float8_e4m3fn", layout="nt", op="scaled_row"),
    Shape(2048, 5120, 5120, dtype="int8", layout="nt"),
    Shape(8192, 2048, 2048, batch=32, layout="nt", op="grouped"),
)


def bench(
    shapes_file: Annotated[
        Path | None, typer.Argument(metavar="[SHAPES.csv]", help="By default, a few of each kind.")
    ] = None,
    backend: BackendOption = None,
    batch_invariant: BatchInvariantOption = False,
) -> None:
    """Time some shapes beside torch, on the GPU and as eager calls. Exits with 1 if ours fails."""
    listed = shapes.read(shapes_file) if shapes_file else SAMPLES
    options = changed(backend=backend, batch_invariant=batch_invariant or None)
    device = the_gpu()
    compile_ahead(plans_for(listed, device, [options]))

    rows, speedups, eager_speedups, failed = [], [], [], False
    for shape in progress(listed, "Timing"):
        torchs, ours, eager_us = contest.beside_torch(shape, device, options)
        if torchs.fault:
            note(f"warning: torch did not run {shape}: {torchs.fault}")
        elif torchs.kernel != AS_GIVEN:
            note(f"The baseline of {shape} is {torchs.kernel}.")
        speedup = ours.speedup_over(torchs)
        tflops = ours.us and shape.flops / ours.us / 1e6
        times = figure(torchs.us, ".1f"), figure(ours.us, ".1f")
        rates = figure(speedup, ".2f"), figure(tflops, ".0f")
        eager = "-", "-", "-"
        if eager_us:
            eager_speedups.append(eager_us[0] / eager_us[1])
            eager = f"{eager_us[0]:.1f}", f"{eager_us[1]:.1f}", f"{eager_speedups[-1]:.2f}"
        rows.append((str(shape), *times, *rates, *eager, ours.fault or ours.kernel))
        speedups += [speedup] if speedup else []
        failed |= ours.failed

    typer.echo(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    on_the_gpu = ">torch us", ">hybrid us", ">speed-up", ">TFLOP/s"
    as_eager_calls = ">eager torch us", ">eager hybrid us", ">eager speed-up"
    print_table(("shape", *on_the_gpu, *as_eager_calls, "kernel"), rows)
    if speedups:
        mean = statistics.geometric_mean(speedups)
        typer.echo(f"Geometric mean {mean:.2f}, over the {len(speedups)} that both ran.")
    if eager_speedups:
        mean = statistics.geometric_mean(eager_speedups)
        typer.echo(f"As eager calls, host time included, {mean:.2f} over {len(eager_speedups)}.")
    if failed:
        raise typer.Exit(1)
