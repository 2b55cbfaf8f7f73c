"""Keeps kernels that have never run on a GPU out of the user's process until they have passed.

`kinds` says which kernels share a verdict, and `verdicts` keeps those. `supervisor` gets one from a
child process, in which `child` runs each `trial` of the kind's `suite`.
"""

from collections.abc import Iterable

from .. import health
from ..problem import Problem
from ..problem.arch import Arch, arch_of_device
from ..problem.plan import Choice, Plan
from ..problem.validation import UnusableError
from .kinds import KINDS, kinds_of
from .verdicts import verdicts_of

Costed = tuple[float, Choice]


def check_device(device: int) -> dict[str, str | None]:
    """Check each kind of kernel afresh, and store the verdicts: None for a pass, else the reason.

    Empty on a GPU that needs no check.
    """
    arch = arch_of_device(device)
    if arch.unproven_backend is None:
        return {}
    names = (name for name, kind in KINDS.items() if kind.exists_on(arch))
    return {name: verdicts_of(arch).earn(name, device, afresh=True) for name in names}


def admit(plan: Plan, device: int) -> bool:
    """Whether each of the plan's kinds passes, checking those that have no verdict yet.

    This process makes no CUDA call for it, so a graph capture may be under way.
    """
    assert plan.arch is not None
    assert plan.choice is not None
    verdicts = verdicts_of(plan.arch)
    return all(verdicts.earn(kind, device) is None for kind in kinds_of(plan.problem, plan.choice))


def screen(candidates: Iterable[Costed], problem: Problem, arch: Arch) -> list[Costed]:
    """Drop the candidates of kinds that have not passed. Raises `UnusableError` if that is all."""
    if arch.device_name is None:
        return list(candidates)
    faults, kept, reason = verdicts_of(arch).faults(), [], None
    for cost, choice in candidates:
        kind = next((kind for kind in kinds_of(problem, choice) if kind in faults), None)
        if kind is None:
            kept.append((cost, choice))
            continue
        reason = f"the self-check of its {kind} kernels {faults[kind]}"
        health.warn_once(
            (arch.device_name, kind),
            f"hybrid's cute back end is restricted on {arch.device_name}, as {reason}. Triton "
            "takes the calls that no other CuTe kernel can. `hybrid check` repeats the check.",
        )
    if reason and not kept:
        raise UnusableError(reason)
    return kept
