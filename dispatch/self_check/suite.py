"""The trials that a kind of kernel must pass, and their tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ...cute_kernels.spec import ConfigError
from ..backends.base import Backend
from ..backends.blackwell.adapter import BlackwellBackend, MenuEntry
from ..backends.cute import usable_splits
from ..planning import planner
from ..problem import VECTOR_BYTES, Fusion, Problem, round_up
from ..problem.arch import Arch
from ..problem.lowering import Layout, lower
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
    return backend.menu_for(kind.fusions[0])


def trials(
    backend: Backend, menu: Sequence[MenuEntry], kind: Kind, arch: Arch, device: torch.device
) -> Iterator[Trial]:
    """One for each entry of the menu that has kernels of this kind."""
    arch, turn = replace(arch, sm_count=SM_COUNT), 0
    for tiling, swapped, modes in menu:
        offered = None, *usable_splits(kind.fusions[0], modes)
        if splits := [split for split in kind.splits if split in offered]:
            split = _in_turn(splits, turn)
            choice = Choice(tiling, swapped, split, SLICES if split else 1)
            with contextlib.suppress(ConfigError):  # such as a tile too wide to promote
                yield _trial(backend, choice, kind, turn, arch, device)
                turn += 1


def _trial(
    backend: Backend, choice: Choice, kind: Kind, turn: int, arch: Arch, device: torch.device
) -> Trial:
    # Fusions move on by one more after each round, so that they do not keep step with the rest.
    fusion = _in_turn(kind.fusions, turn + turn // len(kind.fusions))
    dtype, b_dtype = _in_turn(kind.dtypes, turn), _in_turn(kind.b_dtypes or kind.dtypes, turn)
    out_dtype, tiling = kind.out_dtype or dtype, choice.tiling
    m, n = WHOLE_TILES * tiling.tile_m + EDGE, WHOLE_TILES * tiling.tile_n + EDGE
    m, n = (n, m) if choice.swapped else (m, n)
    k, width = LONG_K if kind.long_k else K, n * (1 + fusion.gated)
    a_transposed, b_transposed, out_transposed = _in_turn(LAYOUTS, turn)

    def integers(dtype: torch.dtype, rows: int, cols: int, transposed: bool = False) -> Tensor:
        if transposed:
            return integers(dtype, cols, rows).mT
        pitch = round_up(cols, VECTOR_BYTES // dtype.itemsize)
        return torch.randint(-3, 4, (BATCH, rows, pitch)).to(dtype).to(device)[..., :cols]

    a = integers(dtype, m, k, a_transposed)
    b = integers(b_dtype, k, width, b_transposed or fusion.gated)
    b = b[0] if fusion.gated else b
    if kind.is_bf16x3:
        _give_parts(a, b)
    scales = _scales(m, n, _in_turn(SCALINGS, turn // 2), device) if kind.scales else None
    addend_rows = 1 if turn % 2 else m  # a bias, or a matrix
    addend = integers(out_dtype, addend_rows, width) if kind.addend else None
    residual = integers(out_dtype, m, n) if kind.residual else None
    transposed = out_transposed and not fusion.saves_slopes
    out = _guarded(m, n, out_dtype, device, transposed, kind.odd_out_pitch)

    problem = lower(
        Layout.of(a),
        Layout.of(b),
        Layout.of(out.view),
        addend=None if addend is None else Layout.of(addend),
        scaled=kind.addend,
        tf32=dtype == torch.float32 and not kind.is_bf16x3,
        residual=None if residual is None else Layout.of(residual),
        fusion=fusion,
    )
    if scales:
        problem = problem._replace(scales=lower_scales(a, b, *scales, False, problem.batch))
    plan = _plan(backend, normalise(problem), choice, kind, arch)
    outputs = {"out": out, **_further_outputs(out, fusion)}
    return Trial(plan, a, b, addend, residual, scales, outputs)


def _plan(backend: Backend, problem: Problem, choice: Choice, kind: Kind, arch: Arch) -> Plan:
    ways = backend.ways(problem, arch, Options(backend.language))
    way = next(way for way in ways if (way.form == "bf16x3") == kind.is_bf16x3)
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


def _further_outputs(out: Guarded, fusion: Fusion) -> dict[str, Guarded]:
    (_, m, n), halves, outputs = out.view.shape, 1 + fusion.gated, {}
    if fusion.saves_slopes:  # their strides are those of `out`, for each half
        buffer = out.buffer.repeat(1, 1, halves)
        outputs["slopes"] = Guarded(buffer.narrow(1, GUARD, m).narrow(2, GUARD, n * halves), buffer)
    if fusion.reduction:
        buffer = out.buffer.new_empty(BATCH * m + 2 * GUARD, dtype=torch.float32)
        outputs["row_sums"] = Guarded(buffer[GUARD:-GUARD].view(BATCH, m), buffer)
    return outputs


def _in_turn(members: Sequence[T], turn: int) -> T:
    return members[turn % len(members)]
