"""Which tensor subclasses can take our operators. The others know only torch's functions."""

import functools
from typing import Any

from torch import Tensor

from ...dispatch.internals import run_while_tracing
from .operator import gemm_op

# These of torch's own pass on any operator. Their modules are slow to import, and move.
_TRANSPARENT = "AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor", "Parameter"
_DTENSOR = "torch.distributed.tensor.DTensor"


@run_while_tracing
def takes_our_operators(kind: type) -> bool:
    return _takes_our_operators(kind)


@run_while_tracing
def is_distributed(kind: type) -> bool:
    return any(name_of(base) == _DTENSOR for base in kind.__mro__)


def name_of(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.cache
def _takes_our_operators(kind: type) -> bool:
    if not issubclass(kind, Tensor):
        return False
    if getattr(kind, "takes_hybrid_operators", False):
        return True
    for base in kind.__mro__[: kind.__mro__.index(Tensor)]:
        name = name_of(base)
        intercepts = "__torch_function__" in vars(base) or "__torch_dispatch__" in vars(base)
        if name == _DTENSOR:
            _register_shardings()
        elif intercepts and not (name.startswith("torch.") and base.__name__ in _TRANSPARENT):
            return False
    return True


@functools.cache
def _register_shardings() -> None:
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding(gemm_op)(_gemm_shardings)


def _gemm_shardings(a: Any, b: Any, addend: Any, *settings: Any) -> list[tuple[Any, Any]]:
    """Each way to spread a product over a mesh dimension: result and argument placements."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    # Axes are named: batches by their distance from the end, and the others by their letter.
    a_axes = [*range(2 - a.ndim, 0), "m", "k"] if a.ndim > 1 else ["k"]
    b_axes = [*range(2 - b.ndim, 0), "k", "n"] if b.ndim > 1 else ["k"]
    axes = [*range(2 - max(a.ndim, b.ndim), 0), *(x for x in "mn" if x in a_axes + b_axes)]
    addend_axes = [] if addend is None else axes[len(axes) - addend.ndim :]

    def along(axis: Any, spec: Any, names: list[Any]) -> Any:
        is_spread = axis in names and spec.shape[names.index(axis)] != 1
        return Shard(names.index(axis)) if is_spread else Replicate()

    ways: list[tuple[Any, ...]] = [(Replicate(),) * 4]
    ways.append((Partial(), Shard(a_axes.index("k")), Shard(b_axes.index("k")), Partial()))
    for dim, axis in enumerate(axes):
        operands = along(axis, a, a_axes), along(axis, b, b_axes)
        if any(placement.is_shard() for placement in operands):
            ways.append((Shard(dim), *operands, along(axis, addend, addend_axes)))
    return [
        ([result], [of_a, of_b, None if addend is None else of_addend, *[None] * len(settings)])
        for result, of_a, of_b, of_addend in ways
    ]
