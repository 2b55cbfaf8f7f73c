"""Compiling the likeliest general kernels while a program is still loading its model."""

import contextlib
import ctypes
import functools
import os
import threading

import torch

from ..compiler import pool
from ..compiler.job import Priority
from ..problem import Problem
from ..problem.arch import ARCHS, Arch
from ..problem.epilogue.graph import Preset
from ..problem.epilogue.presets import graph_of
from ..problem.lowering import Layout, lower
from ..problem.options import options_of_environment
from .stand_ins import general_kernels

SIZE = 4096  # of the layer that is planned. General kernels do not depend on it.


@functools.cache
def begin() -> None:
    """Returns at once, and does nothing on later calls. CUDA is not initialised."""
    with contextlib.suppress(RuntimeError):  # no thread can start
        threading.Thread(target=_start_kernels, name="hybrid-head-start", daemon=True).start()


def _start_kernels() -> None:
    """This makes no call into torch, which could abort a thread that Python's exit cuts short."""
    with contextlib.suppress(ValueError):  # the first GEMM reports a bad variable
        options = options_of_environment()
        if options.compile != "wait" and options.arch is None and (arch := installed_arch()):
            for kernel in general_kernels(likely_problems(), arch, options):
                pool.start(kernel, Priority.SPECULATIVE)


def likely_problems() -> list[Problem]:
    """A linear layer's products in bfloat16: forward, with a bias, and the two gradients."""
    rows = Layout.contiguous(torch.bfloat16, (SIZE, SIZE))
    columns, bias = rows._replace(strides=(1, SIZE)), Layout.contiguous(rows.dtype, (SIZE,))
    return [
        lower(rows, columns, rows),
        lower(rows, columns, rows, graph=graph_of(Preset(addend=True)), inputs=[bias]),
        lower(rows, rows, rows),
        lower(columns, rows, rows),
    ]


def installed_arch() -> Arch | None:
    """The host's newest GPU, as NVML reports it. Unlike CUDA, that leaves us free to fork."""
    if torch.version.cuda is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2() != 0:
        return None
    count, major, minor, device = ctypes.c_uint(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    capabilities = [0]
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)) == 0:
            nvml.nvmlDeviceGetCudaComputeCapability(device, *map(ctypes.byref, (major, minor)))
            capabilities.append(10 * major.value + minor.value)
    nvml.nvmlShutdown()
    return ARCHS.get(f"sm_{max(capabilities)}")
