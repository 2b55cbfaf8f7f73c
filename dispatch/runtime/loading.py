"""Which kernels each device has loaded, and loading the others."""

import contextlib
from collections.abc import Iterable

import torch

from ..compiler import pool
from ..compiler.job import Priority
from ..compiler.kernel import Kernel

_loaded: set[tuple[Kernel, torch.device]] = set()


def unloaded(kernels: Iterable[Kernel], device: torch.device) -> list[Kernel]:
    return [kernel for kernel in kernels if (kernel, device) not in _loaded]


def load(kernels: Iterable[Kernel], device: torch.device) -> None:
    """Wait for those that must compile, which they do side by side. Raises `BuildError`."""
    if not (missing := unloaded(kernels, device)):
        return
    pool.wait([pool.start(kernel, Priority.AWAITED) for kernel in missing])
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        for kernel in missing:
            kernel.load(device.index or 0)
            _loaded.add((kernel, device))
