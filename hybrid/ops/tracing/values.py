"""What a traced function is given in place of tensors and numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import torch

from ...dispatch.problem.epilogue.graph import BLOCK, HALVES, Expr, lift
from ...dispatch.problem.formats import FP8_TYPES, SCALE_BLOCK
from .pointwise import ALIASES, NUMBERS, TRUTHS

Width = Literal["whole", "half"] | None  # of the product. An argument's follows from its use
CASTS = {torch.bfloat16: "to_bfloat16", torch.float16: "to_float16", torch.float32: None}
REDUCTIONS = "sum", "mean", "amax", "amin"


class UnfusableError(NotImplementedError):
    """A step of a user's function that no kernel can take."""


class Reduced(NamedTuple):
    of: "Traced"
    op: str
    dims: Sequence[int] | None  # None is all of them
    keepdim: bool


class Traced:
    """A value of the function. Torch's functions and a tensor's methods make further ones."""

    def __init__(
        self,
        expr: Expr,
        width: Width = None,
        has_product: bool = False,
        dtype: torch.dtype = torch.float32,
        is_cast: bool = False,  # its dtype is also that of its output, if it is a result
        reduced: Reduced | None = None,
    ) -> None:
        self.expr, self.width, self.has_product = expr, width, has_product
        self.dtype, self.is_cast, self.reduced = dtype, is_cast, reduced

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return apply(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("shape", "size", "ndim", "dim", "numel", "device"):
            raise UnfusableError(f"{name}: one trace serves every size, so pass it as an argument")
        if name == "where":  # the method's condition is its second argument
            return lambda condition, other: apply(name, condition, self, other)
        _function_named(name)
        return functools.partial(apply, name, self)

    def __bool__(self) -> NoReturn:
        raise UnfusableError("a branch on a value: use torch.where")

    def __float__(self) -> NoReturn:
        raise UnfusableError("a conversion to a Python number: use torch's functions on the value")

    def __getitem__(self, _index: Any) -> NoReturn:
        raise UnfusableError("indexing: index an argument before the call, or use chunk(2, -1)")

    __int__ = __index__ = __float__
    __hash__ = object.__hash__


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """A torch function or a method, by its name."""
    function = _function_named(name)
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Traced | torch.Tensor)]
    if any(isinstance(x, torch.Tensor) for x in given):
        raise UnfusableError(f"{name} of a tensor that is no argument: pass it in args")
    if any(x.reduced for x in given if isinstance(x, Traced)):
        raise UnfusableError(f"{name} after a reduction or quantize, which must be the last step")
    is_in_place = kwargs.pop("inplace", False) or name.endswith("_")
    try:
        result = function(*args, **kwargs)
    except TypeError as error:
        raise UnfusableError(
            f"{name} with these arguments ({str(error).rpartition('() ')[2]})"
        ) from None
    if not is_in_place:
        return result
    if args[0].expr.op == "input":
        raise UnfusableError(f"{name} in place on an argument")
    vars(args[0]).update(vars(result))
    return args[0]


def quantize(x: Traced, scaling: str, dtype: torch.dtype) -> tuple[Traced, Traced]:
    """`hybrid.quantize`. The tracer makes the arithmetic, if the function returns both results."""
    if scaling != f"1x{SCALE_BLOCK}" or dtype not in FP8_TYPES or x.reduced:
        raise UnfusableError(f'quantize, other than of a matrix to FP8 by "1x{SCALE_BLOCK}"')
    reduced = Reduced(x, BLOCK, None, False)
    values, scale = (
        Traced(x.expr, x.width, x.has_product, kind, True, reduced)
        for kind in (dtype, torch.float32)
    )
    return values, scale


def at_half(x: Expr, half: int) -> Expr:
    """The same expression of one half of every matrix in it."""

    @functools.cache
    def rebuilt(y: Expr) -> Expr:
        if y.op in ("acc", "input"):
            return Expr(y.op, which=y.which, half=half)
        return Expr(y.op, *map(rebuilt, y.args)) if y.args else y

    return rebuilt(x)


def _function_named(name: str) -> Callable[..., Any]:
    plain = ALIASES.get(name.removesuffix("_"), name.removesuffix("_"))
    if plain in NUMBERS or plain in TRUTHS:
        return functools.partial(_pointwise, plain)
    if plain in REDUCTIONS:
        return functools.partial(_reduce, plain)
    if plain in _OTHERS:
        return _OTHERS[plain]
    raise UnfusableError(name)


