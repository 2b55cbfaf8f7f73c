"""From a request to the function that runs it, with its fallbacks and its guards."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from .. import health
from ..backends.registry import REGISTRY
from ..compiler import pool
from ..compiler.job import Priority
from ..health import BuildError
from ..internals import current_device, disable_autocast
from ..planning.planner import torch_plan
from ..planning.request import Request
from ..planning.torch_kernels import TorchKernel, kernel_for
from ..planning.tuning import admits_torch
from ..problem import Extents, Matrix, Problem
from ..problem.arch import require_runnable
from ..problem.lowering import Layout
from ..problem.plan import Plan
from ..problem.tokens import with_tokens
from ..problem.validation import normalise
from ..stats import BACKENDS, CALLS, STAND_IN_CALLS
from . import executor
from .executor import Scalars, Tensors
from .interim import Interim
from .kernels import kernels_of
from .loading import load, unloaded
from .torch_product import torch_product

# As `executor.Execute`, on any current device. None means that the call is torch's to make.
Run = Callable[..., Tensors | None]
# Told of each new plan, and returns what to call whenever that plan runs.
Observer = Callable[[Request, Plan], Callable[[], object]]
# From a count of tokens, and the dimensions that make it up, to that call's run.
Rebind = Callable[[int, tuple[int, ...]], Run]

OBSERVERS: list[Observer] = []


def prepare(request: Request, plan: Plan | None = None) -> Run:
    """The function that runs a call. `plan` is the request's own, if the caller has made it."""
    plan, run = _bind_first_that_builds(request, plan, _bind_or_put_off)
    return _by_torch(request, plan) if plan.backend == "torch" else run


def rebinder(request: Request, plan: Plan) -> Rebind | None:
    """`prepare` for the other calls of a plan's bucket. None unless its kernels are running."""
    if plan.backend == "torch":
        if _torchs_kernel(request):  # whose run holds one call's sizes
            return None
        run = prepare(request, plan)
        return lambda *_tokens: run
    if unloaded(kernels_of([plan]), request.device) or _admitted(request, plan) is not plan:
        return None
    assert plan.buckets is not None
    mode, outputs, index = plan.buckets.mode, request.outputs, _index_to_switch_to(request.device)
    bind, (m, n, k, batch, ragged) = executor.binder(plan, request.device), plan.problem.extents

    def rebind(count: int, tokens: tuple[int, ...]) -> Run:
        if mode == "k":
            run: Run = bind(Extents(m, n, count, batch, ragged), outputs)
        else:
            layouts = [Layout.contiguous(x.dtype, (*tokens, x.shape[-1])) for x in outputs]
            run = bind(Extents(count, n, k, batch, ragged), layouts)
        if request.has_out:
            run = _with_alias_check(run, with_tokens(plan.problem, mode, count), plan)
        return run if index is None else _on_device(run, index)

    return rebind


def leave_to_torch(*_arguments: Any) -> None:
    CALLS["torch"].add()


def leave_uncounted(*_arguments: Any) -> None:
    """Nothing is computed, or a further call is counted."""


def _by_torch(request: Request, plan: Plan) -> Run:
    problem, kernel = request.problem, _torchs_kernel(request)
    if kernel is None:
        return leave_uncounted if _is_composed(problem) else _guarded(request, plan, leave_to_torch)
    multiply, shape = torch_product(normalise(problem), kernel), request.outputs[0].shape

    def run(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensors:
        leave_to_torch()
        with torch.no_grad(), disable_autocast():
            # Autograd would not let a view be changed in place later.
            result = multiply(tensors, scalars, None).contiguous().resize_(shape)
            return (result if outputs is None else outputs[0].copy_(result),)

    return _guarded(request, plan, run)


def _torchs_kernel(request: Request) -> TorchKernel | None:
    """One that the caller would not find by itself, so that the call is made here."""
    arch = request.arch()
    if arch is None or request.is_torchs or request.problem.ragged:
        return None
    kernel = kernel_for(request.problem, arch)
    # Whoever asks for torch by name gets the steps that they would have written.
    return None if kernel == "activating" and request.options.backend else kernel


def _is_composed(problem: Problem) -> bool:
    """Whether torch makes the call of a plainer product, which is then the one to count."""
    preset = problem.graph.preset
    if problem.weight or problem.gathered:
        return True
    return not preset or bool(problem.row_sums) or (preset.is_fused and not problem.a.scales)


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
    return executor.bind(plan, request.outputs, request.device)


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
            run = _with_alias_check(run, request.problem, plan)
        if (index := _index_to_switch_to(request.device)) is not None:
            run = _on_device(run, index)
    return _observed(run, request, plan) if OBSERVERS and not plan.problem.is_pointwise else run


def _index_to_switch_to(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" and _has_several_devices() else None


@functools.cache
def _has_several_devices() -> bool:
    """Asked once CUDA is initialised, after which the answer cannot change."""
    return torch.cuda.device_count() > 1


def _by_torch_meanwhile(request: Request) -> Run | None:
    """None unless the options let torch run in place of a wait."""
    if request.options.compile != "background" or not admits_torch(request.options):
        return None

    def stand_in(*arguments: Any) -> Tensors | None:
        STAND_IN_CALLS.add()
        return run(*arguments)

    run = _by_torch(request, torch_plan(request.problem, None, "our kernel is compiling"))
    return run if run is leave_uncounted else stand_in


def _with_copy_free_fallback(run: Run, request: Request) -> Run:
    # Another kernel may round differently, which batch-invariant mode promises not to do.
    if request.options.batch_invariant:
        return run

    def attempt(*arguments: Any) -> Tensors | None:
        try:
            return run(*arguments)
        except executor.RepackMemoryError:
            if request.options.backend == "cute":
                raise
        return _bind_first_that_builds(replace(request, allow_copies=False))[1](*arguments)

    return attempt


def _with_alias_check(run: Run, problem: Problem, plan: Plan) -> Run:
    """An `out` that overlaps an input is written only once the inputs have been read."""
    slots = problem.slots

    def span(matrix: Matrix) -> int:
        return matrix.span(problem.batch) * matrix.dtype.itemsize

    # Each element of an input is read before the same place in `out` is written, though a fallback
    # would read it a second time.
    in_place = problem.graph.inputs if plan.fallback is None else ()
    out_span, read = span(problem.out), list(slots.items())[: list(slots).index("out")]
    hazards = [
        (index, -span(matrix), name in in_place and matrix == problem.out)
        for index, (name, matrix) in enumerate(read)
        if matrix is not None
    ]

    def guarded(tensors: Tensors, scalars: Scalars, outputs: Tensors) -> Tensors | None:
        (out,) = outputs
        start = out.data_ptr()
        for index, before, may_be_out in hazards:
            if before < (gap := tensors[index].data_ptr() - start) < out_span and (
                gap or not may_be_out
            ):
                break
        else:
            return run(tensors, scalars, outputs)
        scratch = torch.empty_strided(out.shape, out.stride(), dtype=out.dtype, device=out.device)
        return None if run(tensors, scalars, (scratch,)) is None else (out.copy_(scratch),)

    return guarded


def _on_device(run: Run, index: int) -> Run:
    def switched(*arguments: Any) -> Tensors | None:
        if current_device() == index:
            return run(*arguments)
        with torch.cuda.device(index):
            return run(*arguments)

    return switched


def _observed(run: Run, request: Request, plan: Plan) -> Run:
    reports = [observer(request, plan) for observer in OBSERVERS]

    def observed(*arguments: Any) -> Tensors | None:
        for report in reports:
            report()
        return run(*arguments)

    return observed
