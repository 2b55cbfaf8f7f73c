"""Our kernels for torch's own GEMM operators.

`@`, `linear`, `einsum`, `mv`, `addbmm`, their derivatives and Inductor's calls all end in these.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor, is_grad_enabled

from ..dispatch.internals import (
    Library,
    any_requires_grad,
    destroy_library,
    forget_dispatch,
    has_any_kernel,
    has_own_kernel,
    in_dual_level,
    never_compiled,
    overloads_of,
)
from ..dispatch.problem.options import current_options, pin_options, with_fallback_guard
from ..dispatch.runtime.gemm import Admit, gemm
from ..ops.plain.forms import batches, matrices, matrix_and_vector
from . import aten_invariant
from .aten_scaled import TRANSLATIONS

Kernel = Callable[..., Tensor]

aten = torch.ops.aten

# Each operator's shape rule. Its schema tells the rest.
OPERATORS: dict[str, Admit] = {
    "mm": matrices,
    "bmm": batches,
    "addmm": matrices,
    "addmm_": matrices,
    "baddbmm": batches,
    "baddbmm_": batches,
    "addmv": matrix_and_vector,
    "addmv_": matrix_and_vector,
    "_addmm_activation": matrices,
}
# These are made of the above, but have autograd nodes of their own.
COMPOSITES = "mv", "addbmm", "addbmm_"


class Overrides:
    """The registrations for some device types, from construction until `remove`."""

    def __init__(self, devices: list[str]) -> None:
        self.only_faster = False
        self.follows_options = False
        self.keeps_rows_invariant = False
        self._devices = devices
        self._library = Library("aten", "IMPL")
        self._kernels: dict[tuple[Any, str], Kernel] = {}
        self._handles: dict[tuple[Any, str], Any] = {}
        for device in devices:
            for op in _overloads(OPERATORS):
                if has_own_kernel(op.name(), device):
                    self._kernels[op, device] = kernel = _kernel(self, op, device)
                    self._register(op, kernel, device)
            for op in _overloads(TRANSLATIONS):
                if has_any_kernel(op.name(), device):
                    self._kernels[op, device] = kernel = _translating(self, op, device)
                    self._register(op, kernel, device)

    def follow_options(self) -> None:
        """Pin options to autograd's nodes from now on. It costs host time, so it awaits a need."""
        if self.follows_options:
            return
        self.follows_options = True
        for device in self._devices:
            for op in _overloads([*OPERATORS, *COMPOSITES, "_grouped_mm"]):
                if not op.name().endswith("out"):
                    kernel = _pinning(op, device, self._kernels.get((op, device)))
                    self._register(op, kernel, f"Autograd{device}", with_keyset=True)

    def keep_rows_invariant(self) -> None:
        """Take the operators that batch-invariant mode needs besides. This too awaits a need."""
        if self.keeps_rows_invariant:
            return
        self.keeps_rows_invariant = True
        for device in self._devices:
            # `linear` is made of other operators: above autograd, or in inference mode below it.
            kernels = [
                (op, key, _rewriting(rewrite, original_kernel(op, key)))
                for op, rewrite, key in (
                    (aten.linear.default, aten_invariant.linear, f"Autograd{device}"),
                    (aten.linear.default, aten_invariant.linear, device),
                    (aten.linear.out, aten_invariant.linear, device),
                    (aten.dot.default, aten_invariant.dot, device),
                )
            ]
            for op, key, kernel in kernels:
                self._register(op, kernel, key)

    def remove(self) -> None:
        destroy_library(self._library)
        # Torch's Python dispatcher would go on looking for our kernels, and find no derivative.
        for op, key in self._handles:
            forget_dispatch(op, getattr(DispatchKey, key))

    def _register(self, op: Any, kernel: Kernel, key: str, with_keyset: bool = False) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(op, kernel, key, with_keyset=with_keyset, allow_override=True)
        # Another thread may be inside a kernel when it is removed. A handle keeps it alive.
        self._handles[op, key] = torch.library.get_kernel(op, key)


