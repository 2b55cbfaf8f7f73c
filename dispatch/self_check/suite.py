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
from ..backends.blackwell.candidates import Candidate
from ..backends.splits import usable_splits
from ..planning import planner
from ..problem import VECTOR_BYTES, Problem, Ragged, round_up
from ..problem.arch import Arch
from ..problem.epilogue.graph import Graph
from ..problem.formats import E2M1_PAIR, E8M0, TF32
from ..problem.lowering import Layout, input_shape, lower, lower_groups, output_shape, spread
from ..problem.microscaling import with_microscales
from ..problem.options import Options
from ..problem.plan import Choice, Plan
from ..problem.scaling import lower_scales
from ..problem.validation import normalise, validate
from .kinds import Kind, Scaling
from .trial import E2M1_INTEGERS, Guarded, Trial

T = TypeVar("T")

# Sizes that end in a partial tile each way, give each worker enough tiles to reuse both of its
# accumulators, and take the deepest ring of stages round more than once.
SM_COUNT = 4
BATCH = 2
GROUPS = 4
WHOLE_TILES = 2
EDGE = 24
K = 1096
LONG_K = 4168  # an odd number of promoted runs, and more than one in each slice
SLICES = 3
GUARD = 8  # lines and columns of NaN around an output

# Whether a, b and the output are transposed. Successive trials take them in turn.
LAYOUTS = (False, True, False), (True, False, True), (False, False, False), (True, True, False)

# Factors of a and b, in turn along K. Three parts by one, and two by two, need all six products.
PART_FACTORS = (2**17 + 2**9 + 1, 1), (1, 2**17 + 2**9 + 1), (2**8 + 1, 2**8 + 1)
PART_SPACING = 16  # between the terms of a sum, of which under 128 keep it exact


