"""The autograd node of every call but the plain product.

Its backward pass has two steps: through the epilogue, and then through the product. A scaled
product's derivatives are those of its dequantised operands. A grouped product's are further grouped
products with the same offsets: transposing an operand moves the ragged mode.
"""

import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.internals import any_requires_grad, in_dual_level, set_forward_mode
from ..dispatch.problem.call import Arguments, Call
from ..dispatch.problem.options import pin_options
from ..dispatch.runtime.executor import Scalars, Tensors
from . import autocast, backward, reference, rows
from .backward import Gradients, Like, Maybe
from .eager import is_transforming
from .plain import derivatives as plain
from .scales import dequantize
from .straight_through import source_of, stand_in_for

_shape_and_dtype = operator.attrgetter("shape", "dtype")


class Products(NamedTuple):
    """The bare products that a backward pass is made of. Each is itself differentiable."""

    plain: plain.Multiply
    grouped: Callable[[Tensor, Tensor, Tensor | None, str | None], Tensor]


def record(
    call: Call,
    tensors: Tensors,
    scalars: Scalars,
    compute: Callable[[], Sequence[Tensor]],
    products: Products,
) -> Tensors:
    """The results of `compute()`, made differentiable. It runs `backward.saving(call)`."""
    gathered: Tensors = ()
    if call.gathered:
        gathered = tensors[0].detach(), tensors[-2]
        call, tensors = rows.on_rows(call, tensors, rows.StandIn)
    given = call.unpack(tensors)
    operands = (_stand_in(given, 0), _stand_in(given, 1)) if call.scaled else given[:2]
    state = call, given, gathered, scalars, compute, products
    results: Tensors = Fused.apply(state, *operands, *given.inputs)
    pin_options(*results)
    return results


class Fused(plain.Node):
    """With scales, `left` and `right` stand in for the operands, so only 8-bit ones are saved.

    Likewise `left` stands in for rows that the kernel gathers, and their source is saved.
    """

    @staticmethod
    def forward(
        ctx: Any, state: tuple[Any, ...], left: Tensor | None, right: Tensor | None, *inputs: Tensor
    ) -> Tensors:
        call, (a, b, scales, _, offs), gathered, ctx.scalars, compute, products = state
        results = compute()
        ctx.keeps = keeps = backward.keeps(call, ctx.needs_input_grad[1:], len(results))
        saved = None if keeps.result is None else results[keeps.result]
        kept = itertools.compress(inputs, keeps.inputs)
        if call.scaled:
            of_scales = left, right, *[x.detach() for x in scales]
            ctx.save_for_backward(a.detach(), b.detach(), offs, saved, *kept, *of_scales)
        else:
            operands = a if keeps.a else None, b if keeps.b else None
            ctx.save_for_backward(*operands, offs, saved, *kept, *gathered * keeps.a)
        settings = products.plain, 1.0, 1.0, None, call.backend
        ctx.product = plain.describe(a, b, inputs[0] if keeps.has_addend else None, settings)
        ctx.call, ctx.grouped = call, products.grouped
        ctx.inputs = [*map(_shape_and_dtype, inputs)]
        ctx.like = _like_product(call, a, b, offs) if keeps.product_shape else None
        ctx.set_materialize_grads(False)  # an unused result costs nothing
        if in_dual_level():
            ctx.save_for_forward(a, b, offs)
        if call.row_sums and not ctx.needs_input_grad[1]:
            ctx.mark_non_differentiable(results[1])
        return tuple(results[: keeps.returned])

    @staticmethod
    @autocast.ignored
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, (_, of_a, of_b, *_) = ctx.call, ctx.needs_input_grad
        a, b, offs, saved, *sources = ctx.saved_tensors
        kept = [sources.pop(0) if is_kept else None for is_kept in ctx.keeps.inputs]
        grads, grad_sums = (grads[:1], grads[1]) if call.row_sums else (grads, None)
        grad_a = grad_b = None
        of_inputs: Gradients = [None] * len(kept)

        def operand(side: int, dtype: torch.dtype) -> Tensor:
            if call.scaled:
                restored, stand_in = dequantize(a, b, sources[2:], offs, side), sources[side]
            elif sources and side == 0:
                restored, stand_in = sources[0].index_select(0, sources[1]), a
            else:
                return plain.cast((a, b)[side], dtype)
            if stand_in is not None and torch.is_grad_enabled():
                restored = restored + stand_in  # zeros, which lead a second derivative to it
            return plain.cast(restored, dtype)

        def product(dtype: torch.dtype) -> Tensor:
            return _times(ctx, offs)(operand(0, dtype), operand(1, dtype))

        def like() -> Any:
            return ctx.like or _like_product(call, a, b, offs)

        if any(grad is not None for grad in grads):
            (*of_inputs, grad), is_owed = _through_epilogue(ctx, grads, saved, kept, product, like)
            if grad is not None:
                dtype = grad.dtype if call.scaled else ctx.product[1]
                operands = operand(0, dtype) if of_b else None, operand(1, dtype) if of_a else None
                grad_a, grad_b, of_addend = _through_product(ctx, grad, *operands, offs, is_owed)
                if is_owed:
                    of_inputs = [of_addend, *of_inputs[1:]]
        if grad_sums is not None and of_a:
            column = grad_sums.unsqueeze(-1)
            term = a * (2 * column) if call.row_sums == "sumsq" else column.expand(ctx.product[2])
            grad_a = term if grad_a is None else grad_a + term
        return None, grad_a, grad_b, *of_inputs

    @staticmethod
    def jvp(
        ctx: Any, _state: None, of_a: Tensor | None, of_b: Tensor | None, *_rest: Any
    ) -> Tensors:
        """Only a bare grouped product gets here. Calls with an epilogue are composed instead."""
        if ctx.call.scaled:
            raise NotImplementedError("a scaled product has no forward-mode derivative")
        a, b, offs = ctx.saved_tensors
        # As in `Product.jvp`, an outer level needs forward mode on, and this one's duals gone.
        pairs = (of_a, plain.primal(b)), (plain.primal(a), of_b)
        with set_forward_mode(True):
            present = [(x, y) for x, y in pairs if x is not None and y is not None]
            first, *others = (_times(ctx, offs)(x, y) for x, y in present)
            return (sum(others, first),)


