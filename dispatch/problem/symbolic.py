"""Sizes that depend on data, such as the rows of `x[mask]`, which a compiler cannot branch on."""

from typing import Any

import torch


def surely(condition: Any) -> bool:
    """A condition on sizes. False where only the data could tell, so that branch must suit both."""
    if not (torch.compiler.is_compiling() or isinstance(condition, torch.SymBool)):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # imports SymPy

    return guard_or_false(condition)
