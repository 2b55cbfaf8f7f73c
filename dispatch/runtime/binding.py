"""From a request to the function that runs it, with its fallbacks and its guards."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import health
from ..backends.registry import REGISTRY
from ..compiler import pool
from ..compiler.job import Priority
from ..health import BuildError
from ..internals import current_device
from ..planning.planner import torch_plan
from ..planning.request import Request
from ..problem import Problem
from ..problem.arch import require_runnable
from ..problem.plan import Plan
from ..stats import BACKENDS, CALLS, STAND_IN_CALLS
from . import executor
from .executor import Extras
from .interim import Interim
from .kernels import kernels_of
from .loading import load, unloaded

# As `executor.Execute`, on any current device. None means that the call is torch's to make.
Run = Callable[..., Tensor | None]
# Told of each new plan, and returns what to call whenever that plan runs.
Observer = Callable[[Request, Plan], Callable[[], object]]

OBSERVERS: list[Observer] = []


def prepare(request: Request, plan: Plan | None = None) -> Run:
    """The function that runs a call. `plan` is the request's own, if the caller has made it."""
    plan, run = _bind_first_that_builds(request, plan, _bind_or_put_off)
    return _guarded(request, plan, run) if plan.backend == "torch" else run


def with_extras(
    run: Run, problem: Problem, product: tuple[int, ...], rows: tuple[int, ...]
) -> Callable[..., Any]:
    """From (a, b, addend, residual) to the result and its slopes or row sums, or to None.

    `product` is the shape of a @ b, and `rows` that shape without N.
    """
    fusion, dtype, is_fused = problem.fusion, problem.out.dtype, problem.is_fused

    def run_fused(a: Tensor, b: Tensor, addend: Tensor | None, residual: Tensor | None) -> Any:
        slopes = a.new_empty(product, dtype=dtype) if fusion.saves_slopes else None
        sums = a.new_empty(rows, dtype=torch.float32) if fusion.reduction else None
        extras = Extras(residual, slopes, sums) if is_fused else None
        out = run(a, b, addend, 1.0, 1.0, None, extras)
        return None if out is None else (out, sums if slopes is None else slopes)

    return run_fused


def leave_to_torch(*_arguments: Any) -> None:
    CALLS["torch"].add()


def _admitted(request: Request, plan: Plan | None = None) -> Plan:
    """The first plan that may run here."""
    plan = plan or request.plan()
    while plan.backend != "torch":
        assert plan.arch is not None
        require_runnable(plan.arch)
        if request.options.backend or REGISTRY[plan.kernel].admit(plan, request.device.index):
            break
        plan = request.plan()
    return plan


def _bind(request: Request, plan: Plan) -> Run:
    """Waits for whatever must compile."""
    load(kernels_of([plan]), request.device)
    return executor.bind(plan, request.result, request.device)


def _bind_or_put_off(request: Request, plan: Plan) -> Run:
    def bind_guarded(chosen: Plan) -> Run:
        return _guarded(request, chosen, _bind(request, chosen))

    if request.options.compile != "wait":
        missing = unloaded(kernels_of([plan]), request.device)
        jobs = [pool.start(kernel, Priority.FASTEST) for kernel in missing]
        if not all(job.is_done for job in jobs):
            again, by_torch = functools.partial(prepare, request), _by_torch_meanwhile(request)
            return Interim(request, plan, jobs, bind_guarded, again, by_torch).run
    return bind_guarded(plan)


def _bind_first_that_builds(
    request: Request, plan: Plan | None = None, bind: Callable[[Request, Plan], Run] = _bind
) -> tuple[Plan, Run]:
    """Each back end that fails is dropped, unless it is forced."""
    plan = _admitted(request, plan)
    while plan.backend != "torch":
        dropped = set(filter(health.failure, BACKENDS))
        try:
            return plan, bind(request, plan)
        except BuildError as error:
            # A plan that cannot do without a dropped back end's share has failed too.
            culprit = plan.backend if error.backend in dropped else error.backend
            if culprit == request.options.backend:
                raise
            health.drop(culprit, error)
        plan = _admitted(request)
    return plan, leave_to_torch


