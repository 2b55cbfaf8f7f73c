"""The stride and alignment rules of every back end. No kernel or adapter knows them.

A kernel backend states its `Requirements`. Each operand is then usable, usable after a repack, or
unusable, with the reason in plain words.
"""

import math
from typing import Literal, NamedTuple

import torch

from . import VECTOR_BYTES, Epilogue, Matrix, Operand, Problem, bf16x3, round_up
from .epilogue.presets import SCALES, with_factor
from .formats import (
    EPILOGUE_TYPES,
    FORMATS,
    FP8_TYPES,
    HALF_TYPES,
    MICROSCALED,
    WEIGHT_FORMATS,
    dtype_name,
)
from .lowering import contiguous_strides, merge_batches
from .reductions import with_partials
from .repack import Action, Packing, Repack, by_rows, padded, transposed
from .swizzling import with_swizzled_scales

TMA_STRIDE_LIMIT = 2**40  # bytes
KERNEL_BATCH_DIMS = 2
INDEX_LIMIT = 2**31
GATHERED_PITCH = 2**28  # elements, so that the bytes of a pitch fit 32 bits
SMALLEST_TILE = 16
MAX_TILES = 2**30  # kernels number their tiles in 32 bits
TILE_OVERHANG = 1024  # how far past an edge a kernel may form a masked index
BF16X3_DTYPES = frozenset({"float32", "bfloat16 by float32"})  # that can be cut into parts
FP8_DTYPES = frozenset(
    " by ".join(dict.fromkeys(map(dtype_name, (a, b)))) for a in FP8_TYPES for b in FP8_TYPES
)
MICROSCALED_DTYPES = frozenset(
    " by ".join(dict.fromkeys((a.name, b.name)))
    for a in MICROSCALED.values()
    for b in MICROSCALED.values()
    if (a.bits, a.scale_dtype) == (b.bits, b.scale_dtype)
)
WEIGHT_DTYPES = frozenset(
    f"{dtype_name(a)} by {b.name}" for a in HALF_TYPES for b in WEIGHT_FORMATS.values()
)


class UnusableError(ValueError):
    """A problem that a kernel backend cannot run."""


class Requirements(NamedTuple):
    dtypes: frozenset[str]  # of the operands, as `Problem.dtype` spells them
    # "tma": what a TMA descriptor can describe. "vector": 16-byte loads. "any": any strides.
    access: Literal["tma", "vector", "any"]
    max_extent: int = INDEX_LIMIT - TILE_OVERHANG
    # "k_major": both operands run along K. "rounded": they are also TF32 values already.
    # "bf16x3": float32 comes as the bfloat16 parts that `bf16x3` describes.
    form: Literal["k_major", "rounded", "bf16x3"] | None = None
    packed_scales: bool = False  # see `are_packed`
    transposes: Literal["a", "b"] | None = None  # "k_major" spares this operand
    reduces: bool = False  # see `reductions.with_partials`
    swizzled_scales: bool = False  # see `swizzling`
    gathers: bool = False  # it can read the rows of `a` that an index names
    quantizes: bool = False  # its epilogue can end in FP8 values and their scales


class Validated(NamedTuple):
    """A problem as the kernel will see it, and the repacks that make it so."""

    problem: Problem
    repacks: tuple[Repack, ...]


def normalise(problem: Problem) -> Problem:
    """Give size-1 dimensions, whose strides mean nothing, the strides that suit kernels best."""
    batch, (a, *of_a), (b, *of_b), (graph, inputs, outputs), *rest = problem
    pairs = zip(outputs, graph.results, strict=True)
    outputs = tuple([x if result.reduction else _normalise(x) for x, result in pairs])
    epilogue = Epilogue(graph, tuple(map(_normalise_input, inputs)), outputs)
    operands = Operand._make((_normalise(a), *of_a)), Operand._make((_normalise(b.T).T, *of_b))
    return Problem._make((batch, *operands, epilogue, *rest))


