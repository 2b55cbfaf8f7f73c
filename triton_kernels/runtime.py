"""Compiling, storing and launching a Triton kernel with an explicit specialisation.

Triton's own launcher specialises on argument values, and inspects them on every call. Stating the
signature instead bounds the number of compiles, needs no GPU, and halves the host time.
"""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from .config import ELEMENT_BYTES, Access, Strides
from .target import KernelConfig, Target

INTERPRETING = bool(triton.knobs.runtime.interpret)
POINTER_TYPES = {
    "float8_e4m3fn": "*fp8e4nv",
    "float8_e5m2": "*fp8e5",
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "float32": "*fp32",
    "int8": "*i8",
    "int32": "*i32",
    "uint8": "*u8",
    "uint32": "*u32",
}

Files = dict[str, bytes]
Launcher = Callable[..., None]  # (programs, stream, *arguments)


def _interpreted_range(*bounds: Any, **_hints: Any) -> range:
    # Triton 3.6's interpreter cannot use a run-time value as a bound under numpy 2.5.
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))


loop = _interpreted_range if INTERPRETING else tl.range


@dataclass
class Specialisation:
    """A kernel, and everything that the compiler is told about its parameters."""

    kernel: Any
    warps: int
    stages: int = 1
    contracts: bool = True  # the compiler may fuse a multiplication with an addition
    registers: int | None = None  # the most that a thread may use
    types: dict[str, str] = field(default_factory=dict)  # of the parameters that are not i32
    constants: dict[str, Any] = field(default_factory=dict)
    divisors: dict[str, int] = field(default_factory=dict)

    def add_pointer(self, name: str, dtype: str | None, alignment: int) -> None:
        """Without a dtype, the kernel sees None whatever it is passed."""
        if dtype is None:
            self.constants[name] = None
            return
        self.types[name] = POINTER_TYPES[dtype]
        self.divisors[name] = alignment

    def add_matrix(self, name: str, access: Access | None, extents: str, wide: bool) -> None:
        """The pointer `name`, its four strides, and the parameters that hold its two extents."""
        if access is None:
            self.constants |= {name: None} | {f"{name}_{axis}": 0 for axis in Strides._fields}
            return
        self.add_pointer(name, access.dtype, access.vector * ELEMENT_BYTES[access.dtype])
        for axis in Strides._fields:
            if axis == access.unit_stride:
                self.constants[f"{name}_{axis}"] = 1
            else:
                self.types[f"{name}_{axis}"] = "i64" if wide else "i32"
                self.divisors[f"{name}_{axis}"] = access.vector
        if access.whole_vectors:
            extent = extents[access.unit_stride == "col"]
            self.divisors[extent] = max(access.vector, self.divisors.get(extent, 1))

    def source(self, kind: type[ASTSource] = ASTSource) -> ASTSource:
        names = self.kernel.arg_names
        signature = {
            n: "constexpr" if n in self.constants else self.types.get(n, "i32") for n in names
        }
        hints = {
            (names.index(n),): [["tt.divisibility", d]] for n, d in self.divisors.items() if d > 1
        }
        return kind(self.kernel, signature, self.constants, hints)

    def trailing_constants(self) -> tuple[Any, ...]:
        """Values for the `tl.constexpr` parameters, which are upper-case and come last."""
        return tuple(self.constants[name] for name in self.kernel.arg_names if name.isupper())


def specialise(config: KernelConfig, target: Target) -> list[Specialisation]:
    """The kernels that a config runs, in order."""
    return list(import_module(f"{__package__}.{config.module}").specialise(config, target))


class _UncachedSource(ASTSource):
    """Never hits Triton's cache, which would hand back a damaged entry as it is."""

    def hash(self) -> str:
        return uuid.uuid4().hex


def build(specialisation: Specialisation, target: Target) -> Files:
    """Compile to the files that `load` needs, and the PTX."""
    options: dict[str, Any] = {
        "num_warps": specialisation.warps,
        "num_stages": specialisation.stages,
        "enable_fp_fusion": specialisation.contracts,
    }
    if target.platform == "cuda":
        options["arch"] = f"sm{target.instructions}"
        options["maxnreg"] = specialisation.registers
        options["launch_pdl"] = specialisation.constants.get("PDL", False)
    gpu = GPUTarget(target.platform, target.device, target.warp_size)
    compiled = triton.compile(specialisation.source(_UncachedSource), gpu, options)
    paths = [Path(path) for path in compiled.metadata_group.values()]
    kept = {".json", ".cubin", ".ptx", ".hsaco", ".amdgcn"}
    files = {path.name: path.read_bytes() for path in paths if path.suffix in kept}
    shutil.rmtree(paths[0].parent, ignore_errors=True)
    if target.platform == "cuda":
        _build_launcher(compiled)
    return files


def _build_launcher(compiled: CompiledKernel) -> None:
    """Leave the C modules that `load` needs in Triton's cache, which takes no call to CUDA.

    Where this fails, as on a machine with no driver, `load` builds them or says why it cannot.
    """
    from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

    with contextlib.suppress(Exception):
        CudaUtils()
        CudaLauncher(compiled.src, compiled.metadata)  # Triton 3.6 has one for each signature


def load(specialisation: Specialisation, files: Files) -> Launcher:
    """Load compiled files onto the current device."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name) for name in files}
        for name, path in paths.items():
            path.write_bytes(files[name])
        compiled = CompiledKernel(specialisation.source(), paths, uuid.uuid4().hex)
        run = compiled.run
    constants = specialisation.trailing_constants()

    def launch(programs: int, stream: int, *arguments: Any) -> None:
        handle, metadata = compiled.function, compiled.packed_metadata
        run(programs, 1, 1, stream, handle, metadata, None, None, None, *arguments, *constants)

    return launch


def interpret(specialisation: Specialisation) -> Launcher:
    """Run on host memory, in Triton's interpreter."""
    from triton.runtime.interpreter import TensorHandle

    def typed(name: str, value: Any) -> Any:
        if name in specialisation.constants:
            return specialisation.constants[name]
        kind = specialisation.types.get(name, "i32")
        storage = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}.get(kind, np.uint64)
        dtype = tl.str_to_ty(kind, None)
        return tl.tensor(TensorHandle(np.array([value], storage), dtype), dtype)

    def launch(programs: int, _stream: int, *arguments: Any) -> None:
        values = *arguments, *specialisation.trailing_constants()
        named = zip(specialisation.kernel.arg_names, values, strict=True)  # as a GPU's launcher is
        with np.errstate(all="ignore"):
            specialisation.kernel[(programs,)](*(typed(name, value) for name, value in named))

    return launch
