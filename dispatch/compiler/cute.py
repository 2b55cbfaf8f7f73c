"""CuTe kernels."""

import contextlib
import ctypes
import functools
import os
import platform
from importlib import metadata
from typing import TYPE_CHECKING

from ...cute_kernels.spec import KernelConfig
from . import cache, pool
from .cache import Files
from .in_process import sheltered
from .kernel import Kernel, package_folder

if TYPE_CHECKING:
    from ...cute_kernels.runtime import Entry


class CuteKernel(Kernel):
    backend = "cute"

    def toolchain(self) -> tuple[object, ...]:
        return _toolchain()

    def build(self) -> Files:
        from ...cute_kernels.build import build, link, runtime_library

        built = build(self.config, self.target)
        files = {
            "kernel.o": built.object_code,
            "kernel.ptx": built.ptx.encode(),
            "kernel.cubin": built.cubin,
        }
        if linked := link(built.object_code):
            # Another installation of the same DSL may share the cache.
            runtime = os.path.relpath(runtime_library(), package_folder("cutlass").resolve())
            files |= {"kernel.so": linked, "runtime": os.fsencode(runtime)}
        return files

    def load(self, device: int) -> "Entry":
        return load(self.config, self.target)


def compiled(config: KernelConfig, target: str) -> Files:
    return pool.fetch(CuteKernel(config, target))


@functools.cache
def load(config: KernelConfig, target: str) -> "Entry":
    """A config's entry point, with its cubin loaded on every device."""
    files = compiled(config, target)
    with sheltered("cute"):
        from ...cute_kernels import runtime

        entry = _open(files)
        runtime.load_cubin(entry, config)
        return entry


def _open(files: Files) -> "Entry":
    """The shared library spares a second of importing the DSL, which can do without one."""
    from ...cute_kernels import runtime

    if "kernel.so" in files:
        library = package_folder("cutlass") / os.fsdecode(files["runtime"])
        with contextlib.suppress(OSError, RuntimeError):  # the temporary folder may be `noexec`
            return runtime.open_library(files["kernel.so"], library)
    return runtime.open_object(files["kernel.o"])


@functools.cache
def _toolchain() -> tuple[object, ...]:
    versions = map(metadata.version, ("nvidia-cutlass-dsl", "apache-tvm-ffi"))
    return cache.source_hash("cute_kernels"), *versions, _cuda_major(), _host_cpu()


def _cuda_major() -> int | None:
    """The DSL has a build for each major version of CUDA, and uses the newest that can run."""
    builds = package_folder("cutlass").glob("_mlir/_mlir_libs/_cutlass_ir.cu*.so")
    majors = [int(path.suffixes[0].removeprefix(".cu")) for path in builds]
    with contextlib.suppress(OSError):
        driver = ctypes.c_int()
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver)) == 0:
            majors = [major for major in majors if major <= driver.value // 1000]
    return max(majors, default=None)


def _host_cpu() -> str:
    """The launch code is built for this CPU's instruction set, and a cache may be shared."""
    try:
        with open("/proc/cpuinfo") as info:
            return next(line for line in info if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return platform.node()