def trials(
    backend: Backend, sample: Sequence[Candidate], kind: Kind, arch: Arch, device: torch.device
) -> Iterator[Trial]:
    """One for each candidate that has kernels of this kind."""
    arch, turn = replace(arch, sm_count=SM_COUNT), 0
    for tiling, swapped, modes in sample:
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

    ragged = _in_turn(kind.ragged, turn)
    # The operand that groups cut into rows or columns is shared by them, and runs along K.
    stack = (GROUPS if ragged else BATCH,)
    a_stack = () if ragged in ("m", "k") else stack
    b_stack = () if ragged in ("n", "k") or graph.gated else stack
    out_stack = () if ragged in ("m", "n") else stack

    a_transposed = a_transposed and not (ragged == "m" or dtype == E2M1_PAIR)
    b_transposed = b_transposed or ragged == "n" or dtype == E2M1_PAIR or graph.gated
    a = _integers((*a_stack, m, k), dtype, device, a_transposed)
    b = _integers((*b_stack, k, width), b_dtype, device, b_transposed)
    if kind.is_bf16x3:
        _give_parts(a, b)
    is_scaled = kind.scalings and dtype.itemsize == 1
    scaling = _in_turn(kind.scalings, turn // 2) if is_scaled else None
    scales = _scales((*a_stack, m, k), (*b_stack, k, width), scaling, device) if scaling else ()
    inputs = []
    for index, name in enumerate(graph.inputs):
        rows, cols = input_shape(index, graph, (m, width))
        is_bias = name == "addend" and turn % 2
        inputs.append(_integers((*out_stack, 1 if is_bias else rows, cols), out_dtype, device))
    product = *out_stack, m, width
    outputs = _outputs(graph, product, out_dtype, device, out_transposed, kind.odd_out_pitch)

    problem = _lower(a, b, graph, inputs, [output.view for output in outputs], product, ragged)
    if dtype == torch.float32 and not kind.is_bf16x3:
        problem = problem.with_format(TF32)
    if kind.is_microscaled:
        problem = with_microscales(problem, a, b, scales)
    elif scales:
        problem = problem.with_scales(*lower_scales(a, b, *scales, problem.batch, ragged))
    if row_sums:
        problem = problem._replace(row_sums=row_sums)
        outputs.append(_guarded_vectors((BATCH, m), device))
    plan = _plan(backend, normalise(problem), choice, kind, arch)
    offsets = _offsets({"m": m, "n": n, "k": k}[ragged], device) if ragged else None
    return Trial(plan, graph, a, b, scaling, scales, tuple(inputs), offsets, tuple(outputs))


def _lower(
    a: Tensor,
    b: Tensor,
    graph: Graph,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    product: tuple[int, ...],
    ragged: Ragged | None,
) -> Problem:
    left, right, *of_inputs = map(Layout.of, (a, b, *inputs))
    of_outputs = [Layout.of(x) for x in outputs]
    if ragged is None:
        return lower(left, right, *of_outputs, graph=graph, inputs=of_inputs)
    others = spread(graph, product, of_inputs, of_outputs)
    return lower_groups(GROUPS, left, right, others, graph)._replace(ragged=ragged)


def _plan(backend: Backend, problem: Problem, choice: Choice, kind: Kind, arch: Arch) -> Plan:
    ways = backend.ways(problem, arch, Options(backend.language))
    way = next(way for way in ways if (way.form == "bf16x3") == kind.is_bf16x3)
    way = way._replace(reduces=problem.graph.reduces)
    return planner.realise(
        planner.Candidate(0.0, backend, way, validate(problem, way), choice), arch
    )


def _integers(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, transposed: bool = False
) -> Tensor:
    *stack, rows, cols = shape
    if transposed:
        return _integers((*stack, cols, rows), dtype, device).mT
    if dtype == E2M1_PAIR:
        pitch = round_up(cols // 2, VECTOR_BYTES)
        codes = torch.tensor(list(E2M1_INTEGERS), dtype=torch.uint8)
        low, high = codes[torch.randint(len(codes), (2, *stack, rows, pitch))]
        pairs: Tensor = low | high << 4
        return pairs.to(device).view(dtype)[..., : cols // 2]
    pitch = round_up(cols, VECTOR_BYTES // dtype.itemsize)
    return torch.randint(-3, 4, (*stack, rows, pitch)).to(dtype).to(device)[..., :cols]


def _offsets(total: int, device: torch.device) -> Tensor:
    """A tiny group, an empty one, two that start at odd places, and a rest that is in none."""
    return torch.tensor([3, 3, total // 2 + 9, total - 11], dtype=torch.int32, device=device)


def _give_parts(a: Tensor, b: Tensor) -> None:
    rows, ks = (torch.arange(size) for size in a.shape[-2:])
    a_factors, b_factors = torch.tensor(PART_FACTORS)[ks % len(PART_FACTORS)].unbind(-1)
    is_term = (rows[:, None] + ks) % PART_SPACING == 0
    a.sign_().mul_((a_factors * is_term).to(a))
    b.sign_().mul_(b_factors[:, None].to(b))


def _scales(
    a: tuple[int, ...], b: tuple[int, ...], scaling: Scaling, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Small integers, which keep the results exact. None is 1, which a kernel could leave out."""

    def of(shape: tuple[int, ...], sharing: tuple[int | None, int | None]) -> Tensor:
        counts = (-(-size // (n or size)) for size, n in zip(shape[-2:], sharing, strict=True))
        values = torch.randint(2, 6, (*shape[:-2], *counts) if any(sharing) else ())
        values = values & 6 if scaling.dtype == E8M0 else values  # which has only powers of two
        return values.float().to(scaling.dtype).to(device)

    return of(a, scaling.of_a), of(b, scaling.of_b)


def _guarded(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    transposed: bool,
    odd_pitch: bool,
) -> Guarded:
    *stack, m, n = shape
    lines, length = (n, m) if transposed else (m, n)
    padded = *stack, lines + 2 * GUARD, length + 2 * GUARD + odd_pitch
    buffer = torch.empty(padded, dtype=dtype, device=device)
    view = buffer.narrow(-2, GUARD, lines).narrow(-1, GUARD, length)
    return Guarded(view.mT if transposed else view, buffer)


def _outputs(
    graph: Graph, product: tuple[int, ...], dtype: torch.dtype, device: torch.device, *layout: bool
) -> list[Guarded]:
    shapes = (output_shape(result, graph.gated, product) for result in graph.results)
    return [
        _guarded_vectors(shape, device)
        if result.axis
        else _guarded(shape, result.dtype or dtype, device, *layout)
        for result, shape in zip(graph.results, shapes, strict=True)
    ]


def _guarded_vectors(shape: tuple[int, ...], device: torch.device) -> Guarded:
    buffer = torch.empty(math.prod(shape) + 2 * GUARD, dtype=torch.float32, device=device)
    return Guarded(buffer[GUARD:-GUARD].view(shape), buffer)


def _in_turn(members: Sequence[T], turn: int) -> T:
    return members[turn % len(members)]
