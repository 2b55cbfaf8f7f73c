"""The way in: plain tensors to a cached, bound plan."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..internals import sm_carveout
from ..planning import tuning
from ..planning.request import Request
from ..problem.call import Call
from ..problem.epilogue.graph import Preset
from ..problem.epilogue.presets import graph_of
from ..problem.flags import READERS
from ..problem.lowering import result_shape
from ..problem.options import FALLBACK_GUARD, process_defaults, scoped_options
from ..stats import CALLS
from .autotune import prepare
from .binding import OBSERVERS, Observer, Run, leave_to_torch, leave_uncounted
from .executor import Scalars, Tensors
from .families import Description, Family, Key, member_of

CACHED_PLANS = 4096

# One torch function's own rules, applied when a call is first seen: from (a, b, addend) to the
# view of `b` that is multiplied, or to None for arguments that the function does not take.
Admit = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
# As `Request.of`, with a function's own checks. None says that no kernel is to take the call.
RequestOf = Callable[..., Request | None]

Entry = TypeVar("Entry")

# Each call's `Run`, and each `Family` of calls. The oldest is dropped first.
_runs: OrderedDict[Key, Any] = OrderedDict()
_runs_lock = threading.Lock()
_count_as_torchs = CALLS["torch"].add


def run(
    call: Call,
    tensors: Tensors,
    scalars: Scalars = (),
    out: Tensor | None = None,
    request_of: RequestOf = Request.of,
) -> Tensors | None:
    """A call's outputs, outside autograd. The tensors hold their own values (no negated views).

    Arguments are checked only on a cache miss. None means that the caller is to ask torch. That is
    counted as torch's call, unless the caller will make it of a plainer product.
    """
    options = scoped_options()
    if options is FALLBACK_GUARD:
        return None
    try:
        a, b = tensors[0], tensors[1]
        read_flags = READERS.get(b.dtype)
        # fmt: off
        settings = (
            a.data_ptr() == b.data_ptr(), out is None, call, request_of, options, sm_carveout(),
            read_flags and read_flags(),
        )
        # fmt: on
        key: Key = settings, *map(_describe, tensors if out is None else (*tensors, out))
        found = _runs.get(key)
    except (AttributeError, TypeError):  # not a tensor, or not a choice: the checks say which
        request_of(*tensors, call=call, out=out)
        raise
    except RuntimeError:  # a sparse or nested tensor
        return None
    if found is None and (found := _borrowed(key)) is None:
        request = request_of(*tensors, call=call, out=out)
        is_ours = request is not None and not _lack_memory(*tensors, out)
        found = _remember(key, _planned(key, request) if request and is_ours else leave_uncounted)
    return found(tensors, scalars, None if out is None else (out,))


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
    """`run` for alpha * a @ b + beta * addend, spelled out to save host time.

    Arguments that have no product raise RuntimeError. With `admit` they are left to torch instead,
    for its own error, and `out` is resized as torch would.
    """
    options = scoped_options()
    if options is FALLBACK_GUARD:
        return None
    dtype = a.dtype
    read_flags = READERS.get(dtype)
    if read_flags is None:  # no kernel has the dtype, so only an error or a report needs a plan
        is_forced = backend or (options or process_defaults()).backend
        if not (is_forced or OBSERVERS or a.is_meta):
            _count_as_torchs()
            return None
    try:
        a_address, b_address = a.data_ptr(), b.data_ptr()
        scalars: Scalars = ()
        form = None
        if alpha != 1.0 or beta != 1.0:
            scalars = alpha, beta = float(alpha), float(beta)
            form = alpha == 1, alpha == 0, beta == 1, beta == 0
        # fmt: off
        key: Key = (
            (
                a_address == b_address, out is None, form, out_dtype, backend, only_faster, admit,
                options, sm_carveout(), read_flags and read_flags(),
            ),
            (a.shape, a.stride(), dtype, a.device, a_address & 15 if a_address else None),
            (b.shape, b.stride(), b.dtype, b.device, b_address & 15 if b_address else None),
        )
        # fmt: on
        if addend is not None:
            key += (_describe(addend),)
        if out is not None:
            key += (_describe(out),)
    except (RuntimeError, TypeError):  # a sparse or nested tensor, or a complex scalar
        _count_as_torchs()
        return None
    found = _runs.get(key)
    if found is None and (found := _borrowed(key)) is None:
        choices = out_dtype, backend, only_faster, admit
        found = _remember(key, _plain_run(key, a, b, addend, scalars, out, *choices))
    tensors = (a, b) if addend is None else (a, b, addend)
    outputs = found(tensors, scalars, None if out is None else (out,))
    return None if outputs is None else outputs[0]


def forget_plans() -> None:
    """Make every call plan again, because something that plans depend on has changed."""
    with _runs_lock:
        _runs.clear()


def observe(observer: Observer) -> None:
    """Report every GEMM from now on."""
    OBSERVERS.append(observer)
    forget_plans()


def _describe(tensor: Tensor) -> Description:
    address = tensor.data_ptr()
    alignment = address & 15 if address else None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment


def _remember(key: Key, entry: Entry) -> Entry:
    with _runs_lock:
        if len(_runs) >= CACHED_PLANS:
            _runs.popitem(last=False)
        _runs[key] = entry
    return entry


def _planned(key: Key, request: Request) -> Run:
    """The call's family, if it has one, keeps the plan for the other counts of its bucket."""
    plan = request.plan()
    # Tuning tells the counts of a bucket apart, and an observer hears of each.
    is_shared = plan.buckets and tuning.is_empty() and not (request.options.autotune or OBSERVERS)
    if is_shared and (member := member_of(key)) and Family.admits(key, member, request, plan):
        assert plan.buckets is not None
        family = _runs.get(member.family) or _remember(member.family, Family(plan.buckets))
        family.add(member, request, plan)
    return prepare(request, plan)


