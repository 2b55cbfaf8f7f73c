"""The one way in: plain tensors to a cached, bound plan."""

import contextlib
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_sm_carveout_experimental as sm_carveout

from . import executor, health
from .arch import require_runnable
from .families.registry import FAMILIES
from .options import current_options
from .plan import Plan
from .request import Request, tf32_allowed
from .stats import CALLS

CACHED_PLANS = 4096

# As `executor.Execute`, on any current device. None means that the call is torch's to make.
Run = Callable[[Tensor, Tensor, Tensor | None, float, float, Tensor | None], Tensor | None]

_runs: dict[Hashable, Run] = {}
_runs_lock = threading.Lock()
_observers: list[Callable[[Request, Plan], None]] = []


def gemm(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    only_faster: bool = False,
) -> Tensor | None:
    """alpha * a @ b + beta * addend, by torch.matmul's shape rules, outside autograd.

    The tensors are dense, hold their own values (no negated views), and `out` has the result's
    shape. Returns None, having counted the call, where the plan is that the caller asks torch.
    """
    dtype = a.dtype
    # fmt: off
    key: Hashable = (
        a.shape, a.stride(), dtype, a.device, a.data_ptr() & 15,
        b.shape, b.stride(), b.dtype, b.device, b.data_ptr() & 15,
        out_dtype, backend, only_faster, current_options(), sm_carveout(),
        dtype is torch.float32 and tf32_allowed(),
    )
    # fmt: on
    if addend is not None or out is not None or alpha != 1:
        key = key, _describe(addend), _describe(out), alpha != 1
    run = _runs.get(key)
    if run is None:
        request = Request.of(a, b, addend, alpha != 1, out, out_dtype, backend, only_faster)
        run = _remember(key, _prepare(request))
    return run(a, b, addend, alpha, beta, out)


def forget_plans() -> None:
    """Make every call plan again, because something that plans depend on has changed."""
    with _runs_lock:
        _runs.clear()


def observe(observer: Callable[[Request, Plan], None]) -> None:
    """Call `observer` before every GEMM from now on."""
    _observers.append(observer)
    forget_plans()


def _describe(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15


def _remember(key: Hashable, run: Run) -> Run:
    with _runs_lock:
        if len(_runs) >= CACHED_PLANS:
            del _runs[next(iter(_runs))]
        _runs[key] = run
    return run


def _prepare(request: Request) -> Run:
    plan, run = _bind_first_that_builds(request)
    if plan.repairs:
        run = _with_copy_free_fallback(run, request)
    if plan.backend != "torch":
        if request.has_out:
            run = _with_alias_check(run, request)
        if request.device.type == "cuda" and torch.cuda.device_count() > 1:
            run = _on_device(run, request.device.index)
    return _observed(run, request, plan) if _observers else run


def _bind_first_that_builds(request: Request) -> tuple[Plan, Run]:
    while (plan := request.plan()).backend != "torch":
        assert plan.arch is not None
        require_runnable(plan.arch)
        forced = request.options.backend is not None
        if not (forced or FAMILIES[plan.kernel].admit(plan, request.device.index)):
            continue
        is_cuda = request.device.type == "cuda"
        try:
            with torch.cuda.device(request.device) if is_cuda else contextlib.nullcontext():
                return plan, executor.bind(plan, request.result, request.device)
        except Exception as error:
            if forced:
                raise
            health.drop(plan.backend, error)
    return plan, _leave_to_torch


def _leave_to_torch(*_arguments: Any) -> None:
    CALLS["torch"].add()


def _with_copy_free_fallback(run: Run, request: Request) -> Run:
    # Another kernel may round differently, which batch-invariant mode promises not to do.
    if request.options.batch_invariant:
        return run

    def attempt(*arguments: Any) -> Tensor | None:
        try:
            return run(*arguments)
        except executor.RepairMemoryError:
            if request.options.backend == "cute":
                raise
        return _bind_first_that_builds(replace(request, allow_copies=False))[1](*arguments)

    return attempt


def _with_alias_check(run: Run, request: Request) -> Run:
    """An `out` that overlaps an input is written only once the inputs have been read."""
    problem = request.problem
    spans = {n: x.span(problem.batch) * x.dtype.itemsize for n, x in problem.matrices.items()}
    # Each element of the addend is read before the same place in `out` is written.
    updates_in_place = problem.addend == problem.out

    def guarded(
        a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, out: Tensor | None
    ) -> Tensor | None:
        assert out is not None
        start = out.data_ptr()
        inputs = {"a": a, "b": b}
        if addend is not None and not (updates_in_place and addend.data_ptr() == start):
            inputs["addend"] = addend
        if all(not -spans[n] < x.data_ptr() - start < spans["out"] for n, x in inputs.items()):
            return run(a, b, addend, alpha, beta, out)
        scratch = torch.empty_strided(out.shape, out.stride(), dtype=out.dtype, device=out.device)
        result = run(a, b, addend, alpha, beta, scratch)
        return None if result is None else out.copy_(result)

    return guarded


def _on_device(run: Run, index: int) -> Run:
    def switched(*arguments: Any) -> Tensor | None:
        if torch._C._cuda_getDevice() == index:
            return run(*arguments)
        with torch.cuda.device(index):
            return run(*arguments)

    return switched


def _observed(run: Run, request: Request, plan: Plan) -> Run:
    def observed(*arguments: Any) -> Tensor | None:
        for observer in _observers:
            observer(request, plan)
        return run(*arguments)

    return observed
