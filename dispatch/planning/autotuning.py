"""What autotuning times, and which calls share its winner. Nothing here touches a GPU.

Winners are listed under a key that leaves M out, and each holds the range of M that it serves.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .. import health
from ..problem import VECTOR_BYTES, Problem, round_up
from ..problem.arch import Arch
from ..problem.options import Options
from ..problem.plan import Plan
from ..problem.validation import normalise
from . import planner, torch_kernels, tuning, winners
from .shape import Shape
from .tuning import Entry
from .winners import Winner

CANDIDATES = 6  # each may be a compile
HOPELESS = 2.0  # the most that a candidate's estimate may be, over that of the untuned plan
MARGIN = 1.01  # a smaller gain over the untuned plan is within the noise
RANGES_PER_OCTAVE = 8
FINEST_RANGE = 8  # of M. No tensor-core instruction has fewer rows or columns
REASON = "autotuning measured it fastest on this GPU"


def nearby(m: int) -> range:
    """The values of M that are counted together, and that may share a winner."""
    octave = 1 << max((m - 1).bit_length() - 1, 0)  # m is above it, and at most twice it
    width = min(max(octave // RANGES_PER_OCTAVE, FINEST_RANGE), octave)
    last = round_up(m, width)
    return range(last - width + 1, last + 1)


@dataclass(frozen=True)
class Subject:
    """One call, as autotuning sees it."""

    problem: Problem
    arch: Arch
    options: Options  # the user's
    ours: Options  # those, and what torch's flags demand of our kernels
    only_faster: bool = False
    is_torchs: bool = False

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self.problem)

    @cached_property
    def key(self) -> str:
        """Whatever changes the field is part of it, as that field's winner is no one else's."""
        shape, options = self.shape, self.options
        pitch = math.gcd(shape.m * shape.a_type.itemsize, VECTOR_BYTES)
        if shape.layout[0] == "t" and pitch < VECTOR_BYTES:  # M then decides how `a` is aligned
            shape = replace(shape, align_a=shape.align_a or pitch)
        given = {name: getattr(options, name) for name in ("backend", "split_k", "split_k_mode")}
        words = [f"{name}={value}" for name, value in given.items() if value]
        sizes = str(replace(shape, m=0)).replace("0x", "Mx", 1)
        words += ["unsplit"] * (self.ours != options)
        if (self.problem.a.scales or self.problem.ragged) and self.races_torch:
            words.append("beside_torch")  # which the shape alone does not decide
        return " ".join([sizes, *words])

    @cached_property
    def races_torch(self) -> bool:
        problem, arch = self.problem, self.arch
        is_plain = not (problem.is_quantised or problem.row_sums)
        has_call = is_plain or torch_kernels.kernel_for(problem, arch) is not None
        is_free = tuning.admits_torch(self.options)
        return has_call and is_free and torch_kernels.may_win(problem, arch, self.is_torchs)

    @property
    def is_tunable(self) -> bool:
        if self.options.batch_invariant or self.problem.gathered or not self.shape.has_kernel:
            return False
        # Beating our other kernels is no reason to take a call from torch.
        return self.races_torch or not (self.only_faster and tuning.admits_torch(self.options))

    def stored_plan(self, allow_copies: bool = True) -> Plan | None:
        listed = tuning.loaded().get("autotuned", {}).get(tuning.gpu_model(self.arch))
        if not (listed and self.is_tunable):
            return None
        found = self._first_that_runs(listed.get(self.key, ()), allow_copies)
        return found and replace(found[1], reason=REASON)

    def entrants(self) -> list[Winner]:
        """Our likeliest kernels, as data, so that any nearby M can time them once they compile."""
        untuned = planner.make_plan(self.problem, self.arch, self.ours)
        if untuned.estimate_us is None:  # torch's, as no kernel of ours is worth running here
            return []
        plans = planner.shortlist(self.problem, self.arch, self.ours, CANDIDATES)
        most_us = HOPELESS * untuned.estimate_us
        return [winners.describe(plan) for plan in plans if (plan.estimate_us or 0) <= most_us]

    def contenders(self, entrants: Iterable[Winner]) -> list[Plan]:
        """The plans to time: the untuned one, then torch's if it races, and then the others."""
        plans = [planner.make_plan(self.problem, self.arch, self.ours)]
        plans += filter(None, map(self._plan_of, (winners.TORCH, *entrants)))
        distinct: dict[str, Plan] = {}
        for plan in plans:
            distinct.setdefault(plan.label, plan)
        return list(distinct.values())

    def keep(self, timed: Sequence[tuple[Plan, float]]) -> None:
        """Store the fastest. `timed` has microseconds, and starts with the untuned plan."""
        best, us = min(timed, key=lambda pair: pair[1] * (1 if pair is timed[0] else MARGIN))
        torch_us = next((round(us, 3) for plan, us in timed if plan.backend == "torch"), None)
        entry = {
            "m_range": self._served_by(best),
            "winner": winners.describe(best),
            "m": self.shape.m,
            "us": round(us, 3),
            "torch_us": torch_us,
        }
        try:
            with tuning.editing() as document:
                # The first process to finish decides, so that ranks end up with the same bits.
                if earlier := self._first_that_runs(entries := self._entries_in(document)):
                    entry = earlier[0]
                else:
                    entries.append(entry)
        except (tuning.TuningFileError, OSError) as error:
            if health.is_first_mention(("autotuning", tuning.tuning_path())):
                message = f"hybrid keeps what it autotunes for this process only, as {error}"
                warnings.warn(message, tuning.TuningWarning, stacklevel=2)
        self._entries_in(tuning.loaded()).append(entry)

    def _served_by(self, plan: Plan) -> list[int]:
        """The first and last M. One more row of tiles could be one more wave, so it is left out."""
        served, choice = nearby(self.shape.m), plan.choice
        if choice is None or self.shape.work.ragged:  # the groups decide how many tiles there are
            return [served[0], served[-1]]
        tile = choice.tiling.tile_n if choice.swapped else choice.tiling.tile_m
        return [served[0], min(served[-1], round_up(self.shape.m, tile))]

    def _entries_in(self, document: tuning.Document) -> list[Entry]:
        listed = document.setdefault("autotuned", {}).setdefault(tuning.gpu_model(self.arch), {})
        entries: list[Entry] = listed.setdefault(self.key, [])
        return entries

    def _first_that_runs(
        self, entries: Iterable[Entry], allow_copies: bool = True
    ) -> tuple[Entry, Plan] | None:
        for entry in entries:
            first, last = entry["m_range"]
            if first <= self.shape.m <= last and (
                plan := self._plan_of(entry["winner"], allow_copies)
            ):
                return entry, plan
        return None

    def _plan_of(self, winner: Winner, allow_copies: bool = True) -> Plan | None:
        if winner["kernel"] != "torch":
            return winners.restore(winner, self.problem, self.arch, self.ours, allow_copies)
        by_torch = planner.torch_plan(normalise(self.problem), self.arch, REASON)
        return by_torch if self.races_torch else None