def _borrowed(key: Key) -> Run | None:
    member = member_of(key)
    family: Family | None = member and _runs.get(member.family)
    if not (member and family and (run := family.run_of(member.tokens))):
        return None
    with _runs_lock:
        if member.family in _runs:  # or else its own calls would push it out
            _runs.move_to_end(member.family)
    return _remember(key, run)


def _plain_run(
    key: Key,
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    scalars: Scalars,
    out: Tensor | None,
    *choices: Any,
) -> Run:
    (out_dtype, backend, only_faster, admit), (alpha, beta) = choices, scalars or (1, 1)
    if _lack_memory(a, b, addend, out):
        return leave_uncounted if a.is_meta else leave_to_torch
    right = b if admit is None else admit(a, b, addend)
    if right is None:
        return leave_to_torch

    def request_with(addend: Tensor | None, out: Tensor | None) -> Request:
        addends = () if addend is None else (addend,)
        preset = Preset(bool(addends), has_scalars=alpha != 1 or (bool(addends) and beta != 1))
        call = Call(graph_of(preset), out_dtype, backend, only_faster=only_faster)
        return Request.of(a, right, *addends, call=call, out=out)

    try:
        if admit and out is not None and out.shape != result_shape(a.shape, right.shape):
            (result,) = request_with(addend, None).outputs
            fits = (out.dtype, out.device) == (result.dtype, a.device)
            return _with_resize(result.shape, choices) if fits else leave_to_torch
        request = request_with(addend, out)
    except RuntimeError:
        if admit is None:
            raise
        return leave_to_torch
    if alpha == 0:  # whether a NaN in the product then shows is up to torch's BLAS
        return leave_to_torch
    if addend is not None and beta == 0:  # the addend is not read, so its NaNs do not spread
        request = request_with(None, out)
    count, numbers = 2 + len(request.problem.graph.inputs), request.problem.graph.scalars
    if numbers == len(scalars) and beta != 0:
        return _planned(key, request)
    prepared = prepare(request)
    return lambda tensors, scalars, outputs: prepared(tensors[:count], scalars[:numbers], outputs)


def _lack_memory(*tensors: Tensor | None) -> bool:
    """Meta tensors and autograd's symbolic zeros have elements but no memory."""
    return any(x.is_meta or (not x.data_ptr() and x.numel()) for x in tensors if x is not None)


def _with_resize(shape: tuple[int, ...], choices: tuple[Any, ...]) -> Run:
    def resize_and_run(tensors: Tensors, scalars: Scalars, outputs: Tensors) -> Tensors | None:
        (a, b, *addends), (alpha, beta), (out,) = tensors, scalars or (1.0, 1.0), outputs
        addend = addends[0] if addends else None
        if out is a or out is b or out is addend:  # resizing would change an input
            _count_as_torchs()
            return None
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape "
                f"{list(out.shape)}, which does not match the required output shape {list(shape)}.",
                stacklevel=2,
            )
        result = gemm(a, b, addend, alpha, beta, out.resize_(shape), *choices)
        return None if result is None else outputs

    return resize_and_run
