"""The way in for grouped products, whose operands and offsets are those of `torch._grouped_mm`."""

import torch
from torch import Tensor

from ..planning.request import Request, require_one_device, require_tensors, result_dtype
from ..problem import Matrix, Problem, Ragged, dtype_name
from ..problem.flags import tf32_allowed
from ..problem.lowering import Layout
from ..problem.options import changed
from ..problem.scaling import lower_scales, scaled_result_dtype
from .executor import Extras
from .gemm import run_for

# By the dimensions of a and b. Two stacks of matrices are a plain batch.
RAGGED: dict[tuple[int, int], Ragged | None] = {(2, 3): "m", (3, 2): "n", (2, 2): "k", (3, 3): None}


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
    only_faster: bool = False,
) -> Tensor | None:
    """Each group's product, outside autograd. `offs` holds the groups' ends, and is not read here.

    An end is raised to the one before it and cut to the operand. Results past the last are zeros.
    Returns None, having counted the call, where the caller is to ask torch.
    """
    choices = out_dtype, fast_accum, backend, only_faster
    run = run_for(grouped_request, (a, b, offs, scale_a, scale_b), choices)
    if offs is None and scale_a is None:
        return run(a, b, None, 1.0, 1.0, None)
    offsets = None if offs is None else offs.contiguous()
    return run(a, b, None, 1.0, 1.0, None, Extras(None, None, None, scale_a, scale_b, offsets))


def grouped_request(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
    only_faster: bool = False,
) -> Request:
    """Raises for arguments that have no product."""
    options = changed(backend=backend)
    require_tensors(a=a, b=b)
    require_one_device(a, b=b)
    if (a.ndim, b.ndim) not in RAGGED:
        raise RuntimeError(f"a and b must have 2 or 3 dimensions, not {a.ndim} and {b.ndim}")
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(
            f"a and b cannot be multiplied: a {tuple(a.shape)} has K = {a.shape[-1]}, "
            f"and b {tuple(b.shape)} has K = {b.shape[-2]}"
        )
    ragged, batch = RAGGED[a.ndim, b.ndim], (_count_groups(a, b, offs),)
    if scale_a is not None and scale_b is not None:
        dtype = scaled_result_dtype(a, b, out_dtype)
        scales = lower_scales(a, b, scale_a, scale_b, fast_accum, batch, ragged)
    elif scale_a is None and scale_b is None:
        dtype, scales = _unscaled_result_dtype(a, b, out_dtype), None
    else:
        missing = "scale_a" if scale_a is None else "scale_b"
        raise RuntimeError(f"scale_a and scale_b must be given together, and {missing} is None")
    stack = () if ragged in ("m", "n") else batch
    result = Layout.contiguous(dtype, (*stack, a.shape[-2], b.shape[-1]))
    left, right, out = (_per_group(x, batch) for x in (Layout.of(a), Layout.of(b), result))
    tf32 = b.dtype == torch.float32 and tf32_allowed()
    problem = Problem(batch, left, right, out, tf32=tf32, scales=scales, ragged=ragged)
    return Request(problem, result, a.device, options, only_faster=only_faster)


def _count_groups(a: Tensor, b: Tensor, offs: Tensor | None) -> int:
    counts = {name: x.shape[0] for name, x in (("a", a), ("b", b)) if x.ndim == 3}
    if len(counts) == 2:
        if offs is not None:
            raise RuntimeError("offs must be None when a and b both have 3 dimensions")
    elif offs is None:
        raise RuntimeError(f"offs is needed when a and b have {a.ndim} and {b.ndim} dimensions")
    else:
        require_tensors(offs=offs)
        require_one_device(a, offs=offs)
        if offs.dtype != torch.int32:
            raise RuntimeError(f"offs must be int32, not {dtype_name(offs.dtype)}")
        if offs.ndim != 1:
            raise RuntimeError(f"offs must have 1 dimension, not {offs.ndim}")
        counts["offs"] = offs.shape[0]
    groups, *others = counts.values()
    if others and others[0] != groups:
        names = " and ".join(counts)
        raise RuntimeError(f"{names} must have as many groups, not {groups} and {others[0]}")
    return groups


def _unscaled_result_dtype(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    names = dtype_name(a.dtype), dtype_name(b.dtype)
    if 1 in (a.itemsize, b.itemsize):
        raise RuntimeError("scale_a and scale_b are needed for {} and {}".format(*names))
    if a.dtype != b.dtype:
        raise RuntimeError("a and b must have the same dtype, not {} and {}".format(*names))
    return result_dtype(a.dtype, out_dtype)


def _per_group(layout: Layout, batch: tuple[int]) -> Matrix:
    """A matrix that all groups share, or cut up among themselves, has a batch stride of 0."""
    is_stacked = len(layout.shape) == 3 and batch[0] > 1
    return layout.matrix._replace(batch_strides=(layout.strides[0] if is_stacked else 0,))
