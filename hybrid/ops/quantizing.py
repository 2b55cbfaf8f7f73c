"""A call whose epilogue quantises, while gradients are recorded."""

import torch
from torch import Tensor

from ..dispatch.problem.call import Call
from ..dispatch.problem.epilogue.quantizing import in_two_steps
from ..dispatch.runtime.executor import Scalars, Tensors
from .reference import Other
from .straight_through import link_scale_op


def differentiably(call: Call, tensors: Tensors, scalars: Scalars, run: Other) -> list[Tensor]:
    """As `quantize` of the float32 results, to which a product's gradient goes straight through."""
    first, second = in_two_steps(call.graph)
    (wide,) = run(call._replace(graph=first), tensors, scalars)
    a, b = (
        wide.new_empty(x, dtype=torch.bfloat16) for x in ((wide.shape[0], 0), (0, wide.shape[1]))
    )
    values, scale = run(Call(second, backend=call.backend), (a, b, wide.detach()))
    return [values, link_scale_op(wide, values, scale)]
