"""One run's results, as they are saved, and the figures that follow from them."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from hybrid.cli.harness.contest import Outcome
from hybrid.dispatch.files import write_atomically

from .draw import GROUPS, WEIGHT_GROUPS

RESULTS_FILE = Path(__file__).with_name("results.json")
ALL = "all"  # stands for every group
LOSING, LOSING_BADLY = 0.97, 0.90  # speed-ups


@dataclass
class CaseResult:
    group: str
    shape: str
    note: str
    flops: int
    floor_us: float | None
    outcomes: list[Outcome]  # torch's first; a peer has one for each of its configs
    yardstick_flops: int | None = None  # where they differ from the case's

    def best(self, name: str) -> Outcome | None:
        """A contender's fastest outcome, or else the first that says why it has none."""
        own = [outcome for outcome in self.outcomes if outcome.name == name]
        return min(own, key=lambda outcome: outcome.us or float("inf"), default=None)

    def speedup(self, name: str) -> float | None:
        best = self.best(name)
        return best.speedup_over(self.outcomes[0]) if best else None

    def ratio(self, name: str, yardstick: str) -> float | None:
        """A contender's time as a multiple of a yardstick's."""
        best, unit = self.best(name), self.best(yardstick)
        return unit.speedup_over(best) if best and unit else None

    def share(self, name: str, yardstick: str) -> float | None:
        """A contender's arithmetic rate as a share of a yardstick's."""
        ratio = self.ratio(name, yardstick)
        return ratio and self.flops / (self.yardstick_flops or self.flops) / ratio


class Summary(NamedTuple):
    """Of the cases that a contender itself ran. One that it left to torch is not among them."""

    speedups: list[float]
    cases: int

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.speedups)

    @property
    def worst(self) -> float:
        return min(self.speedups)

    @property
    def timed(self) -> int:
        return len(self.speedups)

    def under(self, bound: float) -> int:
        return sum(speedup < bound for speedup in self.speedups)


@dataclass
class Results:
    card: str
    date: str
    versions: dict[str, str]
    ours: list[str]
    peers: list[str]
    left_out: dict[str, str]  # with the reason
    cases: list[CaseResult] = field(default_factory=list)
    targets: dict[str, float] = field(default_factory=dict)  # the most `ratio`, by yardstick
    rate_targets: dict[str, float] = field(default_factory=dict)  # the least `share`
    seed: int | None = None  # of a draw
    planned: int | None = None  # how many cases the run set out to time

    @staticmethod
    def read(path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text())
            cases = [
                CaseResult(**case | {"outcomes": [Outcome(**o) for o in case["outcomes"]]})
                for case in saved["cases"]
            ]
            return Results(**saved | {"cases": cases})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} does not hold a benchmark's results: {error}") from None

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self), indent=1).encode() + b"\n")

    def carry_on_from(self, earlier: "Results") -> None:
        """Take over the cases of a run that was cut short."""
        for name in "card", "versions", "ours", "peers", "seed":
            if (then := getattr(earlier, name)) != (now := getattr(self, name)):
                raise ValueError(f"--resume needs the same {name}: {then} then, and {now} now")
        self.cases = earlier.cases

    @property
    def contenders(self) -> list[str]:
        return [*self.ours, *self.peers]

    @property
    def groups(self) -> list[str]:
        """In the order of their first cases, or for a draw in that of its table."""
        groups = list(dict.fromkeys(case.group for case in self.cases))
        table = {} if self.seed is None else GROUPS | WEIGHT_GROUPS
        places = {name: place for place, name in enumerate(table)}
        return sorted(groups, key=lambda group: places.get(group, len(places)))

    def cases_in(self, group: str) -> list[CaseResult]:
        return [case for case in self.cases if group in (case.group, ALL)]

    def contenders_in(self, group: str) -> list[str]:
        entered = {o.name for case in self.cases_in(group) for o in case.outcomes}
        return [name for name in self.contenders if name in entered]

    def speedups(self, group: str, name: str) -> list[float | None]:
        return [case.speedup(name) for case in self.cases_in(group)]

    def summary(self, group: str, name: str) -> Summary | None:
        speedups = self.speedups(group, name)
        if not (timed := [speedup for speedup in speedups if speedup]):
            return None
        return Summary(timed, len(speedups))

    def lead(self, group: str, name: str) -> Summary | None:
        """Speed-ups over the fastest peer of each case."""
        cases = self.cases_in(group)
        ratios = ([x for peer in self.peers if (x := case.ratio(peer, name))] for case in cases)
        leads = [min(own) for own in ratios if own]
        return Summary(leads, len(cases)) if leads else None