def _overloads(names: Iterable[str]) -> Iterator[Any]:
    return (op for name in names for op in overloads_of(name))


def original_kernel(op: Any, key: str) -> Kernel:
    """The kernel that an operator has under a dispatch key, before ours replaces it."""
    keys = DispatchKeySet(getattr(DispatchKey, key))
    return functools.partial(torch.library.get_kernel(op, key).call_boxed, keys)


def _kernel(switch: Overrides, op: Any, device: str) -> Kernel:
    name = op.overloadpacket.__name__
    admit, in_place, original = OPERATORS[name], name.endswith("_"), original_kernel(op, device)
    if admit is batches:  # torch may loop over them, with GEMMs that are then its own too
        original = functools.partial(with_fallback_guard, original)
    # An activation in a second kernel would be slower than torch's fused one, and round twice.
    backend = "torch" if name == "_addmm_activation" else None

    @never_compiled
    def product(a: Tensor, b: Tensor) -> Tensor:
        result = gemm(a, b, None, 1.0, 1.0, None, None, None, switch.only_faster, admit)
        return original(a, b) if result is None else result

    @never_compiled
    def sum_with_product(addend: Tensor, a: Tensor, b: Tensor, **scalars: Any) -> Tensor:
        if scalars:
            return any_form(addend, a, b, **scalars)
        result = gemm(a, b, addend, 1.0, 1.0, None, None, backend, switch.only_faster, admit)
        return original(addend, a, b) if result is None else result

    tensors = 2 if name in ("mm", "bmm") else 3

    @never_compiled
    def any_form(*args: Any, **kwargs: Any) -> Tensor:
        a, b, dtype, *_ = *args[tensors - 2 :], None
        addend = args[0] if tensors == 3 else None
        alpha, beta = kwargs.get("alpha", 1.0), kwargs.get("beta", 1.0)
        out = addend if in_place else kwargs.get("out")
        result = gemm(a, b, addend, alpha, beta, out, dtype, backend, switch.only_faster, admit)
        return original(*args, **kwargs) if result is None else result

    if backend is not None:
        return _rewriting(aten_invariant.addmm_activation, any_form)
    if in_place or op is not op.overloadpacket.default:
        return any_form
    return product if tensors == 2 else sum_with_product


def _translating(switch: Overrides, op: Any, device: str) -> Kernel:
    translate = TRANSLATIONS[op.overloadpacket.__name__]
    original = original_kernel(op, device)

    @never_compiled
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        result = translate(switch.only_faster, *args, **kwargs)
        return with_fallback_guard(original, *args, **kwargs) if result is None else result

    return kernel


def _rewriting(rewrite: Callable[..., Tensor | None], usual: Kernel) -> Kernel:
    """In batch-invariant mode, `rewrite` has the first turn. It declines by returning None."""

    @never_compiled
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        result = rewrite(*args, **kwargs) if current_options().batch_invariant else None
        return usual(*args, **kwargs) if result is None else result

    return kernel


def _pinning(op: Any, device: str, kernel: Kernel | None) -> Kernel:
    """Torch's autograd kernel, and then the options on the node that it made."""
    autograd_key = getattr(DispatchKey, f"Autograd{device}")
    original = torch.library.get_kernel(op, autograd_key).call_boxed
    plain = DispatchKeySet(getattr(DispatchKey, device)) | DispatchKeySet(autograd_key)
    shortcut = None if op.overloadpacket.__name__.endswith("_") else kernel

    @never_compiled
    def pinning(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Tensor:
        # With nothing to record, a second trip from C++ to Python can be saved.
        if (
            shortcut is not None
            and not (is_grad_enabled() and any_requires_grad(*args))
            and not in_dual_level()
            and keys == plain
        ):
            return shortcut(*args, **kwargs)
        result: Tensor = original(keys, *args, **kwargs)
        pin_options(result)
        return result

    return pinning
