"""A plan as plain data, which is how a tuning file holds it, and the plan of such data.

The data has only what a tuner chooses. Types, layouts and the epilogue come from the call.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from ..problem import Problem
from ..problem.arch import Arch
from ..problem.options import Options
from ..problem.plan import Choice, Plan, Split
from ..problem.repack import Repack
from ..problem.validation import normalise
from .planner import candidates, realise, usable_backends

# "kernel" is a backend's name, or "torch". The other fields may be left out.
Winner = dict[str, Any]

TORCH: Winner = {"kernel": "torch"}
DEFAULTS: Winner = {
    "tiling": {},  # the fields of the backend's own record
    "swapped": False,
    "split": None,
    "slices": 1,
    "triangle": False,
    "repacks": {},  # what is done to each operand that is copied
}


def describe(plan: Plan) -> Winner:
    if (choice := plan.choice) is None:
        return TORCH
    fields = {name: getattr(choice, name) for name in DEFAULTS if name in Choice._fields}
    tiling = {name: x for name, x in dataclasses.asdict(choice.tiling).items() if x is not None}
    return winner_of(plan.kernel, **fields | {"tiling": tiling}, repacks=_words(plan.repacks))


def winner_of(kernel: str, **fields: Any) -> Winner:
    return {"kernel": kernel} | {name: x for name, x in fields.items() if x != DEFAULTS[name]}


def restore(
    winner: Winner, problem: Problem, arch: Arch, options: Options, allow_copies: bool = True
) -> Plan | None:
    """Our kernel's plan, if it can run here and the options allow it.

    The kernel's own config decides that, and not what the planner would propose.
    """
    fields = DEFAULTS | winner
    kernel, repacks = fields.pop("kernel"), fields.pop("repacks")
    backend = next((x for x in usable_backends(arch, options) if x.name == kernel), None)
    if backend is None or not fields.keys() <= DEFAULTS.keys():
        return None
    stored = Choice(**fields)
    if not _is_allowed_split(stored, options):
        return None

    def offer(repacked: Problem, arch: Arch, options: Options) -> Iterator[tuple[float, Choice]]:
        with contextlib.suppress(ValueError):  # it may yet suit other repacks
            yield 0.0, backend.restore(stored, repacked, arch, options)

    with contextlib.suppress(ValueError):  # every refusal is one, whether a config's or a plan's
        for found in candidates(backend, normalise(problem), arch, options, allow_copies, offer):
            if _words(found.validated.repacks) == repacks:
                return dataclasses.replace(realise(found, arch), estimate_us=None)
    return None


def fault(winner: Winner) -> str | None:
    """What is malformed in it. A name that this release does not know is no fault."""
    fields = DEFAULTS | winner
    tiling, slices = fields["tiling"], fields["slices"]
    rules = {
        "kernel must be a name": isinstance(fields.get("kernel"), str),
        "tiling must hold whole numbers, true or false": isinstance(tiling, dict)
        and all(isinstance(x, int) and x >= 0 for x in tiling.values()),
        "swapped must be true or false": isinstance(fields["swapped"], bool),
        "split must be a name": isinstance(fields["split"], str | None),
        "slices must be a positive whole number": type(slices) is int and slices > 0,
        "triangle must be true or false": isinstance(fields["triangle"], bool),
        "repacks must be an object": isinstance(fields["repacks"], dict),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def _is_allowed_split(choice: Choice, options: Options) -> bool:
    if choice.slices == 1:
        return options.split_k in (None, 1) and choice.split in (None, "cluster")
    modes = (options.split_k_mode,) if options.split_k_mode else get_args(Split)
    return options.split_k in (None, choice.slices) and choice.split in modes


def _words(repacks: Iterable[Repack]) -> dict[str, str]:
    return {repack.operand: repack.word for repack in repacks}
