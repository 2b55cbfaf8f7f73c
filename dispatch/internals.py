"""Torch's private API. A symbol that torch has dropped costs a fast path or one feature.

A missing symbol gives a warning, and the import goes on. Most have a substitute: the public way, or
an answer that is always safe. The others raise when their feature is used.
"""

import contextlib
import ctypes
import inspect
import pkgutil
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.autograd.function import BackwardCFunction

Function = TypeVar("Function", bound=Callable[..., Any])

USED: dict[str, bool] = {}  # each symbol's path under `torch`, and whether it has a substitute
MISSING: list[str] = []
_SPEED = "some host time"


class TorchWarning(UserWarning):
    """This release of torch lacks something that hybrid uses."""


def _private(path: str, cost: str, substitute: Any = None) -> Any:
    USED[path] = substitute is not None
    try:
        return pkgutil.resolve_name(f"torch.{path}")
    except (AttributeError, ImportError):
        message = _warn(f"torch.{path}", cost)

    def unavailable(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(message)

    return unavailable if substitute is None else substitute


def _exists(path: str, cost: str) -> bool:
    """For a variable, which has to be read anew each time."""
    return _private(path, cost, substitute=...) is not ...


def _warn(symbol: str, cost: str) -> str:
    message = f"torch {torch.__version__} has no {symbol}, which costs hybrid {cost}"
    MISSING.append(symbol)
    warnings.warn(message, TorchWarning, stacklevel=3)
    return message


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_arguments: answer


# Who is watching a call. After a yes, it takes the long way through our operators.

count_dispatch_modes: Callable[[], int] = _private(
    "_C._len_torch_dispatch_stack", _SPEED, _always(1)
)
is_any_autocast_enabled: Callable[[], bool] = _private(
    "_C._is_any_autocast_enabled", _SPEED, _always(True)
)
is_jit_tracing: Callable[[], bool] = _private("_C._is_tracing", _SPEED, _always(True))
is_functorch_active: Callable[[], bool] = _private(
    "_C._are_functorch_transforms_active",
    "its fused kernels and the gradients of scaled products",
    _always(True),
)
_KNOWS_LEVEL = _exists("autograd.forward_ad._current_level", "its fused kernels")
_KNOWS_PROFILER = _exists("autograd.profiler._is_profiler_enabled", "its ranges in profiles")
profiler_range = _private(
    "_C._profiler._RecordFunctionFast", _SPEED, _always(contextlib.nullcontext())
)
# Later releases have no named tensors.
has_names: Callable[[Tensor], bool] = getattr(Tensor, "has_names", None) or (lambda _tensor: False)


def in_dual_level() -> bool:
    """Whether forward-mode differentiation is at work."""
    return not _KNOWS_LEVEL or forward_ad._current_level >= 0


def is_profiling() -> bool:
    return _KNOWS_PROFILER and profiler._is_profiler_enabled


# Views

_KNOWS_BASE = _exists("Tensor._base", "the gradients of transposed scaled operands")


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor._base if _KNOWS_BASE and tensor._base is not None else tensor


# Modules and their parameters

_KNOWS_VERSION = _exists("Tensor._version", "the FP8 copies that it keeps of frozen weights")
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def version_of(tensor: Tensor) -> object:
    """It changes with every write to the tensor, but for those through `.data`."""
    return tensor._version if _KNOWS_VERSION else object()


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling a module does more than its `forward`."""
    return any(len(getattr(module, name, "unknown")) > 0 for name in _HOOKS)


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether FSDP gathers a module's parameters for each call."""
    return getattr(module, "_is_fsdp_managed_module", False)


# Tensor subclasses

_WEIGHTS = "its quantised weights"
make_wrapper_subclass = _private("Tensor._make_wrapper_subclass", _WEIGHTS)
without_subclass_functions = _private("_C.DisableTorchFunctionSubclass", _WEIGHTS)
with_aliasing_of = _private("utils._python_dispatch.return_and_correct_aliasing", _WEIGHTS)
map_only = _private("utils._pytree.tree_map_only", _WEIGHTS)


def aten_operator(name: str) -> Any:
    return getattr(torch.ops.aten, name).default


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator changes in place."""
    return [
        args[i] if i < len(args) else kwargs.get(x.name)
        for i, x in enumerate(op._schema.arguments)
        if x.alias_info and x.alias_info.is_write
    ]


# Torch's settings

sm_carveout: Callable[[], int | None] = _private(
    "_C._get_sm_carveout_experimental", "torch's carve-out of SMs", _always(None)
)
_matmul = torch.backends.cuda.matmul
fp32_precision: Callable[[str, str], str] = _private(
    "_C._get_fp32_precision_getter", _SPEED, lambda *_scope: _matmul.fp32_precision
)


def reduction_flags(short_name: str) -> Callable[[], tuple[bool, bool]]:
    """The reader of (allow reduced precision, allow split-K) for "fp16" or "bf16"."""
    flag = f"allow_{short_name}_reduced_precision_reduction"
    reader: Callable[[], tuple[bool, bool]] = _private(
        f"_C._get_cublas_{flag}",
        _SPEED,
        lambda: (getattr(_matmul, flag), getattr(_matmul, f"{flag}_split_k")),
    )
    return reader


def _tf32_guard() -> Callable[[], bool]:
    """`at::NoTF32Guard` has no Python binding, but the library exports its test."""
    try:  # `PyDLL` keeps the GIL, which is most of the cost of so short a call
        test = ctypes.PyDLL(torch._C.__file__)["_ZN2at11NoTF32Guard19should_disable_tf32Ev"]
    except (AttributeError, OSError):
        _warn("at::NoTF32Guard::should_disable_tf32", "its TF32 kernels")
        return _always(True)
    test.restype = ctypes.c_bool
    return test


in_no_tf32_guard = _tf32_guard()


# Launching. The allocators and the stream getter are Inductor's, and save microseconds.


def _allocator(device: str) -> Callable[..., Tensor]:
    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return _private(f"_C._dynamo.guards._empty_strided_{device}", _SPEED, allocate)  # type: ignore[no-any-return]


def _cuda_only(path: str, substitute: Callable[..., int]) -> Callable[..., int]:
    return _private(path, _SPEED, substitute) if torch.backends.cuda.is_built() else substitute  # type: ignore[no-untyped-call]


empty_strided_cpu, empty_strided_cuda = _allocator("cpu"), _allocator("cuda")
current_device = _cuda_only("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _cuda_only(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


# Autograd

_OPERATORS = "its operators, which torch.compile, torch.func and tensor subclasses use"
_BACKWARD_OPTIONS = "its options in backward passes"

any_requires_grad: Callable[..., bool] = _private(
    "_C._any_requires_grad",
    _SPEED,
    lambda *arguments: any(isinstance(x, Tensor) and x.requires_grad for x in arguments),
)
below_autograd = _private("_C._AutoDispatchBelowAutograd", _OPERATORS)
keys_below_autograd = _private("_C._after_autograd_keyset.__and__", _OPERATORS)
is_forward_mode_enabled: Callable[[], bool] = _private(
    "_C._is_fwd_grad_enabled", _SPEED, _always(False)
)
set_forward_mode = _private("autograd.forward_ad._set_fwd_grad_enabled", _OPERATORS)
SingleLevelFunction = _private(
    "autograd.function._SingleLevelFunction", "torch.func", torch.autograd.Function
)
allow_single_level_functions = _private(
    "_functorch.utils.enable_single_level_autograd_function", "torch.func", contextlib.nullcontext
)
compiled_autograd_key = _private("autograd.Function._compiled_autograd_key", "compiled autograd")
running_node: Callable[[], Any] = _private(
    "_C._current_autograd_node", _BACKWARD_OPTIONS, _always(None)
)
running_pass: Callable[[], int] = _private(
    "_C._current_graph_task_id", _BACKWARD_OPTIONS, _always(-1)
)
_is_in_tls = _private("_C._is_key_in_tls", _BACKWARD_OPTIONS, _always(False))
_get_from_tls = _private("_C._get_obj_in_tls", _BACKWARD_OPTIONS, _always(None))
_put_in_tls = _private("_C._stash_obj_in_tls", _BACKWARD_OPTIONS, _always(None))
_remove_from_tls = getattr(torch._C, "_remove_obj_from_tls", None)  # torch 2.11 has none
_of_main_thread: dict[str, Any] = {}


def shared_with_autograd(key: str) -> Any:
    """Autograd's threads inherit torch's thread-local state from `backward()`, but not Python's."""
    if not _is_in_tls(key):
        return None
    return _get_from_tls(key) if _remove_from_tls else _of_main_thread[key]


def share_with_autograd(key: str, value: Any) -> None:
    """None takes it back."""
    if _remove_from_tls and value is None:
        _remove_from_tls(key)
    elif _remove_from_tls:
        _put_in_tls(key, value)
    # An entry that cannot be removed takes the GIL as its thread ends, which can abort an exit.
    elif threading.current_thread() is threading.main_thread():
        _of_main_thread[key] = value
        # Torch 2.11 releases a reference that it never took when it drops an entry. So the entry
        # is a constant that only marks the thread, and is not made where a pass would drop it.
        if not _is_in_tls(key) and running_pass() == -1:
            _put_in_tls(key, True)


def enclosing_functions() -> Iterator[Any]:
    """The node of each `autograd.Function` whose `forward` is running, the innermost first.

    Only the stack leads to them. Torch 2.11 has no `node_creation_hook`, and where there is one it
    calls into Python for every operation that autograd records.
    """
    frame = inspect.currentframe()
    while frame is not None:
        takes_ctx = frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "ctx"
        if takes_ctx and isinstance(node := frame.f_locals.get("ctx"), BackwardCFunction):
            yield node
        frame = frame.f_back


# The dispatcher

Library: Callable[[str, str], Any] = torch.library.Library  # public, but untyped
destroy_library = _private("library.Library._destroy", "`disable()`")
forget_dispatch = _private(
    "_ops.OpOverload._uncache_dispatch", "`torch.compile` after `disable()`", _always(None)
)
has_own_kernel = _private("_C._dispatch_has_kernel_for_dispatch_key", "`enable()`")
has_any_kernel = _private("_C._dispatch_has_computed_kernel_for_dispatch_key", "`enable()`")


@contextlib.contextmanager
def _autocast_off() -> Any:
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        yield


def _in_two_steps(bias: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool) -> Tensor:
    product = torch.addmm(bias, a, b)
    return torch.nn.functional.gelu(product, approximate="tanh") if use_gelu else product.relu()


disable_autocast = _private("_C._DisableAutocast", _SPEED, _autocast_off)
int_mm: Callable[..., Tensor] = _private("_int_mm", "int8 products that torch runs")
scaled_mm: Callable[..., Tensor] = _private("_scaled_mm", "FP8 products that torch runs")
_BASELINES = "some of torch's times in autotuning, `hybrid bench`, `check` and `tune`"
grouped_mm: Callable[..., Tensor] = _private("_grouped_mm", _BASELINES)
scaled_grouped_mm: Callable[..., Tensor] = _private("_scaled_grouped_mm", _BASELINES)
addmm_activation: Callable[..., Tensor] = _private(
    "_addmm_activation", "some speed in fused calls that torch runs", _in_two_steps
)
_PRIVATE_OPERATORS = {
    name: _private(f"ops.aten.{name}", "that operator under `enable()`", False)
    for name in (
        *("_addmm_activation", "_int_mm", "_scaled_mm", "_scaled_mm_v2"),
        *("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),
    )
}


def overloads_of(name: str) -> list[Any]:
    """Of an aten operator. A private one must be listed above, and has none if it is gone."""
    packet = _PRIVATE_OPERATORS[name] if name.startswith("_") else getattr(torch.ops.aten, name)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


# The compiler. Its public decorators would import Dynamo, which takes a second.

FunctionalTensor = _private(
    "_subclasses.functional_tensor.FunctionalTensor",
    "the fused bias gradient of compiled code",
    type("Absent", (), {}),
)
_FRAMES = "the graphs of torch.compile under `enable()`, which may break"
_set_strategy, _strategy, _skip = (
    _private(f"_C._dynamo.eval_frame.{name}", _FRAMES, False)
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
)


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable` without its wrapper. Dynamo would take even a kernel's frame."""
    vars(function)["_torchdynamo_disable"] = True
    if _set_strategy and _strategy and _skip is not False:
        _set_strategy(function.__code__, _strategy(_skip, _skip))
    return function


def run_while_tracing(function: Function) -> Function:
    """Dynamo calls the function, and takes its result as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
