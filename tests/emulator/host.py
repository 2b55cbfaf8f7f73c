"""A kernel's own launch code, linked to `runtime.c` in place of CUDA."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tvm_ffi

from hybrid.cute_kernels.runtime import SYMBOL

from .machine import Launch
from .parser import parse
from .program import Program
from .scheduler import run_launch

RUNTIME = Path(__file__).with_name("runtime.c")
CLUSTER_DIMENSION = 4  # cudaLaunchAttributeClusterDimension
PARAMETER_ALIGNMENT = 64  # a tensor map's


class LaunchAttribute(ctypes.Structure):
    _fields_ = ("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16)


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(LaunchConfig), ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p)
)


class EmulatedEntry:
    """Stands in for what `build.load` returns. A call returns when its kernels have finished."""

    def __init__(self, object_code: bytes, ptx: str):
        self.programs = {name: Program(kernel) for name, kernel in parse(ptx).items()}
        self.launches: list[tuple[Program, Launch]] = []
        self.on_launch = OnLaunch(self._record)
        with tempfile.TemporaryDirectory() as folder:
            code, library = Path(folder, "kernel.o"), f"{folder}/kernel.so"
            code.write_bytes(object_code)
            flags = "-shared", "-fPIC", "-Wl,-Bsymbolic,-z,noexecstack"
            subprocess.run(["cc", *flags, code, RUNTIME, "-o", library], check=True)
            self.module = tvm_ffi.load_module(library)
            hook = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch")
        hook.value = ctypes.cast(self.on_launch, ctypes.c_void_p).value

    def __call__(self, *arguments: object) -> None:
        # An exception cannot pass through the launch code, so the kernels run after it.
        self.launches = []
        self.module[SYMBOL](*arguments)
        assert self.launches, "the launch code started no kernel"
        for program, launch in self.launches:
            run_launch(program, launch)

    def _record(self, pointer, name: bytes, values) -> None:
        program = self.programs[name.decode()]
        self.launches.append((program, launch_of(pointer.contents, program, values)))


def launch_of(config, program: Program, values) -> Launch:
    """As CUDA does, it takes the number and the sizes of the parameters from the kernel."""
    cluster = 1, 1, 1
    for attribute in config.attributes[: config.attribute_count]:
        if attribute.id == CLUSTER_DIMENSION:
            cluster = tuple(attribute.value[:3])
    sizes = program.kernel.parameters
    parameters = {name: _copy(values[i], sizes[name]) for i, name in enumerate(sizes)}
    return Launch(tuple(config.grid), tuple(config.block), cluster, config.shared_bytes, parameters)


def _copy(address: int, size: int) -> np.ndarray:
    buffer = np.empty(size + PARAMETER_ALIGNMENT, np.uint8)
    aligned = buffer[-buffer.ctypes.data % PARAMETER_ALIGNMENT :][:size]
    ctypes.memmove(aligned.ctypes.data, address, size)
    return aligned
