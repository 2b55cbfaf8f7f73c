"""The way of `fused_matmul`: from a user's function and its arguments to a call, and back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.internals import run_while_tracing
from ..dispatch.problem.call import Call
from ..dispatch.problem.epilogue.graph import BLOCK, Graph
from ..dispatch.problem.formats import EPILOGUE_TYPES
from ..dispatch.runtime.executor import Scalars, Tensors
from . import autocast, checks, operators, reference, routing
from .eager import is_eager
from .plain import routing as plain
from .plain.forms import MATMUL
from .scales import Scale, by_levels
from .tracing.cache import traced
from .tracing.tracer import NUMBER, Ending, Trace


@run_while_tracing
def _trace(fn: Callable[..., Any], rank: int, kinds: tuple[Any, ...]) -> Trace:
    return traced(fn, rank, kinds)


def route_fused(
    a: Tensor,
    b: Tensor,
    fn: Callable[..., Any],
    args: Sequence[Any],
    scale_a: Scale | None,
    scale_b: Scale | None,
    offs: Tensor | None,
    backend: str | None,
) -> Any:
    trace, tensors, scalars, settings = prepare(a, b, fn, args, scale_a, scale_b, offs)
    text, endings, is_sequence = trace
    if is_eager(*tensors):
        results = routing.route(call_of(text, settings, backend), tensors, scalars)
    elif any(settings) or _suits_operator(tensors, backend):
        results = operators.fused_matmul_op(
            tensors, scalars or None, text, None, *settings, backend
        )
    else:
        return _as_torch_code(a, b, fn, args, trace, backend)
    if not (is_sequence or endings[0][1]):  # one matrix, which is finished
        return results[0]
    finished = [
        _ended(x, end, a, b) if end[1] else x for x, end in zip(results, endings, strict=True)
    ]
    return tuple(finished) if is_sequence else finished[0]


def route_gathered(
    a: Tensor,
    b: Tensor,
    fn: Callable[..., Tensor],
    args: Sequence[Any],
    offs: Tensor,
    index: Tensor,
    places: Tensor,
) -> Tensor:
    """`route_fused` of a[index], for dense tensors and one matrix of results. See `rows`."""
    (text, *_), (*tensors, offs), scalars, settings = prepare(a, b, fn, args, None, None, offs)
    given = *tensors, places, index, offs
    if is_eager(*given):
        return routing.route(call_of(text, settings)._replace(gathered=True), given, scalars)[0]
    return operators.gathered_matmul_op(given, scalars or None, text, None)[0]  # type: ignore[no-any-return]


def call_of(text: str, settings: tuple[int, bool], backend: str | None = None) -> Call:
    """From what `prepare` returns."""
    levels, grouped = settings
    return Call(Graph.parse(text), None, backend, False, levels > 0, grouped, levels=levels or 1)


def prepare(
    a: Tensor,
    b: Tensor,
    fn: Callable[..., Any],
    args: Sequence[Any],
    scale_a: Scale | None,
    scale_b: Scale | None,
    offs: Tensor | None,
) -> tuple[Trace, Tensors, Scalars, tuple[int, bool]]:
    """The trace, the call's tensors and scalars, its levels of scales and whether it has groups."""
    checks.check_both_scales(scale_a, scale_b)
    scales = () if scale_a is None else by_levels(scale_a, scale_b)
    for x in a, b, *scales, a if offs is None else offs:
        if not isinstance(x, Tensor):  # naming them all would cost every call a microsecond
            checks.check_tensors({"a": a, "b": b, **checks.named_scales(scales)}, {"offs": offs})
    if a.ndim < 1 or b.ndim < 2:
        raise RuntimeError(
            f"a and b must have at least 1 and 2 dimensions, not {a.ndim} and {b.ndim}"
        )
    if not (scales or a.is_floating_point() or a.dtype == torch.int8):
        raise RuntimeError(f"a and b must be real floating-point tensors, not {a.dtype}")
    kinds: list[Any] = []
    inputs: list[Tensor] = []
    scalars: list[float] = []
    for index, arg in enumerate(args):
        if isinstance(arg, Tensor) and not arg.is_complex():
            kinds.append(arg.dtype)
            is_readable = arg.dtype in EPILOGUE_TYPES or arg.dtype == a.dtype == torch.float64
            inputs.append(arg if is_readable else arg.to(reference.widest(a.dtype)))
        elif arg is None or isinstance(arg, bool):
            kinds.append(arg)
        elif isinstance(arg, int | float | torch.SymInt | torch.SymFloat):
            kinds.append(NUMBER)
            scalars.append(arg * 1.0)  # type: ignore[arg-type]
        else:
            found = arg.dtype if isinstance(arg, Tensor) else type(arg).__name__
            raise TypeError(f"args[{index}] must be a real number or tensor, or None, not {found}")
    is_grouped = offs is not None or (bool(scales) and a.ndim == b.ndim == 3)
    rank = (3 if a.ndim == b.ndim else 2) if is_grouped else max(a.ndim, b.ndim) - (a.ndim == 1)
    offsets = [] if offs is None else [offs.contiguous()]
    tensors = a, b, *scales, *inputs, *offsets
    trace = _trace(fn, rank, tuple(kinds))
    if a.ndim == 1 and any(end[3] == -2 for end in trace[1]):
        raise RuntimeError("a must have 2 dimensions or more for a reduction that keeps the last")
    return trace, tensors, tuple(scalars), (len(scales) // 2, is_grouped)


def _suits_operator(tensors: Tensors, backend: str | None) -> bool:
    are_dense = all(plain.is_dense(tensor) for tensor in tensors)
    return are_dense and routing.suits_operator(list(tensors), tensors[0].dtype, backend)


def _ended(partial: Tensor, ending: Ending, a: Tensor, b: Tensor) -> Tensor:
    """The kernel reduces along one dimension. Torch does the rest, on what little is left."""
    _, op, dims, reduced, keepdim, halves = ending
    if op == BLOCK:
        return partial.T
    result = partial.unsqueeze(reduced)
    count = 1 if op != "mean" else (b.shape[-1] // halves if reduced == -1 else a.shape[-2])
    if others := [dim for dim in dims if dim != reduced]:
        reduce: Any = torch.sum if op == "sum" else torch.mean if op == "mean" else torch.amax
        result = reduce(result, others, keepdim=True)
    result = result if keepdim else result.squeeze(dims)
    return -result if op == "amin" else result / count if op == "mean" else result


def _as_torch_code(
    a: Tensor,
    b: Tensor,
    fn: Callable[..., Any],
    args: Sequence[Any],
    trace: Trace,
    backend: str | None,
) -> Any:
    """For a subclass, which knows only torch's own functions."""
    a, b, _ = autocast.cast(a, b, None)
    wide = reference.widest(a.dtype)
    product = plain.route(MATMUL, a.to(wide), b.to(wide), None, 1.0, 1.0, None, wide, backend)
    given = (x.to(wide) if isinstance(x, Tensor) and x.dtype != torch.bool else x for x in args)
    results = fn(product, *given)
    pairs = zip(results if trace[2] else [results], trace[1], strict=True)
    finished = [x.to(a.dtype) if end[0] else x for x, end in pairs]
    return tuple(finished) if trace[2] else finished[0]
