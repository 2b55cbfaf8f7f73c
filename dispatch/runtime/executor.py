"""Binding a plan to a device: the function that a warm call runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.base import Kernel
from ..backends.registry import REGISTRY
from ..internals import current_stream, empty_strided_cpu, empty_strided_cuda
from ..problem import Extents, bf16x3
from ..problem.lowering import Layout
from ..problem.plan import Plan
from ..problem.repack import Repack
from ..stats import CALLS, Counter
from . import copies

Tensors = tuple[Tensor, ...]
Scalars = tuple[float, ...]
# (tensors, scalars, outputs) -> the outputs, which are allocated if None. The tensors and then the
# outputs are the problem's `slots`. The plan's device is current.
Execute = Callable[[Tensors, Scalars, Tensors | None], Tensors]
Allocate = Callable[[], Tensors]

address_of = Tensor.data_ptr


class RepackMemoryError(torch.OutOfMemoryError):
    """A repack's buffer could not be allocated. Nothing has been launched or written."""


def bind(plan: Plan, layouts: Sequence[Layout], device: torch.device) -> Execute:
    """Compile and load what the plan needs. `layouts` are those of outputs to allocate."""
    allocate = _allocator(layouts, _empty_on(device))
    if plan.quantizer:
        return _with_quantizer(plan, bind(plan.quantizer, layouts, device), device)
    run = _launcher(plan, device)(REGISTRY[plan.kernel].bind(plan, device.index or 0), allocate)
    # A fallback writes the caller's `out`, so it is mirrored last. A buffer that stands in for
    # `out` is mirrored before it is copied back, as the kernel cannot walk the caller's batches.
    is_buffered = any(repack.operand == "out" for repack in plan.repacks)
    if plan.mirrors and is_buffered:
        run = _with_mirror(run, plan, device)
    # The fallback writes a reduction's partial results too, so those are finished after it.
    if repacks := [repack for repack in plan.repacks if repack.axis is None]:
        run = _with_repacks(run, plan, repacks, plan.fallback, allocate, device)
    if repacks := [repack for repack in plan.repacks if repack.axis is not None]:
        run = _with_repacks(run, plan, repacks, None, allocate, device)
    return _with_mirror(run, plan, device) if plan.mirrors and not is_buffered else run


def binder(plan: Plan, device: torch.device) -> Callable[[Extents, Sequence[Layout]], Execute]:
    """`bind` for any problem of a plan's bucket. Such a plan has no copies."""
    bind_kernel, empty = REGISTRY[plan.kernel].binder(plan, device.index or 0), _empty_on(device)
    launcher = _launcher(plan, device)
    return lambda extents, layouts: launcher(bind_kernel(extents), _allocator(layouts, empty))


