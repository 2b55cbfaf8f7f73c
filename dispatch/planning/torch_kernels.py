"""Which calls torch has a kernel for, besides its plain products.

Its 8-bit and grouped kernels refuse much, and such a call then takes a very slow way. So the rules
here admit only what a kernel is sure to take.
"""

from typing import Literal

import torch

from ..problem import VECTOR_BYTES, Matrix, Problem
from ..problem.arch import Arch
from ..problem.epilogue.graph import Preset
from ..problem.formats import SCALE_BLOCK
from ..problem.validation import normalise

TorchKernel = Literal["activating", "int8", "scaled", "grouped"]

FEWEST_INT8_ROWS = 17
SCALES_IN_A_VECTOR = 4  # cuBLAS reads block scales 16 bytes at a time, and torch does not check
BLOCK_SCALES_CUDA = 12, 9
GROUPED_KERNEL_GPUS = 9, 10  # elsewhere torch reads the offsets on the host, which no graph can
MOST_GROUPS = 1023


def kernel_for(problem: Problem, arch: Arch) -> TorchKernel | None:
    """The one that does the product and its bias on this GPU. A residual is a further step."""
    problem, preset = normalise(problem), problem.graph.preset
    capability = arch.device_capability or arch.capability
    is_special = problem.weight or problem.gathered or problem.row_sums or problem.is_microscaled
    if arch.platform != "cuda" or not preset or is_special or 0 in problem.extents[:3]:
        return None
    if problem.ragged:
        return "grouped" if _suits_grouped(problem, capability) else None
    if problem.batch or preset.has_scalars:
        return None
    if not problem.is_quantised:
        return "activating" if _suits_activating(problem, preset) else None
    if preset.is_fused or not (_are_k_major(problem) and _adds_only_a_bias(problem, preset)):
        return None
    if problem.a.scales:
        return "scaled" if _suits_scaled(problem, preset, capability) else None
    is_int8 = problem.out.dtype == torch.int32 and not preset.addend
    return "int8" if is_int8 and capability >= 80 and problem.m >= FEWEST_INT8_ROWS else None


def may_win(problem: Problem, arch: Arch, is_torchs: bool = False) -> bool:
    """Whether a tuning may leave a call to torch. `is_torchs` says that it is torch's operator.

    Only then may groups go, since torch trusts the offsets and writes no zeros after the last.
    """
    if problem.ragged:
        return is_torchs and kernel_for(problem, arch) is not None
    return not (problem.a.scales or problem.b.scales) or kernel_for(problem, arch) is not None


def _suits_activating(problem: Problem, preset: Preset) -> bool:
    """cuBLAS's GELU is the tanh form."""
    is_known = preset.activation in ("relu", "gelu_tanh") and not preset.gated
    is_alike = len({x.dtype for x in problem.matrices.values()}) == 1
    has_bias = preset.addend and _adds_only_a_bias(problem, preset)
    return is_known and is_alike and has_bias and not preset.saves_derivative


def _suits_scaled(problem: Problem, preset: Preset, capability: int) -> bool:
    (a, _, of_a), (b, _, of_b), dtype = problem.a, problem.b, problem.out.dtype
    assert of_a is not None
    assert of_b is not None
    if capability < 89 or not a.dtype == b.dtype == torch.float8_e4m3fn:
        return False
    left, right = of_a.matrix, of_b.matrix
    if min(left.alignment, right.alignment) < VECTOR_BYTES:
        return False
    if of_a.block:
        return capability == 90 and not preset.addend and _suits_blocks(problem, left, right)
    if not (left.row_stride or right.col_stride):
        return not (preset.addend and dtype == torch.float32)
    return dtype == torch.bfloat16 and _are_lines(problem, left, right)


def _suits_blocks(problem: Problem, of_a: Matrix, of_b: Matrix) -> bool:
    """1x128 by 128x128, with both scales column-major."""
    m, n, k = problem.extents[:3]
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    are_whole = not (m % SCALES_IN_A_VECTOR or k % (SCALES_IN_A_VECTOR * SCALE_BLOCK))
    are_squares = of_b.cols == -(-n // SCALE_BLOCK) > 1
    are_packed = all((x.row_stride, x.col_stride) == (1, x.rows) for x in (of_a, of_b))
    return cuda >= BLOCK_SCALES_CUDA and are_whole and are_squares and are_packed


def _suits_grouped(problem: Problem, capability: int) -> bool:
    """Only groups of rows, whose sizes torch has no rule for."""
    a, b, of_a, of_b = problem.a.matrix, problem.b.matrix, problem.a.scales, problem.b.scales
    is_known = problem.ragged == "m" and problem.is_bare and problem.batch_count <= MOST_GROUPS
    if not (is_known and problem.out.dtype == torch.bfloat16 and _has_whole_vectors(problem)):
        return False
    if not (of_a and of_b):
        are_dense = a.col_stride == 1 and b.unit_stride is not None
        return capability // 10 in GROUPED_KERNEL_GPUS and a.dtype == torch.bfloat16 and are_dense
    is_e4m3 = a.dtype == b.dtype == torch.float8_e4m3fn
    are_lines = not of_a.block and _are_lines(problem, of_a.matrix, of_b.matrix)
    return capability == 90 and is_e4m3 and are_lines and _are_k_major(problem)


def _are_lines(problem: Problem, of_a: Matrix, of_b: Matrix) -> bool:
    """Whether each row of `a` and each column of `b` has a scale, next to its neighbour's."""
    return (of_a.row_stride == 1 or problem.m == 1) and of_b.col_stride == 1


def _are_k_major(problem: Problem) -> bool:
    a, b, k = problem.a.matrix, problem.b.matrix, problem.k
    strides = a.row_stride, a.col_stride, b.row_stride, b.col_stride
    return strides == (k, 1, 1, k) and _has_whole_vectors(problem)


def _has_whole_vectors(problem: Problem) -> bool:
    a, b = problem.a.matrix, problem.b.matrix
    elements = problem.n, problem.k, a.pitch, b.pitch, *b.batch_strides
    sizes = a.alignment, b.alignment, *(x * a.dtype.itemsize for x in elements)
    return not any(x % VECTOR_BYTES for x in sizes)


def _adds_only_a_bias(problem: Problem, preset: Preset) -> bool:
    """Or nothing."""
    if not preset.addend:
        return True
    bias = problem.epilogue.inputs[0]
    is_row = (bias.row_stride, bias.col_stride, bias.alignment) == (0, 1, VECTOR_BYTES)
    return is_row and bias.dtype == problem.out.dtype
