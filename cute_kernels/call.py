"""One launch's addresses and integers, as typed tensors."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int64, cute

from .spec import ELEMENT_BYTES, GemmSpec, Geometry, Strides

DTYPES = {
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
    "tfloat32": cutlass.TFloat32,
}

VECTOR_BYTES = 16


def global_pointer(address: Int64, dtype: type[cutlass.Numeric], alignment: int) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=alignment)


def address_of(tensor: cute.Tensor, place: cute.Coord) -> cute.Pointer:
    """An element's address as one value, which the compiler will not work out anew for each use."""
    address = (tensor.iterator + tensor.layout(place)).toint()
    return global_pointer(address, tensor.element_type, tensor.element_type.width // 8)


@dataclass(frozen=True)
class Call:
    """The arguments of every kernel's `launch`. Tensors are (rows, cols, inner, outer)."""

    spec: cutlass.Constexpr[GemmSpec]
    geometry: Geometry
    a_address: Int64
    b_address: Int64
    out_address: Int64
    addend_address: Int64
    workspace_address: Int64
    flags_address: Int64
    alpha: Float32
    beta: Float32

    @property
    def a(self) -> cute.Tensor:
        spec, geometry = self.spec, self.geometry
        return self._operand(self.a_address, geometry.sizes.m, geometry.a, spec.a_k_major)

    @property
    def b(self) -> cute.Tensor:
        spec, geometry = self.spec, self.geometry
        return self._operand(self.b_address, geometry.sizes.n, geometry.b, spec.b_k_major)

    @property
    def out(self) -> cute.Tensor:
        spec, strides = self.spec, self.geometry.out
        if spec.tma_store:
            return _aligned(
                self.out_address, spec.out_dtype, self._shape, strides, spec.out_n_major
            )
        return _strided(self.out_address, spec.out_dtype, self._shape, strides)

    @property
    def addend(self) -> cute.Tensor | None:
        epilogue, strides = self.spec.epilogue, self.geometry.addend
        if epilogue.addend_dtype is None:
            return None
        strides = strides._replace(
            row=strides.row if epilogue.addend_along_m else 0,
            col=strides.col if epilogue.addend_along_n else 0,
        )
        if epilogue.addend_unit_stride is not None:
            strides = strides._replace(**{epilogue.addend_unit_stride: 1})
        return _strided(self.addend_address, epilogue.addend_dtype, self._shape, strides)

    @property
    def partials(self) -> cute.Tensor:
        """A parallel split's float32 products, one output after another along the outer batch."""
        geometry = self.geometry
        shape = (*self._shape[:3], geometry.sizes.outer * geometry.partition.share_workers)
        address, row_major = self.workspace_address, self.spec.out_n_major
        return _aligned(address, "float32", shape, geometry.partials, row_major)

    @property
    def _shape(self) -> cute.Shape:
        sizes = self.geometry.sizes
        return sizes.m, sizes.n, sizes.inner, sizes.outer

    def _operand(self, address: Int64, rows: int, strides: Strides, k_major: bool) -> cute.Tensor:
        # TMA takes no zero stride, so a broadcast mode becomes one entry with any legal stride.
        sizes = self.geometry.sizes
        pitch = strides.row if k_major else strides.col
        inner = cutlass.Int32(cutlass.select_(strides.inner == 0, 1, sizes.inner))
        outer = cutlass.Int32(cutlass.select_(strides.outer == 0, 1, sizes.outer))
        strides = strides._replace(
            inner=Int64(cutlass.select_(strides.inner == 0, pitch, strides.inner)),
            outer=Int64(cutlass.select_(strides.outer == 0, pitch, strides.outer)),
        )
        return _aligned(address, self.spec.dtype, (rows, sizes.k, inner, outer), strides, k_major)


def _strided(address: Int64, dtype: str, shape: cute.Shape, strides: Strides) -> cute.Tensor:
    pointer = global_pointer(address, DTYPES[dtype], ELEMENT_BYTES[dtype])
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=tuple(strides)))


def _aligned(
    address: Int64, dtype: str, shape: cute.Shape, strides: Strides, row_major: bool
) -> cute.Tensor:
    """A tensor that validation has found fit for TMA."""
    vector = VECTOR_BYTES // ELEMENT_BYTES[dtype]
    row, col, inner, outer = (cute.assume(stride, divby=vector) for stride in strides)
    stride = (row, 1, inner, outer) if row_major else (1, col, inner, outer)
    pointer = global_pointer(address, DTYPES[dtype], VECTOR_BYTES)
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=stride))
