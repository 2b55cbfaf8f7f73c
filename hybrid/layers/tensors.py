"""What the layers ask of their tensors."""

from collections.abc import Sequence

from torch import Tensor

from ..ops.eager import PLAIN
from ..ops.plain.routing import is_dense
from ..ops.plain.subclasses import is_distributed
from ..quant.weights.tensor import QuantizedWeight


def are_ordinary(*tensors: Tensor | None) -> bool:
    """Whether each is dense and whole, or else a tracer's stand-in for such a tensor."""
    return all(x is None or (is_dense(x) and (type(x) in PLAIN or _is_whole(x))) for x in tensors)


def _is_whole(x: Tensor) -> bool:
    return not (is_distributed(type(x)) or isinstance(x, QuantizedWeight))


def require_shape(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise RuntimeError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
