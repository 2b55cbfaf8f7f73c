"""The one way in: plain tensors to a cached, bound plan."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, float32
from torch._C import _get_sm_carveout_experimental as sm_carveout

from . import executor, health
from .arch import require_runnable
from .families.registry import FAMILIES
from .lowering import result_shape
from .options import TORCHS_TURN, scoped_options
from .plan import Plan
from .request import Request, tf32_allowed
from .stats import CALLS

CACHED_PLANS = 4096

# As `executor.Execute`, on any current device. None means that the call is torch's to make.
Run = Callable[[Tensor, Tensor, Tensor | None, float, float, Tensor | None], Tensor | None]
# One torch function's own rules, applied when a call is first seen: from (a, b, addend) to the
# view of `b` that is multiplied, or to None for arguments that the function does not take.
Admit = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
# Told of each new plan, and returns what to call whenever that plan runs.
Observer = Callable[[Request, Plan], Callable[[], None]]

_runs: dict[Hashable, Run] = {}
_runs_lock = threading.Lock()
_observers: list[Observer] = []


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
    admit: Admit | None = None,
) -> Tensor | None:
    """alpha * a @ b + beta * addend, by torch.matmul's shape rules, outside autograd.

    The tensors hold their own values (no negated views). Returns None, having counted the call,
    where the caller is to ask torch. Arguments that have no product raise RuntimeError. With
    `admit` they are left to torch instead, for its own error, and `out` is resized as torch would.
    """
    options = scoped_options()
    if options is TORCHS_TURN:
        return None
    try:
        a_address, b_address, dtype = a.data_ptr(), b.data_ptr(), a.dtype
        # fmt: off
        key: Hashable = (
            a.shape, a.stride(), dtype, a.device, a_address & 15 if a_address else None,
            b.shape, b.stride(), b.dtype, b.device, b_address & 15 if b_address else None,
            out_dtype, backend, only_faster, admit, options, sm_carveout(),
            dtype is float32 and tf32_allowed(),
        )
        # fmt: on
        if addend is not None or out is not None or alpha != 1:
            alpha, beta = float(alpha), float(beta)
            key = key, _describe(addend), _describe(out), alpha == 1, alpha == 0, beta == 0
    except (RuntimeError, TypeError):  # a sparse or nested tensor, or a complex scalar
        CALLS["torch"].add()
        return None
    run = _runs.get(key)
    if run is None:
        choices = out_dtype, backend, only_faster, admit
        run = _remember(key, _first_sight(a, b, addend, alpha, beta, out, *choices))
    return run(a, b, addend, alpha, beta, out)


def forget_plans() -> None:
    """Make every call plan again, because something that plans depend on has changed."""
    with _runs_lock:
        _runs.clear()


def observe(observer: Observer) -> None:
    """Report every GEMM from now on."""
    _observers.append(observer)
    forget_plans()


def _describe(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    address = tensor.data_ptr()
    alignment = address & 15 if address else None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment


def _remember(key: Hashable, run: Run) -> Run:
    with _runs_lock:
        if len(_runs) >= CACHED_PLANS:
            del _runs[next(iter(_runs))]
        _runs[key] = run
    return run


def _first_sight(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    alpha: float,
    beta: float,
    out: Tensor | None,
    *choices: Any,
) -> Run:
    out_dtype, backend, only_faster, admit = choices
    tensors = [x for x in (a, b, addend, out) if x is not None]
    # Meta tensors and autograd's symbolic zeros have elements but no memory.
    if any(x.is_meta or (x.numel() and not x.data_ptr()) for x in tensors):
        return _leave_uncounted if a.is_meta else _leave_to_torch
    right = b if admit is None else admit(a, b, addend)
    if right is None:
        return _leave_to_torch

    def request_with(addend: Tensor | None, out: Tensor | None) -> Request:
        return Request.of(a, right, addend, alpha != 1, out, out_dtype, backend, only_faster)

    try:
        if admit and out is not None and out.shape != result_shape(a.shape, right.shape):
            result = request_with(addend, None).result
            fits = (out.dtype, out.device) == (result.dtype, a.device)
            return _with_resize(result.shape, choices) if fits else _leave_to_torch
        request = request_with(addend, out)
    except RuntimeError:
        if admit is None:
            raise
        return _leave_to_torch
    if alpha == 0:  # whether a NaN in the product then shows is up to torch's BLAS
        return _leave_to_torch
    if addend is None or beta != 0:
        return _prepare(request)
    run = _prepare(request_with(None, out))  # the addend is not read, so its NaNs do not spread
    return lambda a, b, _addend, *rest: run(a, b, None, *rest)


def _with_resize(shape: tuple[int, ...], choices: tuple[Any, ...]) -> Run:
    def resize_and_run(
        a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, out: Tensor | None
    ) -> Tensor | None:
        assert out is not None
        if out is a or out is b or out is addend:  # resizing would change an input
            CALLS["torch"].add()
            return None
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape "
                f"{list(out.shape)}, which does not match the required output shape {list(shape)}.",
                stacklevel=2,
            )
        return gemm(a, b, addend, alpha, beta, out.resize_(shape), *choices)

    return resize_and_run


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
            # A full GPU says nothing about the back end, and may pass.
            if forced or "out of memory" in str(error):
                raise
            health.drop(plan.backend, error)
    return plan, _leave_to_torch


def _leave_to_torch(*_arguments: Any) -> None:
    CALLS["torch"].add()


def _leave_uncounted(*_arguments: Any) -> None:
    """Nothing is computed."""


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
    a_span, b_span, out_span = spans["a"], spans["b"], spans["out"]
    addend_span = spans.get("addend", 0)
    # Each element of the addend is read before the same place in `out` is written.
    updates_in_place = problem.addend == problem.out

    def guarded(
        a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, out: Tensor | None
    ) -> Tensor | None:
        assert out is not None
        start = out.data_ptr()
        overlaps = (
            -a_span < a.data_ptr() - start < out_span or -b_span < b.data_ptr() - start < out_span
        )
        if addend is not None and -addend_span < (gap := addend.data_ptr() - start) < out_span:
            overlaps = overlaps or gap != 0 or not updates_in_place
        if not overlaps:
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
    reports = [observer(request, plan) for observer in _observers]

    def observed(*arguments: Any) -> Tensor | None:
        for report in reports:
            report()
        return run(*arguments)

    return observed
