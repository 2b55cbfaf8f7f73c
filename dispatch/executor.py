"""Binding a plan to a device: the function that a warm call runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import parts, repairs
from .families.registry import FAMILIES
from .lowering import Layout
from .plan import Plan
from .stats import CALLS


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
Launch = Callable[..., None]  # as a family's `Kernel`, but given the `Extras` themselves


class RepairMemoryError(torch.OutOfMemoryError):
    """A repair's buffer could not be allocated. Nothing has been launched or written."""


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

    # A standby writes the caller's `out`, so it is mirrored last. A buffer that stands in for
    # `out` is mirrored before it is copied back, as the kernel cannot walk the caller's batches.
    is_buffered = any(repair.operand == "out" for repair in plan.repairs)
    run: Execute = _with_mirror(execute, plan, device) if plan.mirrors and is_buffered else execute
    if plan.repairs:
        run = _with_repairs(run, plan, result, device)
    return _with_mirror(run, plan, device) if plan.mirrors and not is_buffered else run


def _bind_launch(plan: Plan, device: torch.device) -> Launch:
    launch: Launch = FAMILIES[plan.kernel].bind(plan, device.index or 0)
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
    mirror = repairs.bind_mirror(plan.problem, plan.arch, index)

    def execute_and_mirror(*arguments: Any) -> Tensor:
        out = execute(*arguments)
        mirror(out, stream_of(index))
        return out

    return execute_and_mirror


def _with_repairs(execute: Execute, plan: Plan, result: Layout, device: torch.device) -> Execute:
    assert plan.arch is not None
    index, (allocate, stream_of) = device.index or 0, _device_functions(device)
    copies = {repair.operand: repairs.bind(repair, plan.arch, index) for repair in plan.repairs}
    inputs = [name for name in copies if name != "out"]
    standby = plan.standby and _bind_launch(plan.standby, device)
    descaling = parts.descaling(plan.problem) if standby else 1.0
    flag_count = (
        parts.flag_count(plan.standby.problem) if plan.standby and plan.problem.in_parts else 0
    )

    def repair_and_execute(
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
            buffers = {repair.operand: repairs.allocate(repair, device) for repair in plan.repairs}
        except torch.OutOfMemoryError as error:
            raise RepairMemoryError(str(error)) from error
        flag_buffer = parts.new_flags(flag_count, alpha, device) if flag_count else None
        stream, flags = stream_of(index), _address(flag_buffer)
        given = {"a": a, "b": b, "addend": addend, **(extras._asdict() if extras else {})}
        for turn, name in enumerate(inputs):
            copies[name](given[name], buffers[name], stream, flags, turn > 0)
        given |= buffers
        operands = given["a"], given["b"], given["addend"]
        further = extras and Extras(*map(given.get, Extras._fields))
        execute(*operands, alpha * descaling, beta, buffers.get("out", out), further)
        if "out" in copies:
            copies["out"](out, buffers["out"], stream, flags, False)
        if standby:
            bias = _address(addend)
            standby(*map(_address, (a, b, out)), bias, 0, flags, alpha, beta, stream, extras)
        return out

    return repair_and_execute


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _device_functions(device: torch.device) -> tuple[Callable[..., Tensor], Callable[[int], int]]:
    """An allocator and a stream getter. These, which Inductor uses, save microseconds."""
    guards: Any = torch._C._dynamo.guards
    if device.type == "cpu":
        return guards._empty_strided_cpu, lambda _: 0
    return guards._empty_strided_cuda, torch._C._cuda_getCurrentRawStream
