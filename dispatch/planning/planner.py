"""From a problem to a plan. Pure arithmetic: nothing here touches a GPU or a compiler."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import torch

from .. import health
from ..backends.base import Backend
from ..backends.registry import REGISTRY, backends_of
from ..backends.triton.portable import fallback_plan
from ..problem import Epilogue, Matrix, Operand, Problem, bf16x3
from ..problem.arch import Arch
from ..problem.epilogue.quantizing import in_two_steps
from ..problem.options import Options
from ..problem.plan import Choice, Plan
from ..problem.repack import by_rows
from ..problem.tokens import Buckets
from ..problem.validation import (
    Requirements,
    UnusableError,
    Validated,
    normalise,
    require_usable,
    validate,
)

REPACK_LAUNCH_US = 2.0
FURTHER_LAUNCH_US = 0.7  # it overlaps the one before it
REPACK_EFFICIENCY = 0.8  # of the memory bandwidth

Offer = Callable[[Problem, Arch, Options], Iterator[tuple[float, Choice]]]


class Candidate(NamedTuple):
    estimate_us: float  # repacks included
    backend: Backend
    requirements: Requirements
    validated: Validated
    choice: Choice


def make_plan(problem: Problem, arch: Arch, options: Options, allow_copies: bool = True) -> Plan:
    """The best plan that the options allow. A forced back end with none raises `UnusableError`."""
    problem = normalise(problem)
    if reason := _why_torch(problem, arch, options):
        return torch_plan(problem, arch, reason)

    if problem.is_pointwise:  # like a repack, it is Triton's whichever back end multiplies
        options = options._replace(backend=None)
    elif problem.graph.quantizes:
        return _quantizing_plan(problem, arch, options, allow_copies)
    buckets = buckets_of(problem, arch, options)
    typical, largest = buckets.extremes(problem) if buckets else (problem, problem)
    rejected: dict[str, str] = {}
    finalists: list[Candidate] = []
    for backend in _backends(typical, arch, options, rejected):
        # A first choice that needs no repack stands. So does any that must not depend on M.
        if finalists and (not finalists[0].validated.repacks or options.batch_invariant):
            rejected[backend.name] = f"{finalists[0].backend.name} comes first on {arch.name}"
            continue
        try:
            # A later backend can win only by sparing the first one's copies.
            found = candidates(backend, typical, arch, options, allow_copies and not finalists)
            finalists.append(min(found, key=attrgetter("estimate_us")))
        except UnusableError as error:
            rejected[backend.name] = str(error)
            if problem.gathered:  # a copy costs less than a slower backend would
                return torch_plan(
                    problem, arch, "the rows are copied, and then multiplied", rejected
                )

    if not finalists:
        reason = "; ".join(f"{name}: {why}" for name, why in rejected.items())
        reason = reason or f"it has no kernel for {arch.name}"
        if options.backend is not None:
            raise UnusableError(f'backend="{options.backend}" cannot run {problem}: {reason}')
        return torch_plan(problem, arch, "no kernel of ours can run it", rejected)
    best, *losers = sorted(finalists, key=attrgetter("estimate_us"))
    for loser in losers:
        rejected[loser.backend.name] = (
            f"estimated at {loser.estimate_us:.1f} us against {best.estimate_us:.1f} us, "
            "repacks included"
        )
    if not best.validated.repacks:  # so the problem is the one that has just been validated
        best = best._replace(validated=Validated(problem, ()))
        return _plan_of(best, arch, rejected, buckets, largest)
    if typical is not problem:  # each count has buffers of its own
        best = best._replace(validated=validate(problem, best.requirements))
    return realise(best, arch, rejected)


def buckets_of(problem: Problem, arch: Arch, options: Options) -> Buckets | None:
    """A forced split takes as many slices as the call's own K allows."""
    return Buckets.of(problem, arch) if (options.split_k or 1) == 1 else None


def _quantizing_plan(problem: Problem, arch: Arch, options: Options, allow_copies: bool) -> Plan:
    """One kernel where its tiles of whole blocks suit the sizes, and otherwise two."""
    first, second = _apart(problem)
    plan = make_plan(first, arch, options, allow_copies)
    quantizer = make_plan(second, arch, options)
    if plan.estimate_us is None or quantizer.estimate_us is None:
        return torch_plan(problem, arch, plan.reason, plan.rejected | quantizer.rejected)
    apart_us = plan.estimate_us + REPACK_LAUNCH_US + quantizer.estimate_us
    with contextlib.suppress(UnusableError):
        found = candidates(REGISTRY[plan.kernel], problem, arch, options, allow_copies)
        best = min(found, key=attrgetter("estimate_us"))
        if best.estimate_us <= apart_us and not options.batch_invariant:
            return realise(best, arch, plan.rejected)
    return replace(plan, quantizer=quantizer, estimate_us=apart_us, buckets=None)


