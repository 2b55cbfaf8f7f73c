"""A model's state dict without `QuantizedWeight`s, for formats that hold only plain tensors."""

from collections.abc import Mapping
from typing import Any

from .saving import HEADER
from .tensor import QuantizedWeight


def flatten_weights(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Each `QuantizedWeight` becomes plain tensors, such as `name.codes` and `name.scales`."""
    flat: dict[str, Any] = {}
    for name, value in state_dict.items():
        if isinstance(value, QuantizedWeight):
            flat.update((f"{name}.{part}", x) for part, x in value.state_dict().items())
        else:
            flat[name] = value
    return flat


def unflatten_weights(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten_weights`."""
    split = [(name, *name.rpartition(".")[::2]) for name in state_dict]
    weights: dict[str, dict[str, Any]] = {owner: {} for _, owner, last in split if last == HEADER}
    restored = {}
    for name, owner, last in split:
        if owner in weights:
            weights[owner][last] = state_dict[name]
        else:
            restored[name] = state_dict[name]
    for owner, tensors in weights.items():
        try:
            restored[owner] = QuantizedWeight.from_state_dict(tensors)
        except ValueError as error:
            raise ValueError(f"{owner}: {error}") from None
    return restored
