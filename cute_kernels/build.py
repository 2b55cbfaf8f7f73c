"""Compiling a kernel to an object file, and linking that. Neither needs a GPU."""

import importlib
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cutlass
import cutlass.memory
import cutlass.runtime
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from .call import Call
from .runtime import SYMBOL
from .spec import Geometry, KernelConfig, Partition, Sizes, Strides

OPTIONS = "--enable-tvm-ffi --keep-ptx --keep-cubin"
if not cutlass.__version__.startswith("4.8."):
    # No kernel takes the remainder of a negative number. Choosing silences a migration notice.
    OPTIONS += " --divmod-semantics=legacy"


@dataclass(frozen=True)
class Build:
    object_code: bytes
    ptx: str
    cubin: bytes


def build(config: KernelConfig, target: str) -> Build:
    """Compile `config` for a target such as "sm_90a"."""
    launch = importlib.import_module(f"{__package__}.{config.module}").launch
    spec = config.spec

    # Raw addresses spare the caller from making a view of each tensor on every call.
    @cute.jit
    def entry(
        geometry: Geometry, stream: CUstream, workspace: Int64, flags: Int64, *rest: Any
    ) -> None:
        call = Call(
            spec, geometry, workspace, flags, rest[: spec.addresses], rest[spec.addresses :]
        )
        if geometry.sizes.m >= 0:  # see `runtime.load_cubin`
            launch(config, call, stream)

    strides = Strides(*[Int64(0)] * len(Strides._fields))
    sizes = Sizes(*[Int32(0)] * len(Sizes._fields))
    partition = Partition(*[Int32(0)] * len(Partition._fields))
    geometry = Geometry(sizes, partition, strides, (strides,) * spec.addresses)
    numbers = *[Int64(0)] * (2 + spec.addresses), *[Float32(0)] * spec.epilogue.scalars
    stream = cute.runtime.make_fake_stream()
    with tempfile.TemporaryDirectory() as scratch:
        options = f"{OPTIONS} --gpu-arch {target} --dump-dir={scratch}"
        # Only the object file is used. Making an engine would also parse the user's command line,
        # and end a program that was given "-h".
        compiled = cute.compile(
            entry, geometry, stream, *numbers, options=options, no_jit_engine=True
        )
        path = Path(scratch, "kernel.o")
        compiled.export_to_c(object_file_path=str(path), function_name=SYMBOL)
        return Build(path.read_bytes(), compiled.__ptx__, compiled.__cubin__)


def link(object_code: bytes) -> bytes | None:
    """The shared library that `runtime.open_library` takes, or None without a C compiler."""
    libraries = cutlass.runtime.find_runtime_libraries(enable_tvm_ffi=True)
    with tempfile.TemporaryDirectory() as scratch:
        source, linked = Path(scratch, "kernel.o"), Path(scratch, "kernel.so")
        source.write_bytes(object_code)
        command = [os.environ.get("CC", "cc"), "-shared", "-Wl,-z,noexecstack", "-o", str(linked)]
        try:
            subprocess.run([*command, str(source), *libraries], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        return linked.read_bytes()


def runtime_library() -> Path:
    """The DSL's CUDA runtime, which a linked kernel calls."""
    (path,) = cutlass.runtime.find_runtime_libraries(enable_tvm_ffi=False)
    return Path(path).resolve()