def _apart(problem: Problem) -> tuple[Problem, Problem]:
    """A product that writes float32 values, and the quantising of those."""
    graph, inputs, outputs = problem.epilogue
    first, second = in_two_steps(graph)
    values = by_rows(problem.out._replace(dtype=torch.float32), ())
    shared = values._replace(batch_strides=(0,) * len(problem.batch))  # by the groups
    a, b = (
        Matrix(torch.bfloat16, values.rows, 0, 0, 1),
        Matrix(torch.bfloat16, 0, values.cols, 1, 0),
    )
    quantized = Epilogue(second, (values,), tuple(x._replace(batch_strides=()) for x in outputs))
    return (
        problem._replace(epilogue=Epilogue(first, inputs, (shared,))),
        Problem((), Operand.of(a), Operand.of(b), quantized),
    )


def usable_backends(arch: Arch, options: Options) -> Iterator[Backend]:
    """Those that work here and that the options allow."""
    for backend in backends_of(arch):
        if options.backend in (None, backend.language) and not health.failure(backend.language):
            yield backend


def all_candidates(problem: Problem, arch: Arch, options: Options) -> Iterator[Candidate]:
    """All that is worth timing, of every usable backend."""
    for backend in usable_backends(arch, options):
        with contextlib.suppress(UnusableError):
            yield from candidates(
                backend, normalise(problem), arch, options, offer=backend.alternatives
            )


def shortlist(problem: Problem, arch: Arch, options: Options, limit: int) -> list[Plan]:
    """The untuned plan, and then the others that the cost model thinks best."""
    ranked = sorted(all_candidates(problem, arch, options), key=attrgetter("estimate_us"))
    plans = [make_plan(problem, arch, options), *(realise(c, arch) for c in ranked[:limit])]
    return list({plan.label: plan for plan in plans if plan.backend != "torch"}.values())[:limit]


def candidates(
    backend: Backend,
    problem: Problem,
    arch: Arch,
    options: Options,
    allow_copies: bool = True,
    offer: Offer | None = None,
) -> list[Candidate]:
    """Every way for one backend to run a normalised problem. Raises `UnusableError` for none.

    `offer` takes the place of the backend's own `candidates`.
    """
    found: list[Candidate] = []
    seen: list[Validated] = []
    fault = f"none of its tilings fits {arch.name}"
    for requirements in _ways(backend, problem, arch, options):
        if found and not allow_copies:
            break  # stricter requirements differ only in what they would copy
        is_free = options.backend is None and offer is None  # a tuner may find otherwise
        if requirements.form == "bf16x3" and is_free and not bf16x3.may_gain(problem, arch):
            fault = "splitting float32 in memory would gain nothing at these sizes"
            continue
        try:
            validated = _validate(problem, requirements, options)
        except UnusableError as error:
            fault = str(error)
            continue
        if validated.repacks and not allow_copies:
            fault = f"it would need a copy ({validated.repacks[0]})"
        elif validated not in seen:
            seen.append(validated)
            repack_us = _repack_us(validated, arch)
            for cost, choice in (offer or backend.candidates)(validated.problem, arch, options):
                if problem.symmetric and _mirrors(backend, validated.problem, choice):
                    cost += mirror_us(problem, arch)
                found.append(Candidate(cost + repack_us, backend, requirements, validated, choice))
    if not found:
        raise UnusableError(fault)
    return found


def realise(candidate: Candidate, arch: Arch, rejected: dict[str, str] | None = None) -> Plan:
    """Turn a candidate into a plan, once its problem has been found to need no further repack."""
    require_usable(candidate.validated.problem, candidate.requirements)
    return _plan_of(candidate, arch, rejected)


