"""Binding a plan to a device: the function that a warm call runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import repairs
from .families.base import Kernel
from .families.registry import FAMILIES
from .lowering import Layout
from .plan import Plan
from .stats import CALLS

# (a, b, addend, alpha, beta, out) -> out, which is allocated if None. The plan's device is current.
Execute = Callable[[Tensor, Tensor, Tensor | None, float, float, Tensor | None], Tensor]


class RepairMemoryError(torch.OutOfMemoryError):
    """A repair's buffer could not be allocated. Nothing has been launched or written."""


def bind(plan: Plan, result: Layout, device: torch.device) -> Execute:
    """Compile and load what the plan needs. `result` is the layout of an output to allocate."""
    assert plan.arch is not None
    index = device.index or 0
    kernel = FAMILIES[plan.kernel].bind(plan, index)
    if plan.workspace.bytes:
        kernel = _with_workspace(kernel, plan, device)
    allocate, stream_of = _device_functions(device)
    shape, strides, dtype = result.shape, result.strides, result.dtype
    count = CALLS[plan.backend].add

    def execute(
        a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, out: Tensor | None
    ) -> Tensor:
        if out is None:
            out = allocate(shape, strides, dtype)
        bias = 0 if addend is None else addend.data_ptr()
        kernel(
            a.data_ptr(), b.data_ptr(), out.data_ptr(), bias, 0, 0, alpha, beta, stream_of(index)
        )
        count()
        return out

    if not plan.repairs:
        return execute
    copies = {repair.operand: repairs.bind(repair, plan.arch, index) for repair in plan.repairs}

    def repair_and_execute(
        a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, out: Tensor | None
    ) -> Tensor:
        if out is None:
            out = allocate(shape, strides, dtype)
        try:
            buffers = {repair.operand: repairs.allocate(repair, device) for repair in plan.repairs}
        except torch.OutOfMemoryError as error:
            raise RepairMemoryError(str(error)) from error
        stream = stream_of(index)
        for name, tensor in ("a", a), ("b", b), ("addend", addend):
            if tensor is not None and name in copies:
                copies[name](tensor, buffers[name], stream)
        a, b, addend = buffers.get("a", a), buffers.get("b", b), buffers.get("addend", addend)
        execute(a, b, addend, alpha, beta, buffers.get("out", out))
        if "out" in copies:
            copies["out"](out, buffers["out"], stream)
        return out

    return repair_and_execute


def _with_workspace(kernel: Kernel, plan: Plan, device: torch.device) -> Kernel:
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
    ) -> None:
        buffer = workspace.allocate(device)
        flags = buffer.data_ptr()
        kernel(a, b, out, addend, flags + flag_bytes, flags, alpha, beta, stream)

    return launch


def _device_functions(device: torch.device) -> tuple[Callable[..., Tensor], Callable[[int], int]]:
    """An allocator and a stream getter. These, which Inductor uses, save microseconds."""
    guards: Any = torch._C._dynamo.guards
    if device.type == "cpu":
        return guards._empty_strided_cpu, lambda _: 0
    return guards._empty_strided_cuda, torch._C._cuda_getCurrentRawStream
