"""A GEMM without its tensors: all that planning needs, and nothing that it does not."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from .epilogue.graph import Graph
from .epilogue.presets import BARE, SCALES, with_column_scales, with_scales, words_for
from .formats import FLOAT32, TF32, Format, format_of

VECTOR_BYTES = 16  # the widest access; no kernel cares about a coarser alignment
OUTER_SCALES = "tensor_scale_a", "tensor_scale_b"
ROW_SUMS = "sum", "sumsq"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Matrix(NamedTuple):
    """One operand's layout. Strides are in elements, and 0 broadcasts."""

    dtype: torch.dtype
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batch_strides: tuple[int, ...] = ()
    alignment: int = VECTOR_BYTES  # of the base address, in bytes

    @property
    def T(self) -> "Matrix":
        dtype, rows, cols, row_stride, col_stride, batch_strides, alignment = self
        return Matrix(dtype, cols, rows, col_stride, row_stride, batch_strides, alignment)

    @property
    def unit_stride(self) -> Literal["row", "col"] | None:
        """Which stride is 1, if one is."""
        return "col" if self.col_stride == 1 else "row" if self.row_stride == 1 else None

    @property
    def row_major(self) -> bool:
        """Whether rows, rather than columns, are the runs of neighbouring elements."""
        if 1 in (self.row_stride, self.col_stride):
            return self.col_stride == 1
        return self.col_stride <= self.row_stride

    @property
    def pitch(self) -> int:
        """The stride from one run of neighbouring elements to the next."""
        return self.row_stride if self.row_major else self.col_stride

    def span(self, batch: Sequence[int]) -> int:
        """Elements from the first to just past the furthest."""
        within = (self.rows - 1) * self.row_stride + (self.cols - 1) * self.col_stride
        return 1 + within + sum((n - 1) * s for n, s in zip(batch, self.batch_strides, strict=True))

    def count(self, batch: Sequence[int]) -> int:
        """How many distinct matrices the batch holds."""
        return math.prod(n for n, stride in zip(batch, self.batch_strides, strict=True) if stride)


class Scales(NamedTuple):
    """An operand's scales, laid out as it is. A stride of 0 gives all of it one scale."""

    matrix: Matrix
    block: int | None = None  # how much of K shares a scale. None is all of it
    lines: int = 1  # how many rows of `a`, or columns of `b`, share one
    swizzled: bool = False  # a line of `matrix` is the tiles of 128 lines: see `microscaling`
    outer: Matrix | None = None  # float32 scales over those of blocks, which hold for all of K
    repacked: bool = False  # by `swizzling`, which pads with zeros and aligns halves and groups

    @property
    def T(self) -> "Scales":
        return self._replace(matrix=self.matrix.T, outer=self.outer and self.outer.T)


class Operand(NamedTuple):
    """It stands for its values times their scales."""

    matrix: Matrix  # as it is stored, so an element may hold several values along K
    format: Format
    scales: Scales | None = None

    @staticmethod
    def of(matrix: Matrix) -> "Operand":
        return Operand(matrix, format_of(matrix.dtype))

    @property
    def T(self) -> "Operand":
        matrix, own_format, scales = self
        return Operand(matrix.T, own_format, scales and scales.T)


class Epilogue(NamedTuple):
    """A graph, and the matrices that it reads and writes.

    Each has the result's shape, or the product's where a gated graph takes it by halves. A stride
    of 0 repeats an input, and marks the mode that an output reduces.
    """

    graph: Graph
    inputs: tuple[Matrix, ...]
    outputs: tuple[Matrix, ...]

    @property
    def T(self) -> "Epilogue":
        graph, inputs, outputs = self
        return Epilogue(graph, tuple([x.T for x in inputs]), tuple([x.T for x in outputs]))

    @property
    def finest(self) -> torch.dtype:
        """The dtype whose rounding shows the most of the sums' own error."""
        if self.graph.results[0].is_coarse:
            return torch.bfloat16
        pairs = zip(self.outputs, self.graph.results, strict=True)
        dtypes = {x.dtype for x, result in pairs if not (result.is_saved or result.reduction)}
        coarse = dtypes and dtypes <= {torch.bfloat16, torch.float16}
        return torch.float32 if not coarse else torch.float16 if len(dtypes) > 1 else dtypes.pop()


# The mode that offsets on the GPU cut into groups. The batch counts the groups, M, N and K are
# totals, and a matrix that has this mode has a batch stride of 0.
Ragged = Literal["m", "n", "k"]
_TRANSPOSED: dict[Ragged | None, Ragged] = {"m": "n", "n": "m", "k": "k"}


