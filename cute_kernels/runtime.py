"""Loading a compiled kernel, by either of the DSL's documented ways."""

import ctypes
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import tvm_ffi

from .spec import GemmSpec, Geometry, KernelConfig, Partition, Sizes, Strides

SYMBOL = "hybrid_gemm"

# (packed geometry, stream, workspace, flags, *addresses, *scalars)
Entry = Callable[..., None]


def open_library(shared_library: bytes, dsl_runtime: Path) -> Entry:
    """From `build.link`'s result, without importing the DSL."""
    ctypes.CDLL(str(dsl_runtime))  # the library asks for this by name alone
    with _as_file(shared_library, ".so") as path:
        entry: Entry = tvm_ffi.load_module(path)[SYMBOL]
    return entry


def open_object(object_code: bytes) -> Entry:
    """Through the DSL's own linker."""
    import cutlass.runtime

    with _as_file(object_code, ".o") as path:
        entry: Entry = cutlass.runtime.load_module(path, enable_tvm_ffi=True)[SYMBOL]
    return entry


def load_cubin(entry: Entry, config: KernelConfig) -> None:
    """An entry hands its cubin to the driver when first called. With M < 0 it does no more."""
    call_blank(entry, config.spec, m=-1)


def pack(geometry: Geometry) -> object:
    """Convert a geometry once, so that launches pass it as one handle."""
    return tvm_ffi.convert(geometry)


def call_blank(entry: Entry, spec: GemmSpec, m: int = 0, stream: int = 0, flags: int = 0) -> None:
    """With zeros for every other argument."""
    strides = Strides(0, 0, 0, 0)
    geometry = Geometry(Sizes(m, 0, 0, 0, 0), Partition(0, 0), strides, (strides,) * spec.addresses)
    entry(pack(geometry), stream, 0, flags, *[0] * spec.addresses, *[0.0] * spec.epilogue.scalars)


@contextmanager
def _as_file(data: bytes, suffix: str) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        file.write(data)
        file.flush()
        yield file.name
