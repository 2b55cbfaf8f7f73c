"""Compiling, storing and launching a Triton kernel with an explicit specialisation.

Triton's own launcher specialises on argument values, and inspects them on every call. Stating the
signature instead bounds the number of compiles, needs no GPU, and halves the host time.
"""

import contextlib
import functools
import shutil
import tempfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from .config import ELEMENT_BYTES, Access, Strides
from .target import KernelConfig, Target

INTERPRETING = bool(triton.knobs.runtime.interpret)
KEPT_DESCRIPTORS = 128  # for each operand of a plan, which may serve every layer of a model
POINTER_TYPES = {
    "float8_e4m3fn": "*fp8e4nv",
    "float8_e5m2": "*fp8e5",
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "float32": "*fp32",
    "int8": "*i8",
    "int32": "*i32",
    "int64": "*i64",
    "uint8": "*u8",
    "bool": "*u8",
    "uint32": "*u32",
}

Files = dict[str, bytes]
Launcher = Callable[..., None]  # (programs, stream, *arguments)
Key = str | tuple[Any, ...]  # a parameter's name, and then the indices of a place in a tuple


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
    lengths: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of tuples, at each depth
    types: dict[Key, str] = field(default_factory=dict)  # of the parameters that are not i32
    constants: dict[Key, Any] = field(default_factory=dict)
    divisors: dict[Key, int] = field(default_factory=dict)

    def add_pointer(self, key: Key, dtype: str | None, alignment: int) -> None:
        """Without a dtype, the kernel sees None whatever it is passed."""
        if dtype is None:
            self.constants[key] = None
            return
        self.types[key] = POINTER_TYPES[dtype]
        self.divisors[key] = alignment

    def add_descriptor(self, name: str, dtype: str, box: Sequence[int]) -> None:
        self.types[name] = f"tensordesc<{POINTER_TYPES[dtype][1:]}{list(box)}>"

    def add_matrix(self, name: str, access: Access, extents: str, wide: bool) -> None:
        """The pointer `name`, its four strides, and the parameters that hold its two extents."""
        self._describe(name, [f"{name}_{axis}" for axis in Strides._fields], access, extents, wide)

    def add_slots(self, slots: Sequence[tuple[Access, str] | None], wide: bool) -> None:
        """The tuples `addresses` and `strides`, from each matrix's access and extents."""
        axes = range(len(Strides._fields))
        self.lengths |= {"addresses": (len(slots),), "strides": (len(slots), len(axes))}
        for index, slot in enumerate(slots):
            strides: list[Key] = [("strides", index, axis) for axis in axes]
            if slot is None:  # this kernel does not use it
                self.constants |= dict.fromkeys([("addresses", index), *strides], 0)
            else:
                self._describe(("addresses", index), strides, *slot, wide)

    def _describe(
        self, pointer: Key, strides: Sequence[Key], access: Access, extents: str, wide: bool
    ) -> None:
        self.add_pointer(pointer, access.dtype, access.vector * ELEMENT_BYTES[access.dtype])
        repeats = {"row": "m" not in access.along, "col": "n" not in access.along}
        for key, axis in zip(strides, Strides._fields, strict=True):
            if repeats.get(axis) or axis == access.unit_stride:
                self.constants[key] = int(not repeats[axis])
            else:
                self.types[key], self.divisors[key] = "i64" if wide else "i32", access.vector
        if access.whole_vectors:
            extent = extents[access.unit_stride == "col"]
            self.divisors[extent] = max(access.vector, self.divisors.get(extent, 1))

    def each(self, name: str, leaf: Callable[[Key, Any], Any], value: Any = None) -> Any:
        """A parameter, with `leaf` of each of its places and of what `value` holds there."""

        def nested(key: tuple[Any, ...], lengths: tuple[int, ...], value: Any) -> Any:
            if not lengths:
                return leaf(key if len(key) > 1 else name, value)
            values = [None] * lengths[0] if value is None else value
            places = zip(range(lengths[0]), values, strict=True)
            return tuple(nested((*key, i), lengths[1:], x) for i, x in places)

        return nested((name,), self.lengths.get(name, ()), value)

    def source(self, kind: type[ASTSource] = ASTSource) -> ASTSource:
        names = self.kernel.arg_names

        def type_of(key: Key, _value: None) -> str:
            return "constexpr" if key in self.constants else self.types.get(key, "i32")

        def path(key: Key) -> tuple[int, ...]:
            name, *indices = (key,) if isinstance(key, str) else key
            return names.index(name), *indices

        signature = {name: self.each(name, type_of) for name in names}
        constants = {path(key): _with_typed_members(value) for key, value in self.constants.items()}
        hints = {path(key): [["tt.divisibility", d]] for key, d in self.divisors.items() if d > 1}
        return kind(self.kernel, signature, constants, hints)

    def trailing_constants(self) -> tuple[Any, ...]:
        """Values for the `tl.constexpr` parameters, which are upper-case and come last."""
        return tuple(self.constants[name] for name in self.kernel.arg_names if name.isupper())


@dataclass(frozen=True)
class _Base:
    """What a tensor descriptor asks of a tensor."""

    address: int
    pointer_type: str

    @property
    def dtype(self) -> tl.dtype:
        return tl.str_to_ty(self.pointer_type, None).element_ty

    def data_ptr(self) -> int:
        return self.address


def describer(
    dtype: str, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> Callable[[int], TensorDescriptor]:
    """From an address to its descriptor. Making one is slow, and torch's addresses recur."""
    layout = list(shape), list(strides), list(box)
    return functools.lru_cache(KEPT_DESCRIPTORS)(
        lambda address: TensorDescriptor(_Base(address, POINTER_TYPES[dtype]), *layout)
    )


def _with_typed_members(value: Any) -> Any:
    """Triton 3.6 cannot take a tuple out of a tuple unless each of its members has a type."""
    if not isinstance(value, tuple):
        return value
    return tuple(tl.constexpr(_with_typed_members(x)) for x in value)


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
    from triton.runtime.interpreter import TensorHandle, interpreter_semantic

    def scalar(value: Any, kind: str) -> tl.tensor:
        storage = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}.get(kind, np.uint64)
        dtype = tl.str_to_ty(kind, None)
        return tl.tensor(TensorHandle(np.array([value], storage), dtype), dtype)

    def descriptor(given: TensorDescriptor) -> tl.tensor_descriptor:
        base = scalar(given.base.address, given.base.pointer_type)
        box = list(map(tl.constexpr, given.block_shape))
        return interpreter_semantic.make_tensor_descriptor(base, given.shape, given.strides, box)

    def typed(key: Key, value: Any) -> Any:
        if key in specialisation.constants:
            return specialisation.constants[key]
        if isinstance(value, TensorDescriptor):
            return descriptor(value)
        return scalar(value, specialisation.types.get(key, "i32"))

    def launch(programs: int, _stream: int, *arguments: Any) -> None:
        values = *arguments, *specialisation.trailing_constants()
        named = zip(specialisation.kernel.arg_names, values, strict=True)  # as a GPU's launcher is
        with np.errstate(all="ignore"):
            specialisation.kernel[(programs,)](
                *(specialisation.each(x, typed, y) for x, y in named)
            )

    return launch