def _launcher(plan: Plan, device: torch.device) -> Callable[[Kernel, Allocate], Execute]:
    index, stream_of, workspace = device.index or 0, _stream_getter(device), plan.workspace
    count = (Counter() if plan.problem.is_pointwise else CALLS[plan.backend]).add
    flag_bytes, allocate_buffer = workspace.flag_bytes, workspace.allocator(_empty_on(device))

    def bare(kernel: Kernel, allocate: Allocate) -> Execute:
        """`whole` for two tensors and one output, spelled out to save host time."""

        def execute(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensors:
            (a, b), (out,) = tensors, (outputs := outputs or allocate())
            kernel(stream_of(index), 0, 0, (a.data_ptr(), b.data_ptr(), out.data_ptr()), scalars)
            count()
            return outputs

        return execute

    def whole(kernel: Kernel, allocate: Allocate) -> Execute:
        def execute(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensors:
            outputs = outputs or allocate()
            kernel(stream_of(index), 0, 0, tuple(map(address_of, tensors + outputs)), scalars)
            count()
            return outputs

        return execute

    def split(kernel: Kernel, allocate: Allocate) -> Execute:
        def execute(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensors:
            written = outputs = outputs or allocate()
            buffer = allocate_buffer()
            if workspace.row_sums:
                written = *outputs[:-1], workspace.row_sums_in(buffer)
            flags, addresses = buffer.data_ptr(), tuple(map(address_of, tensors + written))
            kernel(stream_of(index), flags + flag_bytes, flags, addresses, scalars)
            if workspace.row_sums:
                torch.sum(written[-1].view(*outputs[-1].shape, -1), -1, out=outputs[-1])
            count()
            return outputs

        return execute

    return split if workspace.bytes else bare if len(plan.problem.slots) == 3 else whole


def _with_quantizer(plan: Plan, quantize: Execute, device: torch.device) -> Execute:
    assert plan.quantizer is not None
    (values,) = plan.quantizer.problem.epilogue.inputs
    buffer = Layout(values.dtype, (values.rows, values.cols), (values.pitch, 1))
    multiply = bind(replace(plan, quantizer=None), [buffer], device)

    def execute(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensors:
        return quantize(tensors[:2] + multiply(tensors, scalars, None), (), outputs)

    return execute


def _with_mirror(execute: Execute, plan: Plan, device: torch.device) -> Execute:
    assert plan.arch is not None
    index, stream_of = device.index or 0, _stream_getter(device)
    mirror = copies.bind_mirror(plan.problem, plan.arch, index)

    def execute_and_mirror(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensors:
        outputs = execute(tensors, scalars, outputs)
        mirror(outputs[0], stream_of(index))
        return outputs

    return execute_and_mirror


def _with_repacks(
    execute: Execute,
    plan: Plan,
    repacks: Sequence[Repack],
    fallback: Plan | None,
    allocate: Allocate,
    device: torch.device,
) -> Execute:
    assert plan.arch is not None
    index, stream_of, slots = device.index or 0, _stream_getter(device), list(plan.problem.slots)
    bound = [(slots.index(x.operand), copies.bind(x, plan.arch, index)) for x in repacks]
    first_output = slots.index("out")
    before = [(slot, copy) for slot, copy in bound if slot < first_output]
    after = [(slot, copy) for slot, copy in bound if slot >= first_output]
    redo = fallback and REGISTRY[fallback.kernel].bind(fallback, index)
    redone = len(fallback.problem.slots) if fallback else 0
    flag_count = bf16x3.flag_count(fallback.problem) if fallback and plan.problem.is_bf16x3 else 0

    def repack_and_execute(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensors:
        outputs = outputs or allocate()
        given = tensors + outputs
        used = list(given)
        try:
            for (slot, _), repack in zip(bound, repacks, strict=True):
                used[slot] = copies.allocate(repack, device)
        except torch.OutOfMemoryError as error:
            raise RepackMemoryError(str(error)) from error
        # Groups are never cut into parts, so their offsets take the place of the flags.
        stream, flags = stream_of(index), address_of(tensors[-1]) if plan.problem.ragged else 0
        if flag_count:
            flag_buffer = torch.zeros(flag_count, dtype=torch.int32, device=device)
            flags = flag_buffer.data_ptr()
        for turn, (slot, copy) in enumerate(before):
            copy(given[slot], used[slot], stream, flags, turn > 0)
        execute(tuple(used[:first_output]), scalars, tuple(used[first_output:]))
        for slot, copy in after:
            copy(given[slot], used[slot], stream, flags, False)
        if redo:
            redo(stream, 0, flags, tuple(map(address_of, given[:redone])), scalars)
        return outputs

    return repack_and_execute


def _allocator(layouts: Sequence[Layout], empty: Callable[..., Tensor]) -> Allocate:
    if len(layouts) > 1:
        return lambda: tuple([empty(x.shape, x.strides, x.dtype) for x in layouts])
    dtype, shape, strides, _ = layouts[0]
    return lambda: (empty(shape, strides, dtype),)


def _empty_on(device: torch.device) -> Callable[..., Tensor]:
    return empty_strided_cpu if device.type == "cpu" else empty_strided_cuda


def _stream_getter(device: torch.device) -> Callable[[int], int]:
    return (lambda _index: 0) if device.type == "cpu" else current_stream