def validate(problem: Problem, requirements: Requirements) -> Validated:
    """Repack a normalised problem to meet the requirements, or raise `UnusableError`."""
    _require_supported(problem, requirements)
    if not problem.graph.reduces:
        return _with_repacks(problem, requirements)
    problem, reductions = with_partials(problem, requirements.reduces)
    problem, repacks = _with_repacks(problem, requirements)
    return Validated(problem, (*repacks, *reductions))


def _with_repacks(problem: Problem, requirements: Requirements) -> Validated:
    if requirements.form == "bf16x3":
        return _in_parts(problem, requirements)
    found = (_repack(name, x, problem, requirements) for name, x in problem.matrices.items())
    repacks = tuple(filter(None, found))
    if problem.gathered and repacks:
        raise UnusableError(f"{repacks[0].operand}: {repacks[0].reason}, to gather rows")
    if requirements.packed_scales:
        repacks += tuple(_pack_scales(name, problem) for name in unpacked_scales(problem))
    if repacks:
        problem = _repacked(problem, repacks)
        if len(problem.batch) > 1:
            problem = merge_batches(problem)
        problem = problem._replace(rounded=requirements.form == "rounded")
    if requirements.swizzled_scales:
        problem, of_scales = with_swizzled_scales(problem)
        repacks += of_scales
    return Validated(problem, repacks)


def require_usable(problem: Problem, requirements: Requirements) -> None:
    """The last gate before a compiler or a GPU: raise unless the problem needs no repack."""
    if problem.whole is not None:
        requirements = _for_parts(requirements)
    _require_supported(problem, requirements)
    for repack in _with_repacks(problem, requirements).repacks:
        raise UnusableError(f"{repack.operand}: {repack.reason}")


def unsupported(dtype: str, dtypes: frozenset[str]) -> UnusableError:
    names = {"quantised weights" if name in WEIGHT_DTYPES else name for name in dtypes}
    return UnusableError(f"a and b: it multiplies {', '.join(sorted(names))}, not {dtype}")


def tma_fault(matrix: Matrix) -> str | None:
    """Why TMA cannot describe a matrix, if it cannot."""
    if fault := _vector_fault(matrix):
        return fault
    if matrix.pitch == 0:
        return "TMA cannot broadcast along rows or columns, and one of its strides is 0"
    largest = max((matrix.pitch, *matrix.batch_strides)) * matrix.dtype.itemsize
    if largest >= TMA_STRIDE_LIMIT:
        return f"TMA needs strides below 2^40 bytes, and one is {largest}"
    return None


def tma_can_store(matrix: Matrix) -> bool:
    """TMA clips a store only to whole 16-byte vectors, so a line must end on one too."""
    line = matrix.cols if matrix.row_major else matrix.rows
    return line * matrix.dtype.itemsize % VECTOR_BYTES == 0 and tma_fault(matrix) is None


def are_packed(scales: Matrix, sharing: int) -> bool:
    """Whether one bulk copy can fetch a block's scales. They are (rows, blocks of K)."""
    lines = scales._replace(col_stride=scales.col_stride or scales.rows)
    return sharing == 1 and scales.row_stride == 1 and tma_fault(lines) is None


def unpacked_scales(problem: Problem) -> list[str]:
    """The block scales that a copy would pack. It would not help groups, which start anywhere."""
    if not (problem.is_fp8 and problem.block_scales) or problem.ragged:
        return []
    of_a, of_b = problem.block_scales
    sides = zip(SCALES, (of_a.matrix, of_b.matrix.T), (of_a.lines, of_b.lines), strict=True)
    return [name for name, matrix, lines in sides if lines == 1 and not are_packed(matrix, lines)]