class Extents(NamedTuple):
    """A problem's sizes, which a kernel learns only at its launch."""

    m: int
    n: int
    k: int
    batch: tuple[int, ...]
    ragged: Ragged | None

    @property
    def T(self) -> "Extents":
        m, n, k, batch, ragged = self
        return Extents(n, m, k, batch, _TRANSPOSED.get(ragged))

    def most_tiles(self, tile_m: int, tile_n: int) -> int:
        """The output's tiles, whatever the offsets. No tile is shared by two groups."""
        m, n, _, batch, ragged = self
        rows, cols, groups = -(-m // tile_m), -(-n // tile_n), math.prod(batch)
        if ragged == "m":  # each group's end can cut one tile in two
            return min(rows + groups, m) * cols
        if ragged == "n":
            return rows * min(cols + groups, n)
        return rows * cols * groups


class Problem(NamedTuple):
    """The epilogue of a @ b, for each index of `batch`."""

    batch: tuple[int, ...]  # outermost first
    a: Operand
    b: Operand
    epilogue: Epilogue
    ragged: Ragged | None = None
    row_sums: str | None = None  # the mainloop also writes this of each row of `a`, in float32
    fast_accum: bool = False  # the FP8 tensor cores' own sums will do
    symmetric: bool = False  # `b` is the transpose of `a`, and the result must equal its own
    rounded: bool = False  # repacks have rounded both operands to TF32
    whole: "Problem | None" = None  # the problem whose float32 values repacks have cut into parts
    # An int64 index names, for each place along the ragged M or N, the operand's line that is read.
    gathered: bool = False

    @property
    def m(self) -> int:
        return self.a.matrix.rows

    @property
    def n(self) -> int:
        """The product's columns. A gated result has half as many."""
        return self.b.matrix.cols

    @property
    def k(self) -> int:
        a = self.a
        if a.scales is None:
            return a.matrix.cols
        # A weight's K is padded.
        return self.b.matrix.rows if a.format.kind == "weight" else a.matrix.cols * a.format.packing

    @property
    def weight(self) -> Operand | None:
        """The operand that is a quantised weight. Only it has scales then."""
        a, b = self.a, self.b
        return b if b.format.kind == "weight" else a if a.format.kind == "weight" else None

    @property
    def graph(self) -> Graph:
        return self.epilogue.graph

    @property
    def out(self) -> Matrix:
        """The first output."""
        return self.epilogue.outputs[0]

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    @property
    def block_scales(self) -> tuple[Scales, ...]:
        """Those of `a` and `b`, or of a weight, if the mainloop has to apply them."""
        of_a, of_b = self.a.scales, self.b.scales
        if of_a and of_b:
            return (of_a, of_b) if of_a.block else ()
        return (of_a,) if of_a else (of_b,) if of_b else ()

    @property
    def scaled_epilogue(self) -> Epilogue:
        """The one that a kernel runs. Scales that hold for all of K are its first inputs."""
        of_a, of_b = self.a.scales, self.b.scales
        if of_a is None and of_b and of_b.outer:
            graph, inputs, outputs = self.epilogue
            inputs = of_b.outer._replace(rows=self.m), *inputs
            return Epilogue(with_column_scales(graph), inputs, outputs)
        if of_a is None or of_b is None:
            return self.epilogue
        rows, cols = (x.outer if x.block else x.matrix for x in (of_a, of_b))
        if rows is None or cols is None:
            return self.epilogue
        graph, inputs, outputs = self.epilogue
        scales = rows._replace(cols=self.n), cols._replace(rows=self.m)
        return Epilogue(with_scales(graph), (*scales, *inputs), outputs)

    @property
    def traffic_bytes(self) -> int:
        """What must cross the memory bus if each distinct matrix does so once."""
        matrices, batch = [self.a.matrix, self.b.matrix], self.batch
        matrices += (scales.matrix for scales in self.block_scales)
        matrices += self.epilogue.outputs
        if self.ragged in ("m", "n"):  # an empty group's matrix is not read
            batch = (min(self.batch_count, self.m if self.ragged == "m" else self.n),)
        return sum(x.rows * x.cols * x.count(batch) * x.dtype.itemsize for x in matrices)

    @property
    def extents(self) -> Extents:
        return Extents(self.m, self.n, self.k, self.batch, self.ragged)

    def most_tiles(self, tile_m: int, tile_n: int) -> int:
        return self.extents.most_tiles(tile_m, tile_n)

    @property
    def matrices(self) -> dict[str, Matrix]:
        """By name, in the order of a launch's tensors."""
        (a, _, of_a), (b, _, of_b), (graph, inputs, outputs) = self.a, self.b, self.epilogue
        named = {"a": a, "b": b}
        if of_a or of_b:
            sides = [(side, x) for side, x in enumerate((of_a, of_b)) if x]
            named.update((SCALES[side], x.matrix) for side, x in sides)
            named.update((OUTER_SCALES[side], x.outer) for side, x in sides if x.outer)
        named.update(zip(graph.inputs + graph.output_names, inputs + outputs, strict=True))
        return named

    @property
    def slots(self) -> dict[str, Matrix | None]:
        """Every tensor of a launch. Any index and offsets precede the outputs."""
        named: list[tuple[str, Matrix | None]] = [*self.matrices.items()]
        if self.gathered:
            named.insert(-len(self.epilogue.outputs), ("row_index", None))
        if self.ragged:
            named.insert(-len(self.epilogue.outputs), ("offs", None))
        return dict([*named, ("row_sums", None)] if self.row_sums else named)

    @property
    def row_sum_count(self) -> int:
        return self.batch_count * self.m if self.row_sums else 0

    @property
    def is_bare(self) -> bool:
        """Whether the product is stored as it is."""
        return self.epilogue.graph is BARE

    @property
    def is_pointwise(self) -> bool:
        """Whether there is only an epilogue, which reads no product."""
        return not self.epilogue.graph.reads_product

    @property
    def tf32(self) -> bool:
        return self.b.format == TF32

    @property
    def is_quantised(self) -> bool:
        return self.a.format.is_quantised

    @property
    def is_fp8(self) -> bool:
        return self.a.format.kind == "fp8"

    @property
    def is_microscaled(self) -> bool:
        return self.a.format.kind == "microscaled"

    @property
    def is_mixed(self) -> bool:
        """Whether a 16-bit `a` meets a float32 `b`."""
        return self.a.format.kind != self.b.format.kind and self.weight is None

    @property
    def is_bf16x3(self) -> bool:
        """Whether both operands are parts, of which not every pair is multiplied."""
        return self.whole is not None and not self.whole.is_mixed

    @property
    def T(self) -> "Problem":
        """The same result computed as b.T @ a.T. Only views change."""
        batch, a, b, epilogue, ragged, *rest = self
        return Problem._make((batch, b.T, a.T, epilogue.T, _TRANSPOSED.get(ragged), *rest))

    @property
    def dtype(self) -> str:
        """The operands' formats as the command line spells them."""
        a, b = self.a.format, self.b.format
        return a.name if a == b else f"{a.name} by {(FLOAT32 if b == TF32 else b).name}"

    @property
    def layout(self) -> str:
        """A then B: "n" for row-major, "t" for a transposed view."""
        return "tn"[self.a.matrix.row_major] + "tn"[self.b.matrix.row_major]

    def with_matrices(self, changed: dict[str, Matrix]) -> "Problem":
        """The names are those of `matrices`."""
        a, b, *rest = (self.matrices | changed).values()
        of_a, of_b = self.a.scales, self.b.scales
        if of_a or of_b:
            of_a, of_b = (x and x._replace(matrix=rest.pop(0)) for x in (of_a, of_b))
            of_a, of_b = (x and x._replace(outer=x.outer and rest.pop(0)) for x in (of_a, of_b))
        graph, count = self.graph, len(self.graph.inputs)
        operands = Operand(a, self.a.format, of_a), Operand(b, self.b.format, of_b)
        epilogue = Epilogue(graph, tuple(rest[:count]), tuple(rest[count:]))
        return Problem._make((self.batch, *operands, epilogue, *self[4:]))

    def with_graph(self, graph: Graph) -> "Problem":
        return self._replace(epilogue=self.epilogue._replace(graph=graph))

    def with_scales(self, of_a: Scales, of_b: Scales) -> "Problem":
        return self._replace(a=self.a._replace(scales=of_a), b=self.b._replace(scales=of_b))

    def with_format(self, new: Format) -> "Problem":
        """For each operand whose tensor can hold it."""
        a, b = (x._replace(format=new) if x.matrix.dtype == new.dtype else x for x in self[1:3])
        return self._replace(a=a, b=b)

    def __str__(self) -> str:
        batch = "" if self.ragged else "".join(f"{n} x " for n in self.batch)
        words = (
            f"{batch}({self.m} x {self.k}) @ ({self.k} x {self.n})",
            self.ragged and f"{self.ragged.upper()} ragged in {self.batch_count} groups",
            self.gathered and "gathered",
            f"{self.dtype} {self.layout}",
            self.a.scales and self.b.scales and _describe(self.a.scales, self.b.scales),
            self.weight and (group := self.block_scales[0].block) and f"groups of {group}",
            self.fast_accum and "fast sums",
            words_for(self.graph),
            self.row_sums,
            self.graph.preset and self.graph.preset.residual and "residual",
        )
        return ", ".join(word for word in words if word)


def _describe(of_a: Scales, of_b: Scales) -> str:
    if of_a.block:
        blocks = f"{of_a.lines}x{of_a.block} by {of_b.lines}x{of_b.block}"
        return f"{'swizzled ' * of_a.swizzled}{blocks}{' and tensor' * bool(of_a.outer)} scales"
    sides = ("row", of_a.matrix.row_stride), ("column", of_b.matrix.col_stride)
    return f"{' and '.join(name for name, stride in sides if stride) or 'tensor'} scales"


def two_level(values: tuple[int, ...], missing: int) -> tuple[int, int]:
    """A batch's sizes or strides as the kernels take them: (inner, outer)."""
    inner, outer, *_ = *reversed(values), missing, missing
    return inner, outer


def kernel_strides(matrix: Matrix | None) -> tuple[int, int, int, int]:
    """As the kernels take them: (row, column, inner, outer), and zeros for no matrix."""
    if matrix is None:
        return 0, 0, 0, 0
    return matrix.row_stride, matrix.col_stride, *two_level(matrix.batch_strides, 0)
