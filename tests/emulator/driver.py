"""Triton's own loader and launcher, linked to `driver.c` in place of CUDA."""

import ctypes
import os
import subprocess
import traceback
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem.arch import ARCHS

from .host import LaunchAttribute, launch_of
from .parser import parse
from .program import Program
from .scheduler import run_launch

DRIVER = Path(__file__).with_name("driver.c")
SUCCESS, LAUNCH_FAILED = 0, 719
LAUNCHED: ContextVar[list[str]] = ContextVar("launched")


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


OnLaunch = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


class EmulatedDriver:
    """Makes the CPU a GPU for Triton, for the rest of a process that does not interpret.

    A launch returns when its kernel has finished.
    """

    def __init__(self, folder: Path, sm_count: int, name: str = "sm_90"):
        self.kernels: dict[int, tuple[str, Program]] = {}  # by handle
        self.on_launch = OnLaunch(self._launch)

        library = folder / "libcuda.so.1"
        flags = "-shared", "-fPIC", f"-Wl,-soname,{library.name}"
        subprocess.run(["cc", *flags, DRIVER, "-o", library], check=True)
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "on_launch")
        hook.value = ctypes.cast(self.on_launch, ctypes.c_void_p).value
        os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder))

        arch = replace(ARCHS[name], sm_count=sm_count)
        Request.arch = lambda _: arch
        torch.cuda.current_device = lambda: 0
        torch.cuda.get_device_capability = lambda _: divmod(arch.capability, 10)
        triton.runtime.driver.set_active(CudaDriver())
        triton.knobs.runtime.kernel_load_end_hook.add(self._decode)

    def record(self) -> list[str]:
        """A list that gains the name of each kernel that this thread launches from now on."""
        LAUNCHED.set(names := [])
        return names

    def _decode(self, _module, handle, name, paths, _hash) -> None:
        ptx = Path(paths[f"{name}.ptx"]).read_text()
        self.kernels[handle] = name, Program(parse(ptx)[name])

    def _launch(self, config, handle, values) -> int:
        try:
            name, program = self.kernels[handle]
            LAUNCHED.get([]).append(name)
            assert not config.contents.stream, "CPU tensors have only the default stream"
            run_launch(program, launch_of(config.contents, program, values))
        except Exception:  # which cannot pass through the launcher
            traceback.print_exc()
            return LAUNCH_FAILED
        return SUCCESS
