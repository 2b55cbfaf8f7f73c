"""The trials that a kind of kernel must pass, and their tensors."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ...cute_kernels.spec import ConfigError
from ..backends.base import Backend
from ..backends.blackwell.adapter import BlackwellBackend, MenuEntry
from ..backends.splits import usable_splits
from ..planning import planner
from ..problem import VECTOR_BYTES, Problem, round_up
from ..problem.arch import Arch
from ..problem.epilogue.graph import Graph
from ..problem.formats import TF32
from ..problem.lowering import Layout, input_shape, lower, output_shape
from ..problem.options import Options
from ..problem.plan import Choice, Plan
from ..problem.scaling import lower_scales
from ..problem.validation import normalise, validate
from .kinds import Kind
from .trial import Guarded, Trial

T = TypeVar("T")

# Sizes that end in a partial tile each way, give each worker enough tiles to reuse both of its
# accumulators, and take the deepest ring of stages round more than once.
SM_COUNT = 4
BATCH = 2
WHOLE_TILES = 2
EDGE = 24
K = 1096
LONG_K = 4168  # an odd number of promoted runs, and more than one in each slice
SLICES = 3
GUARD = 8  # lines and columns of NaN around an output

# Whether a, b and the output are transposed. Successive trials take them in turn.
LAYOUTS = (False, True, False), (True, False, True), (False, False, False), (True, True, False)

# Whether a and b have a scale for each line, and not one for the tensor. Each serves two trials.
SCALINGS = (True, True), (False, False), (True, False)

# Factors of a and b, in turn along K. Three parts by one, and two by two, need all six products.
PART_FACTORS = (2**17 + 2**9 + 1, 1), (1, 2**17 + 2**9 + 1), (2**8 + 1, 2**8 + 1)
PART_SPACING = 16  # between the terms of a sum, of which under 128 keep it exact


def menu_of(backend: Backend, kind: Kind) -> tuple[MenuEntry, ...]:
    assert isinstance(backend, BlackwellBackend)
    return backend.menu_for(
        kind.graphs[0].gated, kind.row_sums[0] is not None, kind.graphs[0].reduces
    )


def trials(
    backend: Backend, menu: Sequence[MenuEntry], kind: Kind, arch: Arch, device: torch.device
) -> Iterator[Trial]:
    """One for each entry of the menu that has kernels of this kind."""
    arch, turn = replace(arch, sm_count=SM_COUNT), 0
    for tiling, swapped, modes in menu:
        offered = None, *usable_splits(kind.graphs[0], modes)
        if splits := [split for split in kind.splits if split in offered]:
            split = _in_turn(splits, turn)
            choice = Choice(tiling, swapped, split, SLICES if split else 1)
            with contextlib.suppress(ConfigError):  # such as a tile too wide to promote
                yield _trial(backend, choice, kind, turn, arch, device)
                turn += 1


def _trial(
    backend: Backend, choice: Choice, kind: Kind, turn: int, arch: Arch, device: torch.device
) -> Trial:
    # These move on by one more after each round, so that they do not keep step with the rest.
    graph = _in_turn(kind.graphs, turn + turn // len(kind.graphs))
    row_sums = _in_turn(kind.row_sums, turn + turn // len(kind.row_sums))
    dtype, b_dtype = _in_turn(kind.dtypes, turn), _in_turn(kind.b_dtypes or kind.dtypes, turn)
    out_dtype, tiling = kind.out_dtype or dtype, choice.tiling
    m, n = WHOLE_TILES * tiling.tile_m + EDGE, WHOLE_TILES * tiling.tile_n + EDGE
    m, n = (n, m) if choice.swapped else (m, n)
    k, width = LONG_K if kind.long_k else K, n * graph.halves
    a_transposed, b_transposed, out_transposed = _in_turn(LAYOUTS, turn)

    def integers(dtype: torch.dtype, rows: int, cols: int, transposed: bool = False) -> Tensor:
        if transposed:
            return integers(dtype, cols, rows).mT
        pitch = round_up(cols, VECTOR_BYTES // dtype.itemsize)
        return torch.randint(-3, 4, (BATCH, rows, pitch)).to(dtype).to(device)[..., :cols]

    a = integers(dtype, m, k, a_transposed)
    b = integers(b_dtype, k, width, b_transposed or graph.gated)
    b = b[0] if graph.gated else b
    if kind.is_bf16x3:
        _give_parts(a, b)
    scales = _scales(m, n, _in_turn(SCALINGS, turn // 2), device) if kind.scales else ()
    inputs = []
    for index, name in enumerate(graph.inputs):
        rows, cols = input_shape(index, graph, (m, width))
        is_bias = name == "addend" and turn % 2
        inputs.append(integers(out_dtype, 1 if is_bias else rows, cols))
    outputs = _outputs(
        graph, (BATCH, m, width), out_dtype, device, out_transposed, kind.odd_out_pitch
    )

    layouts = (Layout.of(x) for x in (a, b, *(output.view for output in outputs)))
    problem = lower(*layouts, graph=graph, inputs=[Layout.of(x) for x in inputs])
    if dtype == torch.float32 and not kind.is_bf16x3:
        problem = problem.with_format(TF32)
    if scales:
        problem = problem.with_scales(*lower_scales(a, b, *scales, problem.batch))
    if row_sums:
        problem = problem._replace(row_sums=row_sums)
        outputs.append(_guarded_vectors((BATCH, m), device))
    plan = _plan(backend, normalise(problem), choice, kind, arch)
    return Trial(plan, graph, a, b, scales, tuple(inputs), tuple(outputs))


def _plan(backend: Backend, problem: Problem, choice: Choice, kind: Kind, arch: Arch) -> Plan:
    ways = backend.ways(problem, arch, Options(backend.language))
    way = next(way for way in ways if (way.form == "bf16x3") == kind.is_bf16x3)
    way = way._replace(reduces=problem.graph.reduces)
    return planner.realise(
        planner.Candidate(0.0, backend, way, validate(problem, way), choice), arch
    )


def _give_parts(a: Tensor, b: Tensor) -> None:
    rows, ks = (torch.arange(size) for size in a.shape[-2:])
    a_factors, b_factors = torch.tensor(PART_FACTORS)[ks % len(PART_FACTORS)].unbind(-1)
    is_term = (rows[:, None] + ks) % PART_SPACING == 0
    a.sign_().mul_((a_factors * is_term).to(a))
    b.sign_().mul_(b_factors[:, None].to(b))


def _scales(
    m: int, n: int, per_line: tuple[bool, bool], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Small integers, which keep the results exact. None is 1, which a kernel could leave out."""
    shapes = (BATCH, m, 1) if per_line[0] else (), (BATCH, 1, n) if per_line[1] else ()
    of_a, of_b = (torch.randint(2, 6, shape).float().to(device) for shape in shapes)
    return of_a, of_b


