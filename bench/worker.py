"""A process that uses the GPU for us, so that a kernel's crash or hang loses only one call."""

import contextlib
import signal
from collections.abc import Callable
from concurrent.futures import Executor
from importlib import import_module
from typing import Any, TypeVar

import torch

from hybrid.cli.harness.compiling import fresh_processes

T = TypeVar("T")


class Worker(contextlib.ExitStack):
    """It starts at once, and so is ready by its first call."""

    def __init__(self, device: torch.device, limit_s: int) -> None:
        super().__init__()
        self._device, self._limit_s = device, limit_s
        self._process = self._start()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Raises what the function does, or RuntimeError if the process dies or is out of time."""
        return self._process.submit(_limited, self._limit_s, function, *arguments).result()

    def recover(self) -> None:
        """Call this after a failure. After a kernel's fault, every CUDA call of a process fails."""
        try:
            self.run(_multiply, self._device)
        except RuntimeError:
            self.close()
            self._process = self._start()

    def _start(self) -> Executor:
        process = self.enter_context(fresh_processes(1))
        process.submit(_warm_up, self._device)
        return process


def _limited(limit_s: int, function: Callable[..., T], *arguments: Any) -> T:
    signal.alarm(limit_s)  # ends the process, and so a hang
    try:
        return function(*arguments)
    finally:
        signal.alarm(0)


def _warm_up(device: torch.device) -> None:
    """Spare the first call these seconds. What fails here fails again there, with its cause."""
    _multiply(device)
    if device.type == "cuda":
        import_module("triton")
        import_module("cutlass.cute")


def _multiply(device: torch.device) -> None:
    for dtype in torch.float64, torch.bfloat16:
        square = torch.empty(8, 8, dtype=dtype, device=device)
        square.normal_().mm(square).sum().item()
