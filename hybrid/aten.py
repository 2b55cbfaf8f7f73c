"""Our kernels for torch's own GEMM operators.

`@`, `linear`, `einsum`, `mv`, `addbmm`, their derivatives and Inductor's calls all end in these.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from .aten_scaled import TRANSLATIONS
from .dispatch.gemm import Admit, gemm
from .dispatch.options import in_torchs_turn, pin_options
from .forms import batches, matrices, matrix_and_vector
from .internals import Library, any_requires_grad, never_compiled

Kernel = Callable[..., Tensor]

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
        self._devices = devices
        self._library = Library("aten", "IMPL")
        self._kernels: dict[tuple[Any, str], Kernel] = {}
        self._handles: list[Any] = []
        for device in devices:
            for op in _overloads(OPERATORS):
                if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), device):
                    self._kernels[op, device] = kernel = _kernel(self, op, device)
                    self._register(op, kernel, device)
            for op in _overloads(TRANSLATIONS):
                if torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), device):
                    self._kernels[op, device] = kernel = _translating(self, op, device)
                    self._register(op, kernel, device)

    def follow_options(self) -> None:
        """Pin options to autograd's nodes from now on. It costs host time, so it awaits a need."""
        if self.follows_options:
            return
        self.follows_options = True
        for device in self._devices:
            for op in _overloads([*OPERATORS, *COMPOSITES, "_grouped_mm"]):
                if "out" not in op._overloadname:
                    kernel = _pinning(op, device, self._kernels.get((op, device)))
                    self._register(op, kernel, f"Autograd{device}", with_keyset=True)

    def remove(self) -> None:
        self._library._destroy()

    def _register(self, op: Any, kernel: Kernel, key: str, with_keyset: bool = False) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(op, kernel, key, with_keyset=with_keyset, allow_override=True)
        # Another thread may be inside a kernel when it is removed. A handle keeps it alive.
        self._handles.append(torch.library.get_kernel(op, key))


def _overloads(names: Iterable[str]) -> Iterator[Any]:
    for name in names:
        packet = getattr(torch.ops.aten, name)
        yield from (getattr(packet, overload) for overload in packet.overloads())


def _kernel(switch: Overrides, op: Any, device: str) -> Kernel:
    name = op.overloadpacket.__name__
    admit, in_place = OPERATORS[name], name.endswith("_")
    original = torch.library.get_kernel(op, device).call_boxed
    keys = DispatchKeySet(getattr(DispatchKey, device))
    # An activation in a second kernel would be slower than torch's fused one, and round twice.
    backend = "torch" if name == "_addmm_activation" else None

    @never_compiled
    def product(a: Tensor, b: Tensor, dtype: Any = None, *, out: Tensor | None = None) -> Tensor:
        result = gemm(a, b, None, 1.0, 1.0, out, dtype, None, switch.only_faster, admit)
        return by_torch((a, b), dtype, out) if result is None else result

    @never_compiled
    def sum_with_product(
        addend: Tensor,
        a: Tensor,
        b: Tensor,
        dtype: Any = None,
        *,
        beta: Any = 1.0,
        alpha: Any = 1.0,
        out: Tensor | None = None,
        **rest: Any,
    ) -> Tensor:
        target = addend if in_place else out
        result = gemm(a, b, addend, alpha, beta, target, dtype, backend, switch.only_faster, admit)
        if result is not None:
            return result
        # Torch tells an integer 1 from a real one when the tensors are integers.
        scalars = {name: x for name, x in (("beta", beta), ("alpha", alpha)) if x != 1}
        return by_torch((addend, a, b), dtype, out, **scalars, **rest)

    def by_torch(args: tuple[Any, ...], dtype: Any, out: Tensor | None, **kwargs: Any) -> Tensor:
        if out is not None:
            kwargs["out"] = out
        args = args if dtype is None else (*args, dtype)
        return in_torchs_turn(original, keys, *args, **kwargs)

    return product if name in ("mm", "bmm") else sum_with_product


def _translating(switch: Overrides, op: Any, device: str) -> Kernel:
    translate = TRANSLATIONS[op.overloadpacket.__name__]
    original = torch.library.get_kernel(op, device).call_boxed
    keys = DispatchKeySet(getattr(DispatchKey, device))

    @never_compiled
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        result = translate(switch.only_faster, *args, **kwargs)
        return in_torchs_turn(original, keys, *args, **kwargs) if result is None else result

    return kernel


def _pinning(op: Any, device: str, kernel: Kernel | None) -> Kernel:
    """Torch's autograd kernel, and then the options on the node that it made."""
    autograd_key = getattr(DispatchKey, f"Autograd{device}")
    original = torch.library.get_kernel(op, autograd_key).call_boxed
    plain = DispatchKeySet(getattr(DispatchKey, device)) | DispatchKeySet(autograd_key)
    shortcut = None if op._schema.is_mutable else kernel

    @never_compiled
    def pinning(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Tensor:
        # With nothing to record, a second trip from C++ to Python can be saved.
        if (
            shortcut is not None
            and not (is_grad_enabled() and any_requires_grad(*args))
            and forward_ad._current_level < 0
            and keys == plain
        ):
            return shortcut(*args, **kwargs)
        result: Tensor = original(keys, *args, **kwargs)
        pin_options(result)
        return result

    return pinning
