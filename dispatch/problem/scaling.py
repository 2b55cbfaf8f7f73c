"""The rules of a scaled product: its dtypes, and the scaling that the shapes of its scales mean."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import Matrix, Ragged, Scales
from .formats import E2M1_PAIR, FLOAT_TYPES, FP8_TYPES, SCALE_BLOCK, dtype_name, format_of
from .lowering import Layout

Shape = tuple[int, ...]


class Side(NamedTuple):
    """One operand and its scale, with `b` seen as its transpose: lines that run along K."""

    scale: Tensor
    is_b: bool
    lines: int
    groups: Shape  # the operand's own leading dimension, if it has one

    @staticmethod
    def of(values: Tensor, scale: Tensor, is_b: bool) -> "Side":
        return Side(scale, is_b, values.shape[-1 if is_b else -2], tuple(values.shape[:-2]))

    def shape(self, lines: int, blocks: int) -> Shape:
        return *self.groups, *((blocks, lines) if self.is_b else (lines, blocks))

    def line_shapes(self, batch: Shape, ragged: Ragged | None) -> list[Shape]:
        """Those of one factor for each line."""
        if ragged == "k":
            return [(batch[0] * self.lines,)]
        flat = [(*self.groups, self.lines)] if batch else []
        return [*flat, self.shape(self.lines, 1)]

    def whole_lines(self, batch: Shape, ragged: Ragged | None) -> Matrix | None:
        """The factors, if each holds for all of K."""
        shape, strides = tuple(self.scale.shape), self.scale.stride()
        if self.scale.numel() == 1:
            line, group = 0, 0
        elif self.groups and shape in (self.groups, self.shape(1, 1)):
            line, group = 0, strides[0]
        elif shape not in self.line_shapes(batch, ragged):
            return None
        elif ragged == "k":
            line, group = strides[0], strides[0] * self.lines
        else:
            line = strides[-1 if self.is_b else len(self.groups)]
            group = strides[0] if self.groups else 0
        return self._matrix(batch, (self.lines, 1), (line, 0), group)

    def blocks(self, batch: Shape, k: int, sharing: int, block: int = SCALE_BLOCK) -> Matrix | None:
        """The factors, if each holds for a block of K in `sharing` lines."""
        sizes = -(-self.lines // sharing), -(-k // block)
        if self.scale.shape != self.shape(*sizes):
            return None
        *group, row, col = self.scale.stride()
        return self._matrix(batch, sizes, (col, row) if self.is_b else (row, col), sum(group))

    def _matrix(self, batch: Shape, sizes: Shape, strides: Shape, group: int) -> Matrix:
        line, block = (s if n > 1 else 0 for n, s in zip(sizes, strides, strict=True))
        batch_strides = tuple(group if n > 1 else 0 for n in batch)
        alignment = Layout.of(self.scale).alignment
        matrix = Matrix(self.scale.dtype, sizes[0], sizes[1], line, block, batch_strides, alignment)
        return matrix.T if self.is_b else matrix


def scaled_result_dtype(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    are_fp8 = a.dtype in FP8_TYPES and b.dtype in FP8_TYPES
    if not (are_fp8 or (a.dtype == b.dtype and a.dtype in (torch.int8, E2M1_PAIR))):
        raise RuntimeError(
            "with scales, a and b must each be float8_e4m3fn or float8_e5m2, both be "
            "float4_e2m1fn_x2, or both be int8, "
            f"not {dtype_name(a.dtype)} and {dtype_name(b.dtype)}"
        )
    if out_dtype not in (None, *FLOAT_TYPES):
        raise RuntimeError(f"out_dtype must be bfloat16, float16 or float32, not {out_dtype}")
    return out_dtype or torch.bfloat16


def lower_scales(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    batch: Shape = (),
    ragged: Ragged | None = None,
) -> tuple[Scales, Scales]:
    """`batch` counts the groups of a grouped product. Shapes that fit no scaling raise."""
    for name, scale in ("scale_a", scale_a), ("scale_b", scale_b):
        if scale.dtype != torch.float32:
            raise RuntimeError(f"{name} must be float32, not {dtype_name(scale.dtype)}")
    if a.dtype == E2M1_PAIR:
        raise RuntimeError("the scales of FP4 must be float8_e8m0fnu or float8_e4m3fn, not float32")
    (m, k), n, block = a.shape[-2:], b.shape[-1], format_of(a.dtype).scale_block
    left, right = Side.of(a, scale_a, False), Side.of(b, scale_b, True)

    of_a, of_b = left.whole_lines(batch, ragged), right.whole_lines(batch, ragged)
    if of_a and of_b:
        return Scales(of_a), Scales(of_b)
    widths = (SCALE_BLOCK, 1) if block and ragged != "k" else ()
    for width in widths:
        of_a, of_b = left.blocks(batch, k, 1), right.blocks(batch, k, width)
        if of_a and of_b:
            return Scales(of_a, block), Scales(of_b, block, width)

    rows, cols = (" or ".join(map(str, x.line_shapes(batch, ragged))) for x in (left, right))
    fitting = ["one element, on either side (per tensor)", f"{rows} with {cols} (rows and columns)"]
    for width in widths:
        blocks = -(-k // SCALE_BLOCK)
        shapes = f"{left.shape(m, blocks)} with {right.shape(-(-n // width), blocks)}"
        fitting.append(f"{shapes} (1x{SCALE_BLOCK} by {width}x{SCALE_BLOCK} blocks)")
    raise RuntimeError(
        f"scale_a {tuple(scale_a.shape)} and scale_b {tuple(scale_b.shape)} fit no scaling of "
        f"{dtype_name(a.dtype)} {tuple(a.shape)} @ {tuple(b.shape)}. These would: "
        + "; ".join(fitting)
    )
