"""CuTe kernels, through the disk cache."""

import functools
import platform
from importlib import import_module
from typing import TYPE_CHECKING

from ...cute_kernels.spec import KernelConfig
from . import cache
from .cache import Files

if TYPE_CHECKING:
    from ...cute_kernels.build import Entry


def compiled(config: KernelConfig, target: str) -> Files:
    from ...cute_kernels.build import build

    def files() -> Files:
        built = build(config, target)
        return {
            "kernel.o": built.object_code,
            "kernel.ptx": built.ptx.encode(),
            "kernel.cubin": built.cubin,
        }

    return cache.fetch((_toolchain(), target, config), files)


@functools.cache
def load(config: KernelConfig, target: str) -> "Entry":
    from ...cute_kernels import build

    return build.load(compiled(config, target)["kernel.o"])


@functools.cache
def _toolchain() -> tuple[str, ...]:
    """Everything besides the config that the object code depends on."""
    cutlass, tvm_ffi = import_module("cutlass"), import_module("tvm_ffi")
    versions = cutlass.__version__, str(cutlass.CUDA_VERSION), tvm_ffi.__version__
    return cache.source_hash("cute_kernels"), *versions, _host_cpu()


def _host_cpu() -> str:
    """The launch code is built for this CPU's instruction set, and a cache may be shared."""
    try:
        with open("/proc/cpuinfo") as info:
            return next(line for line in info if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return platform.node()