def _guarded(request: Request, plan: Plan, run: Run) -> Run:
    if plan.repacks:
        run = _with_copy_free_fallback(run, request)
    if plan.backend != "torch":
        if request.has_out:
            run = _with_alias_check(run, request, plan)
        if request.device.type == "cuda" and _has_several_devices():
            run = _on_device(run, request.device.index)
    return _observed(run, request, plan) if OBSERVERS else run


@functools.cache
def _has_several_devices() -> bool:
    """Asked once CUDA is initialised, after which the answer cannot change."""
    return torch.cuda.device_count() > 1


def _by_torch_meanwhile(request: Request) -> Run:
    def stand_in(*_arguments: Any) -> None:
        STAND_IN_CALLS.add()
        leave_to_torch()

    problem = request.problem
    if problem.is_fused and problem.scales is None:  # its plain product follows, and is counted
        return lambda *_arguments: None
    return _guarded(request, torch_plan(problem, None, "our kernel is compiling"), stand_in)


def _with_copy_free_fallback(run: Run, request: Request) -> Run:
    # Another kernel may round differently, which batch-invariant mode promises not to do.
    if request.options.batch_invariant:
        return run

    def attempt(*arguments: Any) -> Tensor | None:
        try:
            return run(*arguments)
        except executor.RepackMemoryError:
            if request.options.backend == "cute":
                raise
        return _bind_first_that_builds(replace(request, allow_copies=False))[1](*arguments)

    return attempt


def _with_alias_check(run: Run, request: Request, plan: Plan) -> Run:
    """An `out` that overlaps an input is written only once the inputs have been read."""
    problem = request.problem
    matrices = problem.matrices
    if problem.scales:
        matrices |= problem.scales.matrices
    spans = {name: x.span(problem.batch) * x.dtype.itemsize for name, x in matrices.items()}
    a_span, b_span, out_span = spans["a"], spans["b"], spans["out"]
    addend_span = spans.get("addend", 0)
    # Each element of the addend is read before the same place in `out` is written, though
    # a fallback would read it a second time.
    updates_in_place = problem.addend == problem.out and plan.fallback is None

    def guarded(
        a: Tensor,
        b: Tensor,
        addend: Tensor | None,
        alpha: float,
        beta: float,
        out: Tensor | None,
        extras: Extras | None = None,
    ) -> Tensor | None:
        assert out is not None
        start = out.data_ptr()
        overlaps = (
            -a_span < a.data_ptr() - start < out_span or -b_span < b.data_ptr() - start < out_span
        )
        if addend is not None and -addend_span < (gap := addend.data_ptr() - start) < out_span:
            overlaps = overlaps or gap != 0 or not updates_in_place
        if extras is not None and not overlaps:  # a residual here is `out` itself, as above
            overlaps = any(
                -spans[name] < getattr(extras, name).data_ptr() - start < out_span
                for name in ("scale_a", "scale_b")
            )
        if not overlaps:
            return run(a, b, addend, alpha, beta, out, extras)
        scratch = torch.empty_strided(out.shape, out.stride(), dtype=out.dtype, device=out.device)
        result = run(a, b, addend, alpha, beta, scratch, extras)
        return None if result is None else out.copy_(result)

    return guarded


def _on_device(run: Run, index: int) -> Run:
    def switched(*arguments: Any) -> Tensor | None:
        if current_device() == index:
            return run(*arguments)
        with torch.cuda.device(index):
            return run(*arguments)

    return switched


def _observed(run: Run, request: Request, plan: Plan) -> Run:
    reports = [observer(request, plan) for observer in OBSERVERS]

    def observed(*arguments: Any) -> Tensor | None:
        for report in reports:
            report()
        return run(*arguments)

    return observed