def _guarded(
    m: int, n: int, dtype: torch.dtype, device: torch.device, transposed: bool, odd_pitch: bool
) -> Guarded:
    lines, length = (n, m) if transposed else (m, n)
    shape = BATCH, lines + 2 * GUARD, length + 2 * GUARD + odd_pitch
    buffer = torch.empty(shape, dtype=dtype, device=device)
    view = buffer.narrow(1, GUARD, lines).narrow(2, GUARD, length)
    return Guarded(view.mT if transposed else view, buffer)


def _outputs(
    graph: Graph, product: tuple[int, ...], dtype: torch.dtype, device: torch.device, *layout: bool
) -> list[Guarded]:
    shapes = (output_shape(result, graph.gated, product) for result in graph.results)
    return [
        _guarded_vectors(shape, device)
        if result.axis
        else _guarded(shape[1], shape[2], result.dtype or dtype, device, *layout)
        for result, shape in zip(graph.results, shapes, strict=True)
    ]


def _guarded_vectors(shape: tuple[int, ...], device: torch.device) -> Guarded:
    buffer = torch.empty(math.prod(shape) + 2 * GUARD, dtype=torch.float32, device=device)
    return Guarded(buffer[GUARD:-GUARD].view(shape), buffer)


def _in_turn(members: Sequence[T], turn: int) -> T:
    return members[turn % len(members)]
