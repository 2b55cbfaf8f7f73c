"""Carrying out a plan's copies: its repacks, and the mirroring of a symmetric result."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch

from ...triton_kernels.config import (
    Access,
    CopyConfig,
    MirrorConfig,
    Parts,
    ReduceConfig,
    Strides,
    SwizzleConfig,
)
from .. import health
from ..backends.triton import matrices
from ..compiler.triton import load, target_of
from ..problem import Matrix, Problem, bf16x3, kernel_strides, two_level
from ..problem.arch import Arch
from ..problem.plan import Plan
from ..problem.repack import Repack
from ..problem.validation import KERNEL_BATCH_DIMS, needs_wide_offsets
from ..problem.workspace import FLAG_BYTES

LONG_ROW = 256
OVERREAD = 20  # bytes: how far past a line's end a copy in words may read

# (the user's tensor, buffer, stream, the address of the groups' offsets or else of the flags that
# `bf16x3` describes, whether it comes straight after another input's copy)
Copy = Callable[[torch.Tensor, torch.Tensor, int, int, bool], None]
Mirror = Callable[[torch.Tensor, int], None]  # (the matrices that the kernel wrote, stream)


def allocate(repack: Repack, device: torch.device) -> torch.Tensor:
    dtype = repack.packed.dtype
    return torch.empty(repack.bytes // dtype.itemsize, dtype=dtype, device=device)


def configs_of(plan: Plan) -> list[CopyConfig | MirrorConfig | ReduceConfig | SwizzleConfig]:
    """The Triton kernels of a plan's copies."""
    copies = filter(None, map(_config_of, plan.repacks))
    return [*copies, _mirror_config(plan.problem)] if plan.mirrors else [*copies]


def _config_of(repack: Repack) -> CopyConfig | ReduceConfig | SwizzleConfig | None:
    if repack.swizzling:
        return _swizzle_config(repack)
    return _reduce_config(repack) if repack.axis else copy_config(repack)


def copy_config(repack: Repack) -> CopyConfig | None:
    """The Triton kernel for a repack. Batches that it cannot walk are left to torch's copy."""
    is_copied_back = repack.is_output and repack.action == "copy"
    if repack.by_torch or is_copied_back or len(repack.batch) > KERNEL_BATCH_DIMS:
        return None
    source, packed = _by_rows(repack)
    own_rows = packed.rows > source.rows
    limit = None if own_rows else bf16x3.limit(source.cols)
    cut = Parts((bf16x3.COLUMN_MULTIPLE, bf16x3.BLOCK), own_rows, limit)
    access, in_words = matrices.access(source), False
    if source.dtype.itemsize == 1:
        # What it reads past a line must be the next line's, or lie between the two.
        in_words = source.unit_stride is not None and source.pitch >= OVERREAD
        access = Access("uint8", source.unit_stride)
    return CopyConfig(
        access,
        long_rows=source.col_stride == 1 and source.cols >= LONG_ROW,
        wide_offsets=needs_wide_offsets(repack.batch, source, packed),
        action=cast(Any, repack.action),
        parts=cut if repack.action == "split" else None,
        in_words=in_words,
    )


def bind(repack: Repack, arch: Arch, device: int) -> Copy:
    """The copy into the buffer or, for an output, back from it."""
    if repack.axis is not None:
        return _bind_reduction(repack, arch, device)
    if repack.swizzling:
        return _bind_swizzle(repack, arch, device)
    config = copy_config(repack)
    if repack.action != "copy" or (config and not health.failure("triton")):
        assert config is not None  # torch stands in only for a plain copy
        return _bind_triton(repack, config, arch, device)

    def copy(tensor: torch.Tensor, buffer: torch.Tensor, *_launch: int) -> None:
        users = _view(tensor, repack.batch, repack.source)
        ours = _view(buffer, repack.batch, repack.packed)
        users.copy_(ours) if repack.is_output else ours.copy_(users)

    return copy


def bind_mirror(problem: Problem, arch: Arch, device: int) -> Mirror:
    """The copy of the lower triangle of a problem's `out` onto the upper."""
    if not health.failure("triton"):
        return _bind_triton_mirror(problem, arch, device)

    def mirror(tensor: torch.Tensor, _stream: int) -> None:
        out = _view(tensor, problem.batch, problem.out)
        index = torch.arange(problem.n, device=tensor.device)
        out.copy_(torch.where(index[:, None] >= index, out, out.mT))

    return mirror


