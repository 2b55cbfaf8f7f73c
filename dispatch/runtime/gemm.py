"""The way in: plain tensors to a cached, bound plan."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, float32

from ..internals import sm_carveout
from ..planning import tuning
from ..planning.only_faster import is_too_small
from ..planning.request import Request
from ..problem import Fusion
from ..problem.flags import READERS, tf32_allowed
from ..problem.lowering import Layout, result_shape
from ..problem.options import FALLBACK_GUARD, Options, process_defaults, scoped_options
from ..problem.plan import Plan
from ..problem.validation import UnusableError
from ..stats import CALLS
from .autotune import prepare
from .binding import OBSERVERS, Observer, Run, leave_to_torch, with_extras

CACHED_PLANS = 4096

# One torch function's own rules, applied when a call is first seen: from (a, b, addend) to the
# view of `b` that is multiplied, or to None for arguments that the function does not take.
Admit = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
# The same for a fused call, from (a, b, addend, residual, fusion, out_dtype). It raises instead.
AdmitFused = Callable[..., Tensor]

_runs: dict[Hashable, Run] = {}
_runs_lock = threading.Lock()
_count_as_torchs = CALLS["torch"].add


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
    if options is FALLBACK_GUARD:
        return None
    dtype = a.dtype
    read_flags = READERS.get(dtype)
    is_torchs = read_flags is None or (only_faster and dtype is float32 and is_too_small(a, b))
    if is_torchs and not (backend or a.is_meta or _needs_plan(options, read_flags is not None)):
        _count_as_torchs()
        return None
    try:
        a_address, b_address = a.data_ptr(), b.data_ptr()
        # fmt: off
        key: Hashable = (
            a.shape, a.stride(), dtype, a.device, a_address & 15 if a_address else None,
            b.shape, b.stride(), b.dtype, b.device, b_address & 15 if b_address else None,
            a_address == b_address, out_dtype, backend, only_faster, admit, options, sm_carveout(),
            read_flags and read_flags(),
        )
        # fmt: on
        if out is not None or alpha != 1.0 or beta != 1.0:
            alpha, beta = float(alpha), float(beta)
            key = key, _describe(addend), _describe(out), alpha == 1, alpha == 0, beta == 0
        elif addend is not None:
            key, alpha, beta = (key, _describe(addend)), 1.0, 1.0
    except (RuntimeError, TypeError):  # a sparse or nested tensor, or a complex scalar
        _count_as_torchs()
        return None
    run = _runs.get(key)
    if run is None:
        choices = out_dtype, backend, only_faster, admit
        run = _remember(key, _first_sight(a, b, addend, alpha, beta, out, *choices))
    return run(a, b, addend, alpha, beta, out)


def fused_gemm(
    a: Tensor,
    b: Tensor,
    fusion: Fusion,
    addend: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    admit: AdmitFused | None = None,
) -> tuple[Tensor, Tensor | None] | None:
    """activation(a @ b + addend) + residual, and the slopes or row sums that `fusion` asks for.

    As `gemm`, for arguments that the caller or `admit` has checked. Slopes have the shape of a @ b,
    and row sums that shape without N. After None, which is not counted, the caller is to make the
    plain product.
    """
    options = scoped_options()
    if options is FALLBACK_GUARD:
        return None
    tensors, choices = (a, b, addend, residual), (fusion, out_dtype, backend, admit)
    try:
        key = *map(_describe, tensors), choices, options, _context(a, b)
        run = _runs.get(key)
    except (RuntimeError, TypeError):  # a sparse or nested tensor, or a list for a name
        return None
    if run is None:
        run = _remember(key, _first_fused_sight(*tensors, *choices))
    return run(*tensors)  # type: ignore[return-value]


def gemm_with_column_sums(
    a: Tensor, b: Tensor, column_major: bool, backend: str | None
) -> tuple[Tensor, Tensor] | None:
    """a.T @ b for 16-bit matrices, and the float32 sums of b's columns, from one kernel.

    None, as from `fused_gemm`, unless the plain product's back end can make both. Another would
    lose more on the product than a second pass over `b` costs.
    """
    options = scoped_options()
    if options is FALLBACK_GUARD:
        return None
    try:
        key = _describe(a), _describe(b), column_major, backend, options, _context(a, b)
    except RuntimeError:  # a sparse or batched gradient
        return None
    run = _runs.get(key)
    if run is None:
        run = _remember(key, _first_sight_of_sums(a, b, column_major, backend))
    return run(b, a, None, None)  # type: ignore[return-value]


def run_for(
    request_of: Callable[..., Request],
    tensors: tuple[Tensor | None, ...],
    choices: tuple[Hashable, ...],
) -> Run:
    """The cached run of `request_of(*tensors, *choices)`, which raises for bad arguments."""
    options = scoped_options()
    if options is FALLBACK_GUARD:
        return _leave_uncounted
    try:
        key = *map(_describe, tensors), choices, request_of, options, sm_carveout(), tf32_allowed()
        run = _runs.get(key)
    except (AttributeError, TypeError):  # not a tensor, or not a choice: the checks say which
        request_of(*tensors, *choices)
        raise
    except RuntimeError:  # a sparse or nested tensor
        return leave_to_torch
    if run is not None:
        return run
    request = request_of(*tensors, *choices)
    if _lack_memory(*tensors):
        return _remember(key, _leave_uncounted if request.device.type == "meta" else leave_to_torch)
    return _remember(key, prepare(request))


def forget_plans() -> None:
    """Make every call plan again, because something that plans depend on has changed."""
    with _runs_lock:
        _runs.clear()
    _needs_plan.cache_clear()


def observe(observer: Observer) -> None:
    """Report every GEMM from now on."""
    OBSERVERS.append(observer)
    forget_plans()


@functools.lru_cache
def _needs_plan(options: Options | None, has_kernels: bool) -> bool:
    """For a call that torch gets unless the user has said otherwise, or wants to hear of it."""
    options = options or process_defaults()
    if OBSERVERS or options.backend or (options.autotune and has_kernels):
        return True
    return has_kernels and not (tuning.admits_torch(options) and tuning.is_empty())


def _describe(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    address = tensor.data_ptr()
    alignment = address & 15 if address else None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment


def _context(a: Tensor, b: Tensor) -> Hashable:
    """What a plan depends on, besides the layouts and the options."""
    read_flags = READERS.get(b.dtype)
    return a.data_ptr() == b.data_ptr(), sm_carveout(), read_flags and read_flags()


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
    if _lack_memory(a, b, addend, out):
        return _leave_uncounted if a.is_meta else leave_to_torch
    right = b if admit is None else admit(a, b, addend)
    if right is None:
        return leave_to_torch

    def request_with(addend: Tensor | None, out: Tensor | None) -> Request:
        return Request.of(a, right, addend, alpha != 1, out, out_dtype, backend, only_faster)

    try:
        if admit and out is not None and out.shape != result_shape(a.shape, right.shape):
            result = request_with(addend, None).result
            fits = (out.dtype, out.device) == (result.dtype, a.device)
            return _with_resize(result.shape, choices) if fits else leave_to_torch
        request = request_with(addend, out)
    except RuntimeError:
        if admit is None:
            raise
        return leave_to_torch
    if alpha == 0:  # whether a NaN in the product then shows is up to torch's BLAS
        return leave_to_torch
    if addend is None or beta != 0:
        return prepare(request)
    run = prepare(request_with(None, out))  # the addend is not read, so its NaNs do not spread
    return lambda a, b, _addend, *rest: run(a, b, None, *rest)


def _first_fused_sight(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    residual: Tensor | None,
    fusion: Fusion,
    out_dtype: torch.dtype | None,
    backend: str | None,
    admit: AdmitFused | None,
) -> Callable[..., Any]:
    right = b if admit is None else admit(a, b, addend, residual, fusion, out_dtype)
    if _lack_memory(a, b, addend, residual):
        return _leave_uncounted
    request = Request.of(a, right, addend, False, None, out_dtype, backend, False, residual, fusion)
    plan = request.plan()
    return _leave_uncounted if plan.backend == "torch" else _fused_run(request, plan, a, right)


def _first_sight_of_sums(
    a: Tensor, b: Tensor, column_major: bool, backend: str | None
) -> Callable[..., Any]:
    if _lack_memory(a, b):
        return _leave_uncounted
    # A kernel reduces its left operand, so it computes b.T @ a, into a view of the result.
    k, n = a.shape[1], b.shape[1]
    out = a.new_empty(n, k).T if column_major else a.new_empty(k, n)
    fused = Request.of(b.T, a, out=out.T, backend=backend, fusion=Fusion(reduction="sum"))
    plain = Request.of(*((b.T, a) if column_major else (a.T, b)), backend=backend)
    try:
        plan = fused.plan()
        if plan.backend == "torch" or plan.backend != plain.plan().backend:
            return _leave_uncounted
    except UnusableError:  # a forced back end may yet have the plain product
        return _leave_uncounted
    return _fused_run(replace(fused, result=Layout.of(out), has_out=False), plan, b.T, a)


def _fused_run(request: Request, plan: Plan, a: Tensor, b: Tensor) -> Callable[..., Any]:
    shape = result_shape(a.shape, b.shape)
    rows = shape[:-1] if b.ndim > 1 else shape
    return with_extras(prepare(request, plan), request.problem, shape, rows)


def _lack_memory(*tensors: Tensor | None) -> bool:
    """Meta tensors and autograd's symbolic zeros have elements but no memory."""
    return any(x.is_meta or (not x.data_ptr() and x.numel()) for x in tensors if x is not None)


def _with_resize(shape: tuple[int, ...], choices: tuple[Any, ...]) -> Run:
    def resize_and_run(
        a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, out: Tensor | None
    ) -> Tensor | None:
        assert out is not None
        if out is a or out is b or out is addend:  # resizing would change an input
            _count_as_torchs()
            return None
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape "
                f"{list(out.shape)}, which does not match the required output shape {list(shape)}.",
                stacklevel=2,
            )
        return gemm(a, b, addend, alpha, beta, out.resize_(shape), *choices)

    return resize_and_run


def _leave_uncounted(*_arguments: Any) -> None:
    """Nothing is computed, or a further call is counted."""
