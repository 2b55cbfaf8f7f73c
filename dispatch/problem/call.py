"""One call of any kind: what it asks for, the rules that its tensors keep, and its `Problem`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import OUTER_SCALES, Problem, Ragged
from .epilogue.graph import Graph
from .epilogue.presets import BARE, SCALES
from .formats import HALF_TYPES, dtype_name, format_of
from .lowering import Layout, lower, lower_groups, output_shape, result_shape, spread, with_symmetry
from .microscaling import are_microscales, with_microscales
from .scaling import lower_scales, scaled_result_dtype
from .symbolic import surely
from .weights import Scheme, as_dense, with_weight

# By the dimensions of a and b. Two stacks of matrices are a plain batch.
RAGGED: dict[tuple[int, int], Ragged | None] = {(2, 3): "m", (3, 2): "n", (2, 2): "k", (3, 3): None}


class Arguments(NamedTuple):
    a: Tensor
    b: Tensor
    scales: Sequence[Tensor]  # a's and b's for each level, or none
    inputs: Sequence[Tensor]
    offs: Tensor | None


class Call(NamedTuple):
    """All of a call but its tensors and its numbers.

    The tensors come in one tuple: a, b, their scales, the graph's inputs, and the offsets. A
    gathered call has its row index just before the offsets.
    """

    graph: Graph = BARE
    out_dtype: torch.dtype | None = None
    backend: str | None = None
    transposed: bool = False  # `b` comes as its transpose, as a layer's weight does
    scaled: bool = False
    grouped: bool = False  # the shapes and the offsets are those of `torch._grouped_mm`
    row_sums: str | None = None  # a last output holds this of each row of `a`
    fast_accum: bool = False
    only_faster: bool = False
    levels: int = 1  # of scales. At a second, each tensor has one over those of its blocks
    weight: Scheme | None = None  # `b` is the codes of a packed weight, and only it has scales
    gathered: bool = False  # the groups cut `a[row_index]`, which has no fewer rows than `a`

    @property
    def scale_levels(self) -> int:
        return self.levels * self.scaled

    def with_scales(self, levels: int) -> "Call":
        return self._replace(scaled=True, levels=levels) if levels else self

    def unpack(self, tensors: Sequence[Tensor]) -> Arguments:
        first = 2 + len(SCALES) * self.levels * self.scaled
        if self.weight:
            first = 3 + self.weight.has_row_scales
        end, b = first + len(self.graph.inputs), tensors[1].t() if self.transposed else tensors[1]
        offs = tensors[-1] if len(tensors) > end else None
        return Arguments(tensors[0], b, tensors[2:first], tensors[first:end], offs)

    @property
    def names(self) -> tuple[str, ...]:
        """Of the tensors."""
        scales = (*SCALES, *OUTER_SCALES)[: len(SCALES) * self.scale_levels]
        if self.weight:
            scales = (SCALES[1], OUTER_SCALES[1])[: 1 + self.weight.has_row_scales]
        return "a", "b", *scales, *self.graph.inputs, *["row_index"] * self.gathered, "offs"

    @property
    def is_composed(self) -> bool:
        """Whether torch, if it is asked, makes the call of a plainer product and further steps."""
        return self.graph.preset is None or self.gathered or not (self.scaled or self.grouped)

    def product_shape(self, a: Tensor, b: Tensor, offs: Tensor | None) -> tuple[int, ...]:
        """Also for symbolic sizes."""
        if not self.grouped:
            if self.scaled and (a.ndim, b.ndim) != (2, 2):
                raise RuntimeError(f"a and b must have 2 dimensions, not {a.ndim} and {b.ndim}")
            return result_shape(a.shape, b.shape)
        groups, ragged = _count_groups(a, b, offs), RAGGED[a.ndim, b.ndim]
        if surely(a.shape[-1] != b.shape[-2]):
            result_shape(a.shape, b.shape)  # which words the error
        return *(() if ragged in ("m", "n") else (groups,)), a.shape[-2], b.shape[-1]

    def dtype(self, a: Tensor, b: Tensor) -> torch.dtype:
        """Of a result that the graph does not cast."""
        if self.scaled:
            return scaled_result_dtype(a, b, self.out_dtype)
        names = dtype_name(a.dtype), dtype_name(b.dtype)
        is_quantised = format_of(a.dtype).is_quantised or format_of(b.dtype).is_quantised
        if is_quantised and (self.grouped or self.graph.preset is None):
            raise RuntimeError("scale_a and scale_b are needed for {} and {}".format(*names))
        if a.dtype != b.dtype and not (self.row_sums and is_mixed(a, b)):
            raise RuntimeError("a and b must have the same dtype, not {} and {}".format(*names))
        return result_dtype(b.dtype, self.out_dtype)

    def results(
        self, product: tuple[int, ...], dtype: torch.dtype
    ) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        """The dtype and shape of each of the graph's results."""
        graph = self.graph
        if graph.gated and product[-1] % 2:
            raise RuntimeError(f"a @ b needs an even width to have two halves, not {product[-1]}")
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        return [
            (wide if x.reduction else x.dtype or dtype, output_shape(x, graph.gated, product))
            for x in graph.results
        ]


PLAIN = Call()


