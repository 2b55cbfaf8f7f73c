"""Binding a plan to a device: the function that a warm call runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.registry import REGISTRY
from ..problem import bf16x3
from ..problem.lowering import Layout
from ..problem.plan import Plan
from ..stats import CALLS
from . import copies


class Extras(NamedTuple):
    """The further tensors of a fused, scaled or grouped call."""

    residual: Tensor | None = None
    slopes: Tensor | None = None
    row_sums: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    offsets: Tensor | None = None  # contiguous int32


# (a, b, addend, alpha, beta, out, extras=None) -> out, which is allocated if None. The plan's
# device is current.
Execute = Callable[..., Tensor]
Launch = Callable[..., None]  # as a backend's `Kernel`, but given the `Extras` themselves


class RepackMemoryError(torch.OutOfMemoryError):
    """A repack's buffer could not be allocated. Nothing has been launched or written."""


def bind(plan: Plan, result: Layout, device: torch.device) -> Execute:
    """Compile and load what the plan needs. `result` is the layout of an output to allocate."""
    launch, index = _bind_launch(plan, device), device.index or 0
    allocate, stream_of = _device_functions(device)
    shape, strides, dtype = result.shape, result.strides, result.dtype
    count = CALLS[plan.backend].add

    def execute(
        a: Tensor,
        b: Tensor,
        addend: Tensor | None,
        alpha: float,
        beta: float,
        out: Tensor | None,
        extras: Extras | None = None,
    ) -> Tensor:
        if out is None:
            out = allocate(shape, strides, dtype)
        bias, stream = 0 if addend is None else addend.data_ptr(), stream_of(index)
        launch(a.data_ptr(), b.data_ptr(), out.data_ptr(), bias, 0, 0, alpha, beta, stream, extras)
        count()
        return out

    # A fallback writes the caller's `out`, so it is mirrored last. A buffer that stands in for
    # `out` is mirrored before it is copied back, as the kernel cannot walk the caller's batches.
    is_buffered = any(repack.operand == "out" for repack in plan.repacks)
    run: Execute = _with_mirror(execute, plan, device) if plan.mirrors and is_buffered else execute
    if plan.repacks:
        run = _with_repacks(run, plan, result, device)
    return _with_mirror(run, plan, device) if plan.mirrors and not is_buffered else run


def _bind_launch(plan: Plan, device: torch.device) -> Launch:
    launch: Launch = REGISTRY[plan.kernel].bind(plan, device.index or 0)
    if plan.problem.has_extras:
        launch = _with_addresses(launch)
    return _with_workspace(launch, plan, device) if plan.workspace.bytes else launch


def _with_addresses(kernel: Launch) -> Launch:
    def launch(*arguments: Any) -> None:
        kernel(*arguments[:-1], tuple(map(_address, arguments[-1])))

    return launch


def _with_workspace(kernel: Launch, plan: Plan, device: torch.device) -> Launch:
    workspace, flag_bytes = plan.workspace, plan.workspace.flag_bytes

    def launch(
        a: int,
        b: int,
        out: int,
        addend: int,
        _p: int,
        _f: int,
        alpha: float,
        beta: float,
        stream: int,
        extras: Any,
    ) -> None:
        buffer = workspace.allocate(device)
        flags = buffer.data_ptr()
        if workspace.row_sums:
            totals = extras.row_sums
            extras = extras._replace(row_sums=workspace.row_sums_in(buffer))
        kernel(a, b, out, addend, flags + flag_bytes, flags, alpha, beta, stream, extras)
        if workspace.row_sums:
            torch.sum(extras.row_sums.view(*totals.shape, -1), -1, out=totals)

    return launch


def _with_mirror(execute: Execute, plan: Plan, device: torch.device) -> Execute:
    assert plan.arch is not None
    index, (_, stream_of) = device.index or 0, _device_functions(device)
    mirror = copies.bind_mirror(plan.problem, plan.arch, index)

    def execute_and_mirror(*arguments: Any) -> Tensor:
        out = execute(*arguments)
        mirror(out, stream_of(index))
        return out

    return execute_and_mirror


def _with_repacks(execute: Execute, plan: Plan, result: Layout, device: torch.device) -> Execute:
    assert plan.arch is not None
    index, (allocate, stream_of) = device.index or 0, _device_functions(device)
    bound = {repack.operand: copies.bind(repack, plan.arch, index) for repack in plan.repacks}
    inputs = [name for name in bound if name != "out"]
    fallback = plan.fallback and _bind_launch(plan.fallback, device)
    descaling = bf16x3.descaling(plan.problem) if fallback else 1.0
    flag_count = (
        bf16x3.flag_count(plan.fallback.problem) if plan.fallback and plan.problem.is_bf16x3 else 0
    )

    def repack_and_execute(
        a: Tensor,
        b: Tensor,
        addend: Tensor | None,
        alpha: float,
        beta: float,
        out: Tensor | None,
        extras: Extras | None = None,
    ) -> Tensor:
        if out is None:
            out = allocate(result.shape, result.strides, result.dtype)
        try:
            buffers = {repack.operand: copies.allocate(repack, device) for repack in plan.repacks}
        except torch.OutOfMemoryError as error:
            raise RepackMemoryError(str(error)) from error
        flag_buffer = bf16x3.new_flags(flag_count, alpha, device) if flag_count else None
        stream, flags = stream_of(index), _address(flag_buffer)
        given = {"a": a, "b": b, "addend": addend, **(extras._asdict() if extras else {})}
        for turn, name in enumerate(inputs):
            bound[name](given[name], buffers[name], stream, flags, turn > 0)
        given |= buffers
        operands = given["a"], given["b"], given["addend"]
        further = extras and Extras(*map(given.get, Extras._fields))
        execute(*operands, alpha * descaling, beta, buffers.get("out", out), further)
        if "out" in bound:
            bound["out"](out, buffers["out"], stream, flags, False)
        if fallback:
            bias = _address(addend)
            fallback(*map(_address, (a, b, out)), bias, 0, flags, alpha, beta, stream, extras)
        return out

    return repack_and_execute


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _device_functions(device: torch.device) -> tuple[Callable[..., Tensor], Callable[[int], int]]:
    """An allocator and a stream getter. These, which Inductor uses, save microseconds."""
    guards: Any = torch._C._dynamo.guards
    if device.type == "cpu":
        return guards._empty_strided_cpu, lambda _: 0
    return guards._empty_strided_cuda, torch._C._cuda_getCurrentRawStream