def _pointwise(name: str, *args: Any, **kwargs: Any) -> Traced:
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Traced)]
    widths = {x.width for x in given} - {None}
    if len(widths) > 1:
        raise UnfusableError(f"{name} of the whole product and a half of it")
    if name in ("add", "mul") and len(given) == 2 and all(x.dtype == torch.bool for x in given):
        name = "logical_or" if name == "add" else "logical_and"

    def expression(x: Any) -> Any:
        if isinstance(x, Traced):
            return x.expr
        if not (x is None or isinstance(x, int | float | str)):
            raise TypeError(f"{type(x).__name__} is no number")
        return lift(x) if isinstance(x, int | float) else x

    function = TRUTHS.get(name) or NUMBERS[name]
    expr = function(*map(expression, args), **{key: expression(x) for key, x in kwargs.items()})
    dtype, is_truth = (torch.bool, True) if name in TRUTHS else (torch.float32, False)
    has_product = any(x.has_product for x in given)
    return Traced(expr, next(iter(widths), None), has_product, dtype, is_truth)


def _reduce(
    op: str, input: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    if dtype not in (None, torch.float32):
        raise UnfusableError(f"{op} in {dtype}: reductions are float32")
    dims = [dim] if isinstance(dim, int) else dim or None
    reduced = Reduced(input, op, dims, keepdim)
    return Traced(input.expr, input.width, input.has_product, reduced=reduced)


def _chunk(input: Traced, chunks: int, dim: int = 0) -> tuple[Traced, ...]:
    if (chunks, dim) != (2, -1) or input.width == "half":
        raise UnfusableError("chunk, other than chunk(2, -1) of the whole product's width")
    return tuple(Traced(at_half(input.expr, i), "half", input.has_product) for i in HALVES)


def _glu(input: Traced, dim: int = -1) -> Traced:
    value, gate = _chunk(input, 2, dim)
    return _pointwise("mul", value, _pointwise("sigmoid", gate))


def _to(input: Traced, dtype: Any) -> Traced:
    dtype = dtype.dtype if isinstance(dtype, Traced) else dtype
    if dtype == torch.bool:
        return _pointwise("ne", input, 0)
    if dtype not in CASTS:
        raise UnfusableError(f"a cast to {dtype}: the dtypes are bool, bfloat16, float16, float32")
    expr = Expr(op, input.expr) if (op := CASTS[dtype]) else input.expr
    return Traced(expr, input.width, input.has_product, dtype, is_cast=True)


def _bitwise(name: str, *args: Any) -> Traced:
    if not all(isinstance(x, bool) or x.dtype == torch.bool for x in args):
        raise UnfusableError(f"bitwise_{name} of values that are not bool")
    return _pointwise(f"logical_{name}", *args)


def _extreme(name: str, input: Traced, other: Any = None, **_reduction: Any) -> Traced:
    """`max` and `min`, which compare two values, or else reduce one."""
    if isinstance(other, Traced):
        return _pointwise(f"{name}imum", input, other)
    if other is not None or _reduction:
        raise UnfusableError(f"{name} along a dimension, which gives indices: use a{name}")
    return _reduce(f"a{name}", input)


_OTHERS: dict[str, Callable[..., Any]] = {
    "chunk": _chunk,
    "glu": _glu,
    **dict.fromkeys(("to", "type", "type_as"), _to),
    **{
        name: functools.partial(_to, dtype=getattr(torch, name))
        for name in ("float", "half", "bfloat16", "bool")
    },
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    **{
        f"bitwise_{name}": functools.partial(_bitwise, name) for name in ("and", "or", "xor", "not")
    },
}


def _add_operators() -> None:
    def method(name: str, reflected: bool = False) -> Callable[..., Any]:
        return lambda *operands: apply(name, *(operands[::-1] if reflected else operands))

    arithmetic = {x: x for x in ("add", "sub", "mul", "pow", "matmul")} | {"truediv": "div"}
    arithmetic |= {"floordiv": "floor_divide", "mod": "remainder"}
    for operator, name in (arithmetic | {x: f"bitwise_{x}" for x in ("and", "or", "xor")}).items():
        setattr(Traced, f"__{operator}__", method(name))
        setattr(Traced, f"__r{operator}__", method(name, reflected=True))
        setattr(Traced, f"__i{operator}__", method(f"{name}_"))
    others = {x: x for x in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")}
    for operator, name in (others | {"invert": "bitwise_not", "pos": "clone"}).items():
        setattr(Traced, f"__{operator}__", method(name))


_add_operators()
