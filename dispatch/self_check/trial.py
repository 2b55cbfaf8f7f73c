"""One GEMM of the self-check: small integers, so that every element has one right value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import executor, planner
from ..arch import Arch
from ..families.base import Family
from ..families.cute import MenuEntry
from ..lowering import Layout, lower
from ..plan import Choice, Plan
from ..validation import Validated, normalise
from .kinds import Kind

# Sizes that end in a partial tile each way, give each worker enough tiles to reuse both of its
# accumulators, and take the deepest ring of stages round more than once.
SM_COUNT = 4
BATCH = 2
WHOLE_TILES = 2
EDGE = 24
K = 1096
SLICES = 3
GUARD = 8  # lines and columns of NaN around the output
ALPHA, BETA = 2.0, -3.0

# Whether a, b and the output are transposed. Successive trials take them in turn.
LAYOUTS = (False, True, False), (True, False, True), (False, False, False), (True, True, False)


@dataclass(frozen=True)
class Trial:
    plan: Plan
    a: Tensor
    b: Tensor
    addend: Tensor | None
    out: Tensor
    guarded: Tensor  # the buffer around `out`

    def expected(self) -> Tensor:
        """What the buffer must hold afterwards. It is computed on the CPU, and rounded once."""
        result = self.a.cpu().double() @ self.b.cpu().double()
        if self.addend is not None:
            result = ALPHA * result + BETA * self.addend.cpu().double()
        buffer = torch.full_like(self.guarded, math.nan, device="cpu")
        place = self.out.shape, self.out.stride(), self.out.storage_offset()
        buffer.as_strided(*place).copy_(result)
        return buffer


class BoundTrial:
    """A trial whose kernel is compiled and loaded, and whose reference is ready."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._expected = trial, trial.expected()
        self._execute = executor.bind(trial.plan, Layout.of(trial.out), trial.out.device)

    def __str__(self) -> str:
        return f"{self._trial.plan.label} on {self._trial.plan.problem}"

    def run(self) -> str | None:
        """What is wrong with the result, if anything."""
        trial = self._trial
        trial.guarded.fill_(math.nan)
        alpha = ALPHA if trial.plan.problem.scaled else 1.0
        self._execute(trial.a, trial.b, trial.addend, alpha, BETA, trial.out)
        right = trial.guarded.cpu().isclose(self._expected, rtol=0, atol=0, equal_nan=True)
        return None if right.all() else f"{int((~right).sum())} elements were wrong"


def trials(
    family: Family, menu: Sequence[MenuEntry], kind: Kind, arch: Arch, device: torch.device
) -> Iterator[Trial]:
    """One for each entry of the menu that has kernels of this kind."""
    arch = replace(arch, sm_count=SM_COUNT)
    entries = (entry for entry in menu if kind.split in (None, *entry.splits))
    for turn, (tiling, swapped, _) in enumerate(entries):
        choice = Choice(tiling, swapped, kind.split, SLICES if kind.split else 1)
        yield _trial(family, choice, kind, turn, arch, device)


def _trial(
    family: Family, choice: Choice, kind: Kind, turn: int, arch: Arch, device: torch.device
) -> Trial:
    tiling, dtype = choice.tiling, kind.dtypes[turn % len(kind.dtypes)]
    m, n = WHOLE_TILES * tiling.tile_m + EDGE, WHOLE_TILES * tiling.tile_n + EDGE
    m, n = (n, m) if choice.swapped else (m, n)
    a_transposed, b_transposed, out_transposed = LAYOUTS[turn % len(LAYOUTS)]

    def integers(rows: int, cols: int, transposed: bool = False) -> Tensor:
        if transposed:
            return integers(cols, rows).mT
        return torch.randint(-3, 4, (BATCH, rows, cols), dtype=dtype).to(device)

    a, b = integers(m, K, a_transposed), integers(K, n, b_transposed)
    addend = integers(1 if turn % 2 else m, n) if kind.addend else None  # a bias, or a matrix
    lines, length = (n, m) if out_transposed else (m, n)
    shape = BATCH, lines + 2 * GUARD, length + 2 * GUARD + kind.odd_out_pitch
    guarded = torch.empty(shape, dtype=kind.out_dtype or dtype, device=device)
    out = guarded.narrow(1, GUARD, lines).narrow(2, GUARD, length)
    out = out.mT if out_transposed else out

    problem = lower(
        Layout.of(a),
        Layout.of(b),
        Layout.of(out),
        addend=None if addend is None else Layout.of(addend),
        scaled=kind.addend,
        tf32=dtype == torch.float32,
    )
    usable = Validated(normalise(problem), repairs=())
    candidate = planner.Candidate(0.0, family, family.requirements[0], usable, choice)
    return Trial(planner.realise(candidate, arch), a, b, addend, out, guarded)