def _reduce_config(repack: Repack) -> ReduceConfig:
    partials = _by_lines(repack)
    return ReduceConfig(repack.action, "row" if partials.row_stride == 1 else "col")


def _by_lines(repack: Repack) -> Matrix:
    """The partial results, with a row for each finished one."""
    return repack.packed if repack.axis == "n" else repack.packed.T


def _bind_reduction(repack: Repack, arch: Arch, device: int) -> Copy:
    """The output is contiguous, and the partial results' batches follow one another."""
    partials, count = _by_lines(repack), math.prod(repack.batch)
    shape = count, partials.rows, partials.cols
    strides = repack.bytes // partials.dtype.itemsize // count, *partials[3:5]
    if health.failure("triton"):
        reduce = torch.sum if repack.action == "sum" else torch.amax

        def by_torch(tensor: torch.Tensor, buffer: torch.Tensor, *_launch: int) -> None:
            reduce(buffer.as_strided(shape, strides), -1, out=tensor.view(shape[:2]))

        return by_torch
    from ...triton_kernels.launch import bind_reduce

    (kernel,) = load(_reduce_config(repack), target_of(arch), device)
    launch = bind_reduce(shape, strides, kernel)
    return lambda tensor, buffer, stream, *_: launch(stream, buffer.data_ptr(), tensor.data_ptr())


def _swizzle_config(repack: Repack) -> SwizzleConfig:
    assert repack.swizzling is not None
    source, _ = _by_rows(repack)
    return SwizzleConfig(
        source.unit_stride, repack.swizzling.is_swizzled, bool(repack.swizzling.groups)
    )


def _bind_swizzle(repack: Repack, arch: Arch, device: int) -> Copy:
    """A scaled product has at most one batch dimension."""
    from ...triton_kernels.launch import bind_swizzle

    assert repack.swizzling is not None
    (lines, blocks, halves, groups, _), (source, packed) = repack.swizzling, _by_rows(repack)
    (kernel,) = load(_swizzle_config(repack), target_of(arch), device)
    row, col, batch_stride, _ = kernel_strides(source)
    shape = groups, lines, blocks, halves, packed.rows
    launch = bind_swizzle(math.prod(repack.batch), shape, (batch_stride, row, col), kernel)

    def copy(
        tensor: torch.Tensor, buffer: torch.Tensor, stream: int, offsets: int, _follows: bool
    ) -> None:
        launch(stream, tensor.data_ptr(), buffer.data_ptr(), offsets)

    return copy


def _mirror_config(problem: Problem) -> MirrorConfig:
    return MirrorConfig(
        matrices.access(problem.out), needs_wide_offsets(problem.batch, problem.out)
    )


def _bind_triton_mirror(problem: Problem, arch: Arch, device: int) -> Mirror:
    from ...triton_kernels import launch

    (kernel,) = load(_mirror_config(problem), target_of(arch), device)
    batch, strides = two_level(problem.batch, 1), Strides(*kernel_strides(problem.out))
    mirror = launch.bind_mirror(problem.n, batch, strides, kernel)
    return lambda tensor, stream: mirror(stream, tensor.data_ptr())


def _bind_triton(repack: Repack, config: CopyConfig, arch: Arch, device: int) -> Copy:
    from ...triton_kernels.launch import bind_copy

    (kernel,) = load(config, target_of(arch), device)
    source, packed = _by_rows(repack)
    shape = source.rows, source.cols, *two_level(repack.batch, 1)
    launch = bind_copy(config, shape, Strides(*kernel_strides(source)), packed.row_stride, kernel)
    first_flag = FLAG_BYTES if repack.operand == "b" and config.parts and config.parts.limit else 0

    def copy(
        tensor: torch.Tensor, buffer: torch.Tensor, stream: int, flags: int, follows: bool
    ) -> None:
        launch(stream, tensor.data_ptr(), buffer.data_ptr(), flags + first_flag, int(follows))

    return copy


def _by_rows(repack: Repack) -> tuple[Matrix, Matrix]:
    source, packed = repack.source, repack.packed
    return (source, packed) if packed.row_major else (source.T, packed.T)


def _view(tensor: torch.Tensor, batch: tuple[int, ...], matrix: Matrix) -> torch.Tensor:
    shape = *batch, matrix.rows, matrix.cols
    strides = *matrix.batch_strides, matrix.row_stride, matrix.col_stride
    view = tensor.detach().as_strided(shape, strides)
    return view.view(torch.uint8) if view.itemsize == 1 else view  # torch cannot copy every kind