def _plan_of(
    candidate: Candidate,
    arch: Arch,
    rejected: dict[str, str] | None,
    buckets: Buckets | None = None,
    largest: Problem | None = None,
) -> Plan:
    """With `buckets`, the kernel is configured for the `largest` problem that shares the plan."""
    estimate_us, backend, _, (problem, repacks), choice = candidate
    config, workspace = backend.configure(largest or problem, arch, choice)
    if not workspace.fits:
        raise UnusableError(f"{choice} needs {workspace.bytes} bytes of workspace")
    return Plan(
        backend.language,
        backend.name,
        backend.describe(arch),
        problem,
        arch,
        choice,
        config,
        repacks,
        workspace,
        estimate_us,
        rejected or {},
        fallback=problem.whole and fallback_plan(problem.whole, arch),
        mirrors=problem.symmetric and _mirrors(backend, problem, choice),
        buckets=buckets,
    )


def stand_in(plan: Plan) -> Plan | None:
    """The plan on a general kernel that gives the same bits, if its backend has one."""
    assert plan.arch is not None
    backend = REGISTRY[plan.kernel]
    if (choice := backend.general(plan)) is None:
        return None
    config, workspace = backend.configure(plan.problem, plan.arch, choice)
    return (
        replace(plan, choice=choice, config=config, workspace=workspace) if workspace.fits else None
    )


def torch_plan(
    problem: Problem, arch: Arch | None, reason: str, rejected: dict[str, str] | None = None
) -> Plan:
    return Plan("torch", "torch", reason, problem, arch, rejected=rejected or {})


def _ways(backend: Backend, problem: Problem, arch: Arch, options: Options) -> list[Requirements]:
    """With a reduction, the kernel may also make partial results, which saves memory traffic.

    The two ways add in different orders, so a batch-invariant call keeps to the one that every
    tiling has. A group may start within a run, and so may a fallback's tile.
    """
    ways = backend.ways(problem, arch, options)
    if not problem.graph.reduces or problem.ragged or options.batch_invariant:
        return ways
    return ways + [way._replace(reduces=True) for way in ways if way.form != "bf16x3"]


def _validate(problem: Problem, requirements: Requirements, options: Options) -> Validated:
    if requirements.form == "bf16x3":
        if options.batch_invariant:
            raise UnusableError("in parts, one row's Inf would change another's bits")
        if failure := health.failure("triton"):
            raise UnusableError(f"Triton cuts float32 into parts, and {failure}")
    validated = validate(problem, requirements)
    if any(x.swizzling for x in validated.repacks) and (failure := health.failure("triton")):
        raise UnusableError(f"Triton swizzles the scales, and {failure}")
    return validated


def _repack_us(validated: Validated, arch: Arch) -> float:
    if not validated.repacks:
        return 0.0
    # Parts take two more launches: their flag's zeroing, and the fallback.
    further_us = 2 * FURTHER_LAUNCH_US if validated.problem.whole else 0.0
    launch_us = len(validated.repacks) * REPACK_LAUNCH_US + further_us
    traffic = sum(repack.traffic_bytes for repack in validated.repacks)
    return launch_us + traffic / (REPACK_EFFICIENCY * arch.memory_bandwidth)


def mirror_us(problem: Problem, arch: Arch) -> float:
    """Half of the result is read, and the other half written."""
    traffic = problem.batch_count * problem.m * problem.n * problem.out.dtype.itemsize
    return REPACK_LAUNCH_US + traffic / (REPACK_EFFICIENCY * arch.memory_bandwidth)


def _mirrors(backend: Backend, problem: Problem, choice: Choice) -> bool:
    return choice.triangle or backend.is_asymmetric(problem, choice)


def _why_torch(problem: Problem, arch: Arch, options: Options) -> str | None:
    if options.backend == "torch":
        return 'backend="torch" was asked for'
    if 0 in (problem.m, problem.n, problem.k + problem.is_pointwise, problem.batch_count):
        return "a dimension is empty, so there is nothing to multiply"
    if problem.graph.gated and problem.ragged == "n":
        return "a column's gate and its up would lie in different groups"
    # torch's kernel depends on M, so it cannot be batch-invariant.
    if not (arch.has_tensor_core_code or options.backend or options.batch_invariant):
        return f"Triton emits no tensor-core code for {arch.name}"
    return None


def _backends(
    problem: Problem, arch: Arch, options: Options, rejected: dict[str, str]
) -> Iterator[Backend]:
    for backend in backends_of(arch, problem.is_pointwise):
        if not backend.claims(problem, arch, options):
            continue
        if options.backend is not None:
            if backend.language == options.backend:
                yield backend
        elif failure := health.failure(backend.language):
            rejected[backend.name] = failure
        else:
            yield backend
