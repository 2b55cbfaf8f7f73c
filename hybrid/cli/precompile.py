"""`hybrid precompile`."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..dispatch.compiler.cache import Files, cache_dir
from ..dispatch.compiler.job import Job
from ..dispatch.compiler.kernel import Kernel
from ..dispatch.health import BuildError, summary
from ..dispatch.planning.shape import DTYPES, LAYOUTS, Shape
from ..dispatch.problem.options import using
from ..dispatch.runtime.kernels import kernels_of
from ..dispatch.runtime.stand_ins import general_kernels
from . import shapes
from .common import ArchOption, BackendOption, BatchInvariantOption, note, planning_target, progress
from .harness.compiling import compile_all
from .harness.planning import request_for

# The (outputs, inputs) of transformer layers, from a small model's to a large one's.
LAYERS = (1024, 1024), (3072, 768), (2048, 8192), (4096, 4096), (16384, 4096), (8192, 28672)
TOKENS = 1, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 4096, 8192, 16384
TRAINING_TOKENS = 1024  # the fewest for which backward passes are worth compiling


def precompile(
    shapes_file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[SHAPES.csv]", help="By default, the general kernels and common layers."
        ),
    ] = None,
    arch: ArchOption = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each kernel's .ptx here.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="Of the default shapes.")] = "bfloat16",
    backend: BackendOption = None,
    batch_invariant: BatchInvariantOption = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="By default, one per core.")] = None,
) -> None:
    """Fill the disk cache with some shapes' kernels, in parallel. Needs no GPU."""
    listed = shapes.read(shapes_file) if shapes_file else list(common_shapes(dtype))
    general = [] if shapes_file else every_kind()
    device, options = planning_target(
        arch=arch, backend=backend, batch_invariant=batch_invariant or None
    )
    with using(options):
        plans = [request_for(shape, device).plan() for shape in listed]
        gpu = request_for(Shape(1, 1, 1), device).arch()
        kinds = [request_for(shape, device).problem for shape in general]
    assert gpu is not None
    kernels = list(dict.fromkeys([*general_kernels(kinds, gpu, options), *kernels_of(plans)]))
    if torchs := [plan for plan in plans if plan.backend == "torch"]:
        note(f"{len(torchs)} of {len(plans)} shapes go to torch: {torchs[0].reason}")
    if dump:
        dump.mkdir(parents=True, exist_ok=True)

    built: list[Job] = []
    for job in progress(compile_all(kernels, jobs), "Compiling", len(kernels)):
        try:
            files = job.files()
        except BuildError as error:
            note(f"error: {job.kernel} did not compile: {summary(error)}")
            continue
        built.append(job)
        if dump:
            _write_ptx(dump, gpu.name, job.kernel, files)
    cached = sum(job.was_cached for job in built)
    typer.echo(f"{len(built) - cached} kernels compiled, {cached} already in {cache_dir()}")
    if len(built) < len(kernels):
        raise typer.Exit(1)


def common_shapes(dtype: str) -> Iterator[Shape]:
    """Linear layers from decoding to training, and plain square products."""
    like = shapes.parse("1", "1", "1", dtype=dtype)
    for tokens, (outputs, inputs) in itertools.product(TOKENS, LAYERS):
        yield replace(like, m=tokens, n=outputs, k=inputs, layout="nt")
        if tokens >= TRAINING_TOKENS:
            yield replace(like, m=tokens, n=inputs, k=outputs, layout="nn")
            yield replace(like, m=outputs, n=inputs, k=tokens, layout="tn")
            yield replace(like, m=tokens, n=tokens, k=tokens)


def every_kind() -> Iterator[Shape]:
    """Products of each dtype and layout, and linear layers with a bias."""
    for dtype, layout, (n, k) in itertools.product(DTYPES, LAYOUTS, LAYERS[::3]):
        if dtype != "float8_e5m2":  # which no product has on both sides
            shape = shapes.parse(str(TRAINING_TOKENS), str(n), str(k), dtype=dtype, layout=layout)
            yield shape
            if layout == "nt" and dtype != "int8":
                yield replace(shape, bias=True)


def _write_ptx(folder: Path, arch: str, kernel: Kernel, files: Files) -> None:
    # Configs that differ can print alike, so a digest tells them apart.
    digest = hashlib.sha256(repr(kernel.config).encode()).hexdigest()[:8]
    stem = re.sub(r"\W+", "-", f"{arch} {kernel} {digest}")
    # A config may have several kernels, such as a GEMM and its reduction.
    for index, name in enumerate(name for name in files if name.endswith(".ptx")):
        (folder / f"{stem}{f'-{index}' if index else ''}.ptx").write_bytes(files[name])