def vector_width(matrix: Matrix) -> int:
    """How many neighbouring elements one access can move: a full vector's worth, or fewer."""
    if matrix.unit_stride is None:
        return 1
    line = matrix.cols if matrix.row_major else matrix.rows
    # With a pitch of 0 no next line follows, into which a line's last vector could reach.
    pitch = matrix.pitch or line
    return math.gcd(max(matrix.alignment // matrix.dtype.itemsize, 1), pitch, *matrix.batch_strides)


def whole_vector_width(matrix: Matrix) -> int:
    """As `vector_width`, for a kernel that needs every line to end with a whole vector."""
    line = matrix.cols if matrix.row_major else matrix.rows
    return math.gcd(vector_width(matrix), line)


def needs_wide_offsets(batch: tuple[int, ...], *matrices: Matrix) -> bool:
    """Whether the furthest offset, or a stride, is beyond 32-bit arithmetic."""
    return any(
        max(matrix.span(batch), matrix.row_stride, matrix.col_stride) >= INDEX_LIMIT - TILE_OVERHANG
        for matrix in matrices
    )


def _repack(
    name: str, matrix: Matrix, problem: Problem, requirements: Requirements
) -> Repack | None:
    batch = problem.batch
    reason: str | None = None
    packing: Packing = padded
    action: Action = "copy"
    if name in ("a", "b"):
        reason = _access_fault(matrix, requirements.access)
        if why := _why_k_major(name, problem, requirements):
            packing = by_rows if name == "a" else transposed(by_rows)
            reason = reason if matrix.row_major == (name == "a") else why
        if requirements.form == "rounded" and not problem.rounded:
            reason, action = "rounding to TF32 inside the kernel is slower", "round"
    too_many_batches = len(batch) > KERNEL_BATCH_DIMS
    if too_many_batches and not _walks_as_one(batch, matrix):
        reason = f"its batch strides {matrix.batch_strides} need over {KERNEL_BATCH_DIMS} loops"
    if reason is None:
        return None
    expand = too_many_batches and any(matrix.batch_strides)
    return Repack.of(name, reason, batch, matrix, packing, action, expand)


def _pack_scales(name: str, problem: Problem) -> Repack:
    reason = "a block's scales load fastest when they are adjacent and 16-byte aligned"
    packing = transposed(by_rows) if name == "scale_a" else by_rows
    return Repack.of(name, reason, problem.batch, problem.matrices[name], packing)


def _repacked(problem: Problem, repacks: tuple[Repack, ...]) -> Problem:
    return problem.with_matrices({repack.operand: repack.packed for repack in repacks})


def _why_k_major(name: str, problem: Problem, requirements: Requirements) -> str | None:
    if requirements.form is not None and name != requirements.transposes:
        return f"the tensor cores read {problem.b.format.bits}-bit values only along K"
    if requirements.access != "any" and problem.ragged == ("m" if name == "a" else "n"):
        return "a group may start anywhere, and a wide load only on a multiple of 16 bytes"
    if name == "b" and problem.graph.gated and requirements.access != "any":
        return "gate and up columns are paired only if each runs along K"
    return None


def _in_parts(whole: Problem, requirements: Requirements) -> Validated:
    def cut(name: str, packing: Packing, action: Action = "split") -> Repack:
        reason = "the tensor cores multiply float32 as three bfloat16 parts"
        return Repack.of(name, reason, whole.batch, whole.matrices[name], packing, action)

    if whole.is_mixed:
        cuts = cut("b", transposed(bf16x3.in_own_rows)), cut("out", bf16x3.unjoined, "join")
    else:
        cuts = cut("a", bf16x3.along_k), cut("b", transposed(bf16x3.along_k))
    problem = _repacked(whole, cuts).with_format(FORMATS["bfloat16"])._replace(whole=whole)
    problem = problem.with_graph(with_factor(whole.graph, bf16x3.descaling(whole)))
    problem, repacks = validate(problem, _for_parts(requirements))
    return Validated(problem, (*repacks, *cuts))


def _for_parts(requirements: Requirements) -> Requirements:
    return requirements._replace(dtypes=frozenset({"bfloat16"}), form=None)


def _require_supported(problem: Problem, requirements: Requirements) -> None:
    if problem.dtype not in requirements.dtypes:
        raise unsupported(problem.dtype, requirements.dtypes)
    if requirements.form in ("rounded", "bf16x3") and len(problem.batch) > KERNEL_BATCH_DIMS:
        raise UnusableError(f"its repacks walk at most {KERNEL_BATCH_DIMS} batch dimensions")
    if requirements.form and problem.row_sums and problem.a.format.kind == "single":
        raise UnusableError("a: its tensor cores would see float32 values that are not a's own")
    if requirements.form == "bf16x3" and problem.ragged:
        raise UnusableError("float32 in groups is not cut into parts")
    if problem.gathered and not (requirements.gathers and problem.a.matrix.pitch < GATHERED_PITCH):
        raise UnusableError("a: it cannot gather these rows")
    is_integer = problem.is_quantised and problem.a.scales is None
    if is_integer:
        _require_integer_product(problem)
    quantizes = problem.graph.quantizes
    if quantizes and not (requirements.quantizes and problem.ragged != "n"):
        raise UnusableError("out: it cannot quantise these results")
    narrow = "a", "b", *SCALES, *["out"] * quantizes
    for name, matrix in problem.matrices.items():
        if matrix.dtype not in EPILOGUE_TYPES and not (name in narrow or is_integer):
            raise UnusableError(f"{name}: it has no code for {dtype_name(matrix.dtype)}")
        if matrix.alignment < matrix.dtype.itemsize:
            raise UnusableError(f"{name}: its address is not a multiple of its element size")
    for name, extent in zip("MNK", (problem.m, problem.n, problem.k), strict=True):
        if extent > requirements.max_extent:
            raise UnusableError(f"{name} must be at most {requirements.max_extent}, not {extent}")
    if (tiles := problem.most_tiles(SMALLEST_TILE, SMALLEST_TILE)) > MAX_TILES:
        raise UnusableError(f"out: it may have at most 2^30 blocks of 16 x 16, not {tiles}")


def _require_integer_product(problem: Problem) -> None:
    """The only product of 8-bit operands that has no scales."""
    if problem.a.format.kind != "integer":
        raise UnusableError(f"a and b: it multiplies {problem.dtype} only with scales")
    if problem.out.dtype != torch.int32:
        raise UnusableError(f"out: it sums int8 into int32, not {dtype_name(problem.out.dtype)}")
    if not problem.is_bare or problem.row_sums:
        raise UnusableError("out: an int32 result takes no alpha, addend or fusion")


def _access_fault(matrix: Matrix, access: str) -> str | None:
    if access == "any":
        return None
    return tma_fault(matrix) if access == "tma" else _vector_fault(matrix)


def _vector_fault(matrix: Matrix) -> str | None:
    if matrix.unit_stride is None:
        return f"one stride must be 1, and they are ({matrix.row_stride}, {matrix.col_stride})"
    if matrix.alignment < VECTOR_BYTES:
        return f"its address must be 16-byte aligned, and is only {matrix.alignment}-byte aligned"
    for stride in (matrix.pitch, *matrix.batch_strides):
        if (step := stride * matrix.dtype.itemsize) % VECTOR_BYTES:
            return f"its strides must be multiples of 16 bytes, and one is {step} bytes"
    return None


def _normalise(matrix: Matrix) -> Matrix:
    """Prefers row-major where a matrix could be either."""
    dtype, rows, cols, row_stride, col_stride, batch_strides, alignment = matrix
    if rows > 1 and cols > 1:
        return matrix
    vector = max(VECTOR_BYTES // dtype.itemsize, 1)
    if rows == 1 and (cols == 1 or col_stride == 1):
        row_stride, col_stride = round_up(cols, vector), 1
    elif rows == 1:
        row_stride = 1
    elif row_stride == 1:
        col_stride = round_up(rows, vector)
    else:
        col_stride = 1
    return Matrix(dtype, rows, cols, row_stride, col_stride, batch_strides, alignment)


def _normalise_input(matrix: Matrix) -> Matrix:
    """A kernel reads an input less often if it broadcasts."""
    return matrix._replace(
        row_stride=matrix.row_stride if matrix.rows > 1 else 0,
        col_stride=matrix.col_stride if matrix.cols > 1 else 0,
    )


def _walks_as_one(batch: tuple[int, ...], matrix: Matrix) -> bool:
    return matrix.batch_strides == contiguous_strides(batch, matrix.batch_strides[-1])