def lower_call(
    call: Call, tensors: Sequence[Tensor], out: Tensor | None
) -> tuple[Problem, tuple[Layout, ...]]:
    """The problem, and the layouts of its outputs. `out` takes the place of the first."""
    a, b, scales, inputs, offs = call.unpack(tensors)
    b = as_dense(a, b) if call.weight else b
    product = call.product_shape(a, b, offs)
    if call.gathered:
        product = _count_gathered(a, b, tensors[-2]), product[-1]
    require_one_device(a, **dict(zip(call.names[1:], tensors[1:], strict=False)), out=out)
    dtype, preset = call.dtype(a, b), call.graph.preset
    if preset and preset.addend and not scales and inputs[0].dtype not in (a.dtype, dtype):
        raise RuntimeError(f"addend must have dtype {dtype}, not {inputs[0].dtype}")
    first, *others = call.results(product, dtype)
    outputs = [result_layout(out, *first), *(Layout.contiguous(*x) for x in others)]
    left, right, *of_inputs = map(Layout.of, (a, b, *inputs))
    if call.grouped:
        left = left._replace(shape=(product[0], a.shape[1])) if call.gathered else left
        rest = spread(call.graph, product, of_inputs, outputs)
        problem = lower_groups(_count_groups(a, b, offs), left, right, rest, call.graph)
        problem = problem._replace(ragged=RAGGED[a.ndim, b.ndim], gathered=call.gathered)
    else:
        problem = lower(left, right, *outputs, graph=call.graph, inputs=of_inputs)
    if call.row_sums:
        outputs.append(Layout.contiguous(torch.float32, product[:-1] if b.ndim > 1 else product))
        problem = problem._replace(row_sums=call.row_sums)
    if call.weight:
        problem = with_weight(problem, call.weight, (tensors[1], *scales))
    elif are_microscales(scales):
        problem = with_microscales(problem, a, b, scales)
    elif call.levels > 1:
        raise RuntimeError("only 8-bit block scales can have a tensor's scale over them")
    elif scales:
        of_a, of_b = lower_scales(a, b, scales[0], scales[1], problem.batch, problem.ragged)
        # int8's sums are exact, and a block's are promoted as they are scaled.
        fast_accum = bool(call.fast_accum) and problem.is_fp8 and not of_a.block
        problem = problem.with_scales(of_a, of_b)._replace(fast_accum=fast_accum)
    elif not call.grouped:
        problem = with_symmetry(problem, a, b)
    return problem, tuple(outputs)


def is_mixed(a: Tensor, b: Tensor) -> bool:
    return a.dtype in HALF_TYPES and b.dtype == torch.float32


def result_dtype(dtype: torch.dtype, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype in (None, dtype):
        return dtype
    if out_dtype == torch.float32 and dtype in HALF_TYPES:
        return out_dtype
    if out_dtype == torch.int32 and dtype == torch.int8:
        return out_dtype
    raise RuntimeError(
        "out_dtype must be the inputs' dtype, float32 for float16 and bfloat16 inputs, "
        f"or int32 for int8 inputs, not {out_dtype} for {dtype}"
    )


def require_one_device(a: Tensor, first: str = "a", /, **others: Tensor | None) -> None:
    """`first` is what the caller's user knows `a` as."""
    for name, tensor in others.items():
        if tensor is not None and tensor.device != a.device:
            where = f"{first}'s device, {a.device}"
            raise RuntimeError(f"{name} must be on {where}, not {tensor.device}")


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a Tensor, not {type(value).__name__}")


def result_layout(out: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> Layout:
    """That of the caller's `out`, once checked, or of a fresh tensor."""
    if out is None:
        return Layout.contiguous(dtype, shape)
    if out.dtype != dtype:
        raise RuntimeError(f"out must have dtype {dtype}, not {out.dtype}")
    if out.shape != shape:
        raise RuntimeError(f"out must have shape {shape}, not {tuple(out.shape)}")
    if out.numel() and any(n > 1 and s == 0 for n, s in zip(shape, out.stride(), strict=True)):
        raise RuntimeError(f"out must not repeat elements, and its strides are {out.stride()}")
    return Layout.of(out)


def _count_gathered(a: Tensor, b: Tensor, index: Tensor) -> int:
    """The kernels trust the index, as only `moe` makes one."""
    if (a.ndim, b.ndim) != (2, 3):
        raise RuntimeError(f"a and b must have 2 and 3 dimensions, not {a.ndim} and {b.ndim}")
    if (index.dtype, index.ndim) != (torch.int64, 1) or not index.is_contiguous():
        raise RuntimeError("row_index must be a contiguous int64 vector")
    if 0 < len(index) < len(a):
        raise RuntimeError(f"row_index must name all {len(a)} rows of a, and has {len(index)}")
    return len(index)


def _count_groups(a: Tensor, b: Tensor, offs: Tensor | None) -> int:
    if (a.ndim, b.ndim) not in RAGGED:
        raise RuntimeError(f"a and b must have 2 or 3 dimensions, not {a.ndim} and {b.ndim}")
    counts = {name: x.shape[0] for name, x in (("a", a), ("b", b)) if x.ndim == 3}
    if len(counts) == 2:
        if offs is not None:
            raise RuntimeError("offs must be None when a and b both have 3 dimensions")
    elif offs is None:
        raise RuntimeError(f"offs is needed when a and b have {a.ndim} and {b.ndim} dimensions")
    else:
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
