"""Telling a kernel about its epilogue."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import triton.language as tl

from ..config import Access, EpilogueConfig
from ..runtime import Specialisation
from ..target import Target
from .constant import as_constant

Slot = tuple[Access, str] | None  # a matrix, and the parameters that hold its two extents


def add_epilogue(
    kernel: Specialisation,
    epilogue: EpilogueConfig,
    others: tuple[Sequence[Slot], Sequence[Slot], Sequence[Slot]],
    wide_offsets: bool,
    target: Target,
    form_of: Callable[[Access], str] = lambda access: access.along,
) -> None:
    """`others` are the slots before the inputs, before the outputs, and after those.

    `form_of` says what the kernel's `read` has to know of an input.
    """
    # FP8 results leave as bytes, since not every GPU has the type.
    codes = [x.dtype * x.dtype.startswith("float8") for x in epilogue.outputs]
    written = (replace(x, dtype="uint8") if x.dtype in codes else x for x in epilogue.outputs)
    inputs, outputs = ([(x, "mn") for x in xs] for xs in (epilogue.inputs, written))
    first_input, first_output = len(others[0]), len(others[0]) + len(inputs) + len(others[1])
    kernel.add_slots([*others[0], *inputs, *others[1], *outputs, *others[2]], wide_offsets)
    kernel.lengths["scalars"] = (epilogue.scalars,)
    kernel.types |= {("scalars", index): "fp32" for index in range(epilogue.scalars)}

    loads = [
        (first_input + index, half, is_scale, form_of(epilogue.inputs[index]))
        for index, half, is_scale in epilogue.loads
    ]
    is_soft = not target.has_fp8
    stores = [
        (step, (first_output + output, half, reduction or "", axis or "", codes[output], is_soft))
        for output, half, step, reduction, axis in epilogue.stores
    ]
    kernel.constants |= {
        "EPILOGUE": as_constant(epilogue.steps, loads, stores),
        "SOFT_BFLOAT16": not target.has_bfloat16,
        **common_constants(wide_offsets, target),
    }


def common_constants(wide_offsets: bool, target: Target) -> dict[Any, Any]:
    """Those that nearly every kernel has."""
    return {"INDEX": tl.int64 if wide_offsets else tl.int32, "PDL": target.has_dependent_launch}
