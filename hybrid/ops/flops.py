"""Our operators' formulas for `FlopCounterMode`. As in torch, only multiply-adds count, as two."""

import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from ..dispatch.problem.formats import E2M1_PAIR
from ..dispatch.problem.lowering import result_shape

COUNTER = "torch.utils.flop_counter"

Shape = Sequence[int]


def _product(a: Shape, b: Shape, *_rest: Any) -> int:
    return 2 * math.prod(result_shape(a, b)) * a[-1]


def _product_into(_out: Shape, _accumulate: bool, *rest: Any) -> int:
    return _product(*rest)


def _weight_gradient(x: Shape, grad: Shape, *_rest: Any) -> int:
    return _product(x[::-1], grad)


def _grouped(a: Shape, b: Shape, *_rest: Any) -> int:
    """The groups share out the mode that is cut, and are taken to cover all of it."""
    return _product(a, b) if len(a) == len(b) else _product(a[-2:], b[-2:])


def _any_call(tensors: Sequence[Shape], *settings: Any) -> int:
    *_, is_grouped, _backend = settings
    return (_grouped if is_grouped else _product)(*tensors)


def _gathered(tensors: Sequence[Shape], *_settings: Any) -> int:
    (_, k), b, *_, (rows,), _offs = tensors
    return _grouped((rows, k), b)


FORMULAS: dict[str, Callable[..., int]] = {
    "fused_matmul": _any_call,
    "gathered_matmul": _gathered,
    "gemm": _product,
    "fused_gemm": _product,
    "fused_gemm_with_slopes": _product,
    "gemm_reduce": _product,
    "layer_gradients": _weight_gradient,
    "scaled_gemm": _product,
    "scaled_gemm_into": _product_into,
    "grouped_gemm": _grouped,
    "scaled_grouped_gemm": _grouped,
}


def register() -> None:
    """Now, or when the counter is imported: it imports Triton, which `import hybrid` must not."""
    if COUNTER in sys.modules:
        _add_formulas(sys.modules[COUNTER])
    else:
        sys.meta_path.insert(0, _AfterImport())


def _add_formulas(counter: ModuleType) -> None:
    for name, formula in FORMULAS.items():
        counter.register_flop_formula(getattr(torch.ops.hybrid, name), get_raw=True)(
            functools.partial(_count, formula)
        )


def _count(formula: Callable[..., int], *arguments: Any, **_results: Any) -> int:
    """An element of FP4 holds two values along K."""
    packings = [1]

    def shape_of(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            packings.append(1 + (x.dtype == E2M1_PAIR))
            return x.shape
        return list(map(shape_of, x)) if isinstance(x, list | tuple) else x

    return formula(*map(shape_of, arguments)) * max(packings)


class _AfterImport:
    """Finds the counter as Python would, and adds the formulas once its module has run."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, *_where: Any) -> ModuleSpec | None:
        if name != COUNTER or self._is_searching:
            return None
        self._is_searching = True  # Python holds its import lock around a finder
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_add(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == COUNTER:  # a loader may serve many modules
                _add_formulas(module)

        spec.loader.exec_module = execute_and_add
        return spec  # type: ignore[no-any-return]
