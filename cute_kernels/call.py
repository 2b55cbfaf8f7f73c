"""One launch's addresses and integers, as typed tensors."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, cute

from .spec import ELEMENT_BYTES, SCALE_BLOCK, Extras, GemmSpec, Geometry, Strides, Term

DTYPES = {
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
    "tfloat32": cutlass.TFloat32,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "int8": cutlass.Int8,
    "int32": cutlass.Int32,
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
    extras: Extras | None

    @property
    def a(self) -> cute.Tensor:
        spec, geometry = self.spec, self.geometry
        return self._operand("m", self.a_address, geometry.sizes.m, geometry.a, spec.a_k_major)

    @property
    def b(self) -> cute.Tensor:
        spec, geometry = self.spec, self.geometry
        return self._operand("n", self.b_address, geometry.sizes.n, geometry.b, spec.b_k_major)

    @property
    def outputs(self) -> list[cute.Tensor]:
        """The result, and then its slopes by each half of the product, if they are saved."""
        spec, geometry = self.spec, self.geometry
        places = [(self.out_address, geometry.out)]
        if spec.epilogue.saves_slopes:
            assert self.extras is not None
            addresses = self._halves(self.extras.slopes, spec.out_dtype, geometry.slopes)
            places += ((address, geometry.slopes) for address in addresses)
        return [_strided(at, spec.out_dtype, self._shape, s) for at, s in places]

    @property
    def aligned_outputs(self) -> list[cute.Tensor]:
        """The same for TMA. A ragged output's batch stride is 0."""
        spec = self.spec
        kind = _broadcasting if spec.has_ragged_output else _aligned
        return [
            kind(
                out.iterator.toint(),
                spec.out_dtype,
                out.shape,
                Strides(*out.stride),
                spec.out_n_major,
            )
            for out in self.outputs
        ]

    def aligned_term(self, index: int) -> cute.Tensor:
        """One of `terms` that suits TMA."""
        term, dtype = self.terms[index], self.spec.terms[index].dtype
        return _broadcasting(term.iterator.toint(), dtype, term.shape, Strides(*term.stride), True)

    @property
    def terms(self) -> list[cute.Tensor]:
        """The tensor of each of the spec's terms, repeated to the output's shape."""
        epilogue, geometry, extras = self.spec.epilogue, self.geometry, self.extras
        places: list[tuple[Int64, Strides]] = []
        if epilogue.factors and extras:
            of_b = geometry.scale_b._replace(col=geometry.scale_b.row)
            places += (extras.scale_a, geometry.scale_a), (extras.scale_b, of_b)
        if epilogue.addend:
            halves = self._halves(self.addend_address, epilogue.addend.dtype, geometry.addend)
            places += ((address, geometry.addend) for address in halves)
        if epilogue.residual and extras:
            places.append((extras.residual, geometry.residual))
        return [self._term(t, *place) for t, place in zip(self.spec.terms, places, strict=True)]

    @property
    def block_scales(self) -> tuple[cute.Tensor, ...] | None:
        """A's and B's, with a row for each row or block of rows, and a column for each of K's."""
        if (sharing := self.spec.block_scales) is None or self.extras is None:
            return None
        geometry, (m, n, k, *batch) = self.geometry, self.geometry.sizes
        return tuple(
            _strided(at, "float32", (*cute.ceil_div((rows, k), (share, SCALE_BLOCK)), *batch), s)
            for at, rows, share, s in (
                (self.extras.scale_a, m, sharing.a_rows, geometry.scale_a),
                (self.extras.scale_b, n, sharing.b_rows, geometry.scale_b),
            )
        )

    @property
    def offsets(self) -> cute.Pointer:
        """Where each group ends, as the user gave it."""
        assert self.extras is not None
        return global_pointer(self.extras.offsets, Int32, ELEMENT_BYTES["int32"])

    @property
    def row_sums(self) -> cute.Tensor | None:
        """(row, inner, outer, slice), with a row's slices side by side."""
        if self.spec.reduction is None or self.extras is None:
            return None
        (m, _, _, inner, outer), slices = self.geometry.sizes, self.geometry.partition.slices
        slices = Int32(1) if self.spec.split == "cluster" else slices  # a cluster adds its own up
        matrix = Int64(m) * Int64(slices)
        strides = Strides(Int64(slices), matrix, matrix * Int64(inner), 1)
        return _strided(self.extras.row_sums, "float32", (m, inner, outer, slices), strides)

    @property
    def partials(self) -> cute.Tensor:
        """A parallel split's products, one output after another along the outer batch."""
        geometry = self.geometry
        shape = (*self._shape[:3], geometry.sizes.outer * geometry.partition.slices)
        address, row_major = self.workspace_address, self.spec.out_n_major
        return _aligned(address, self.spec.acc_dtype, shape, geometry.partials, row_major)

    @property
    def _shape(self) -> cute.Shape:
        """The output's."""
        (m, n, _, inner, outer), gated = self.geometry.sizes, self.spec.gated
        return m // 2 if gated == "m" else m, n // 2 if gated == "n" else n, inner, outer

    def _halves(self, address: Int64, dtype: str, strides: Strides) -> list[Int64]:
        """Where a matrix of the product's shape starts and, if gated, where its up half does."""
        if self.spec.gated is None:
            return [address]
        mode = "mn".index(self.spec.gated)
        return [address, address + Int64(self._shape[mode]) * strides[mode] * ELEMENT_BYTES[dtype]]

    def _term(self, term: Term, address: Int64, strides: Strides) -> cute.Tensor:
        strides = strides._replace(
            row=strides.row if term.along_m else 0, col=strides.col if term.along_n else 0
        )
        if term.unit_stride is not None:
            strides = strides._replace(**{term.unit_stride: 1})
        return _strided(address, term.dtype, self._shape, strides)

    def _operand(
        self, mode: str, address: Int64, rows: int, strides: Strides, k_major: bool
    ) -> cute.Tensor:
        sizes, dtype = self.geometry.sizes, self.spec.dtype if mode == "m" else self.spec.b_dtype
        pitch = strides.row if k_major else strides.col
        if self.spec.gated == mode:
            # A weight has no batches, so its halves take their place, and are clipped apart.
            strides = strides._replace(inner=Int64(rows // 2) * pitch, outer=pitch)
            shape = rows // 2, sizes.k, Int32(2), Int32(1)
            return _aligned(address, dtype, shape, strides, k_major)
        return _broadcasting(address, dtype, (rows, *sizes[2:]), strides, k_major)


def _broadcasting(
    address: Int64, dtype: str, shape: cute.Shape, strides: Strides, row_major: bool
) -> cute.Tensor:
    """TMA takes no zero stride, so a broadcast batch becomes one entry with any legal stride."""
    pitch = strides.row if row_major else strides.col
    batch = [
        Int32(cutlass.select_(s == 0, 1, n)) for s, n in zip(strides[2:], shape[2:], strict=True)
    ]
    inner, outer = (Int64(cutlass.select_(s == 0, pitch, s)) for s in strides[2:])
    strides = strides._replace(inner=inner, outer=outer)
    return _aligned(address, dtype, (*shape[:2], *batch), strides, row_major)


def _strided(address: Int64, dtype: str, shape: cute.Shape, strides: Strides) -> cute.Tensor:
    pointer = global_pointer(address, DTYPES[dtype], ELEMENT_BYTES[dtype])
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=tuple(strides)))


def _aligned(
    address: Int64, dtype: str, shape: cute.Shape, strides: Strides, row_major: bool
) -> cute.Tensor:
    """A tensor that validation has found fit for TMA."""
    vector = VECTOR_BYTES // ELEMENT_BYTES[dtype]
    others = strides.row if row_major else strides.col, strides.inner, strides.outer
    pitch, inner, outer = (cute.assume(stride, divby=vector) for stride in others)
    stride = (pitch, 1, inner, outer) if row_major else (1, pitch, inner, outer)
    pointer = global_pointer(address, DTYPES[dtype], VECTOR_BYTES)
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=stride))