def _like_product(call: Call, a: Tensor, b: Tensor, offs: Tensor | None) -> Any:
    """The shape of a @ b, and the dtype of its gradient."""
    return call.product_shape(a, b, offs), call.dtype(a, b) if call.scaled else b.dtype


def _through_epilogue(
    ctx: Any,
    grads: Maybe,
    saved: Tensor | None,
    kept: Maybe,
    product: Callable[..., Tensor],
    like: Callable[[], Any],
) -> tuple[Gradients, bool]:
    """Also says whether the addend's gradient is left to be summed from the product's."""
    call, preset, (_, of_a, of_b, *needs) = ctx.call, ctx.call.graph.preset, ctx.needs_input_grad
    is_nested = saved is not None and torch.is_grad_enabled()
    if preset and not (is_nested and backward.is_curved(preset)):
        (grad,) = grads
        assert grad is not None
        of_inputs: Gradients = [None] * len(needs)
        if preset.residual and needs[-1]:
            of_inputs[-1] = grad.sum_to_size(ctx.inputs[-1][0])
        return [*of_inputs, backward.by_derivative(preset, grad, saved)], preset.addend
    pairs = zip((*ctx.inputs, like()), (*needs, of_a or of_b), strict=True)
    likes = [Like(shape, dtype, need) for (shape, dtype), need in pairs]
    # What was saved is a constant to autograd, though it depends on the operands.
    values = *kept, product(reference.widest(likes[-1].dtype)) if is_nested else saved
    found = backward.by_kernel(call, values, likes, ctx.scalars, grads)
    return found or backward.by_autograd(call.graph, values, likes, ctx.scalars, grads), False


def _through_product(
    ctx: Any, grad: Tensor, a: Tensor | None, b: Tensor | None, offs: Tensor | None, of_addend: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of a, b and, if it is asked for, the addend. An operand asks for the other's."""
    settings, dtype, a_shape, a_strides, b_shape, b_strides, addend_shape = ctx.product
    addend_shape = addend_shape if of_addend else None
    if not (ctx.call.scaled or ctx.call.grouped):
        described = settings, dtype, a_shape, a_strides, b_shape, b_strides, addend_shape
        return plain.gradients(described, plain.cast(grad, dtype), a, b)
    times = _times(ctx, offs)
    grad = grad if ctx.call.scaled else plain.cast(grad, dtype)
    grad_a = None if b is None else plain.laid_out(times, grad, b.mT, a_strides)
    grad_b = None if a is None else plain.laid_out(times, a.mT, grad, b_strides)
    return grad_a, grad_b, None if addend_shape is None else grad.float().sum_to_size(addend_shape)


def _times(ctx: Any, offs: Tensor | None) -> plain.Times:
    multiply, backend = ctx.product[0][0], ctx.call.backend
    if ctx.call.grouped:
        return lambda x, y: ctx.grouped(x, y, offs, backend)
    return lambda x, y: multiply(x, y, 1.0, None, backend)


def _stand_in(given: Arguments, side: int) -> Tensor | None:
    values, scales = (given.a, given.b)[side], given.scales[side::2]
    if not (any_requires_grad(values, *scales) or is_transforming()):
        return None
    if (source := source_of(values, scales[0])) is not None:
        return source
    if values.requires_grad:
        warnings.warn(
            f"{'ab'[side]} requires a gradient, which autograd rounds to {values.dtype}. Operands "
            "from hybrid.quantize pass theirs on unrounded.",
            stacklevel=2,
        )
    return stand_in_for(dequantize(given.a, given.b, given.scales, given.offs, side))
