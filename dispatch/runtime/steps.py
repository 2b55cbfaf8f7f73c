"""Launching a step: a Triton kernel that is no product, and so needs no plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...triton_kernels.steps.config import VECTOR, StepConfig
from .. import health
from ..compiler import pool
from ..compiler.job import Priority
from ..compiler.triton import TritonKernel, load, target_of
from ..health import BuildError
from ..internals import current_device, current_stream, never_compiled
from ..planning.request import Request
from ..problem.arch import Arch, require_runnable
from ..problem.formats import dtype_name
from ..problem.options import FALLBACK_GUARD, Options, current_options
from . import loading
from .interim import is_capturing

MOST_WARPS = 32

_launchers: dict[Any, Callable[..., None]] = {}


@never_compiled
def launch(
    kernel: str,
    programs: int,
    warps: int,
    tensors: Sequence[Tensor | None],
    pitches: Sequence[int],
    numbers: Sequence[float],
    **constants: Any,
) -> bool:
    """Run a kernel whose parameters come in this order. False leaves the step to torch.

    The tensors are plain, and the first is not None. A kernel is compiled for whether each tensor
    and each pitch is aligned, so `pitches` are the sizes and strides that decide a vector's width.
    """
    first, options = tensors[0], current_options()
    assert first is not None
    device = first.device
    if not programs or arch_for(device, options) is None:
        return False
    addresses = [0 if x is None else x.data_ptr() for x in tensors]
    # fmt: off
    key = (
        kernel, warps, device, options, *constants.items(),
        *[None if x is None else x.dtype for x in tensors],
        *[x % VECTOR == 0 for x in (*addresses, *pitches)], *map(_type_of, (*pitches, *numbers)),
    )
    # fmt: on
    if (run := _launchers.get(key)) is None:
        config = _config(kernel, warps, tensors, pitches, numbers, constants)
        if (run := _bind(config, device, options)) is None:
            return False
        _launchers[key] = run
    index = device.index
    if index is None:
        run(programs, 0, *addresses, *pitches, *numbers)
    elif index == current_device():
        run(programs, current_stream(index), *addresses, *pitches, *numbers)
    else:
        with torch.cuda.device(index):
            run(programs, current_stream(index), *addresses, *pitches, *numbers)
    return True


@functools.lru_cache
def arch_for(device: torch.device, options: Options) -> Arch | None:
    """Steps run wherever a product would. `options` are the current ones."""
    if options is FALLBACK_GUARD or options.backend == "torch" or device.type == "meta":
        return None
    matrix = torch.empty(0, 0, dtype=torch.bfloat16, device=device)
    arch = Request.of(matrix, matrix).arch()
    return arch if arch and arch.backends else None


def _type_of(number: float) -> str:
    return "fp32" if isinstance(number, float) else "i32" if abs(number) < 2**30 else "i64"


def _config(
    kernel: str,
    warps: int,
    tensors: Sequence[Tensor | None],
    pitches: Sequence[int],
    numbers: Sequence[float],
    constants: dict[str, Any],
) -> StepConfig:
    of_tensors = [
        (None, True) if x is None else (dtype_name(x.dtype), x.data_ptr() % VECTOR == 0)
        for x in tensors
    ]
    of_pitches = [(_type_of(x), x % VECTOR == 0) for x in pitches]
    if not all(is_aligned for _, is_aligned in (of_tensors[0], *of_pitches)):
        # Without vectors, each value needs registers for its own address and mask.
        warps = min(4 * warps, MOST_WARPS)
    parameters = *of_tensors, *of_pitches, *[(_type_of(x), False) for x in numbers]
    return StepConfig(kernel, warps, parameters, tuple(constants.items()))


def _bind(config: StepConfig, device: torch.device, options: Options) -> Callable[..., None] | None:
    arch = arch_for(device, options)
    if arch is None or health.failure("triton"):
        return None
    require_runnable(arch)
    target = target_of(arch)
    try:
        if arch.platform != "interpreter":
            kernel = TritonKernel(config, target)
            may_put_off = options.compile == "background" and not is_capturing(device)
            if may_put_off and not pool.start(kernel, Priority.FASTEST).is_done:
                return None
            loading.load([kernel], device)
        return load(config, target, device.index or 0)[0]
    except BuildError as error:
        if options.backend == "triton":
            raise
        health.drop("triton", error)
        return None
