"""One launch's addresses and integers, as typed tensors."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, cute

from .spec import (
    ELEMENT_BYTES,
    FP4,
    SCALE_BLOCK,
    SCALE_TILE_BLOCKS,
    SCALE_TILE_ROWS,
    SCALE_TILE_WORDS,
    GemmSpec,
    Geometry,
    Store,
    Strides,
    Term,
)

DTYPES = {
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
    "tfloat32": cutlass.TFloat32,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "float8_e8m0fnu": cutlass.Float8E8M0FNU,
    FP4: cutlass.Uint8,
    "int8": cutlass.Int8,
    "int32": cutlass.Int32,
    "int64": cutlass.Int64,
    "bool": cutlass.Uint8,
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
    workspace_address: Int64
    flags_address: Int64
    addresses: tuple[Int64, ...]  # in the order that `GemmSpec.first_input` describes
    scalars: tuple[Float32, ...]

    @property
    def a(self) -> cute.Tensor:
        return self._operand("m", self.geometry.sizes.m, self.spec.a_k_major)

    @property
    def b(self) -> cute.Tensor:
        return self._operand("n", self.geometry.sizes.n, self.spec.b_k_major)

    def output(self, store: Store) -> cute.Tensor:
        """It has the results' shape. A reduction's strides count runs along its axis."""
        slot, dtype = self.spec.first_output + store.output, store.dtype or self.spec.out_dtype
        address, strides = self._half(slot, dtype, store.half)
        return _strided(address, dtype, self._shape, strides)

    def aligned_output(self, store: Store) -> cute.Tensor:
        """The same for TMA. A ragged output's batch stride is 0."""
        spec = self.spec
        address, strides = self._half(spec.first_output + store.output, spec.out_dtype, store.half)
        kind = _broadcasting if spec.has_ragged_output else _aligned
        return kind(address, spec.out_dtype, self._shape, strides, spec.out_n_major)

    def term(self, term: Term) -> cute.Tensor:
        """Repeated to the results' shape."""
        address, strides = self._half(self.spec.first_input + term.input, term.dtype, term.half)
        strides = strides._replace(
            row=strides.row if term.along_m else 0, col=strides.col if term.along_n else 0
        )
        if term.unit_stride is not None:
            strides = strides._replace(**{term.unit_stride: 1})
        return _strided(address, term.dtype, self._shape, strides)

    def aligned_term(self, term: Term) -> cute.Tensor:
        """The same for one that suits TMA."""
        address, strides = self._half(self.spec.first_input + term.input, term.dtype, term.half)
        return _broadcasting(address, term.dtype, self._shape, strides, True)

    @property
    def block_scales(self) -> tuple[cute.Tensor, ...] | None:
        """A's and B's, with a row for each row or block of rows, and a column for each of K's."""
        if (sharing := self.spec.block_scales) is None:
            return None
        m, n, k, *batch = self.geometry.sizes
        return tuple(
            _strided(
                self.addresses[slot],
                "float32",
                (*cute.ceil_div((rows, k), (share, SCALE_BLOCK)), *batch),
                self._strides(slot),
            )
            for slot, rows, share in ((2, m, sharing.a_rows), (3, n, sharing.b_rows))
        )

    @property
    def weight_scales(self) -> cute.Tensor | None:
        """With a row for each of A's, and a column for each group of K."""
        if (weight := self.spec.weight) is None:
            return None
        sizes = self.geometry.sizes
        groups = cute.ceil_div(sizes.k, weight.group) if weight.group else Int32(1)
        return self._by_halves(2, "m", weight.scale_dtype, (sizes.m, groups), False)

    def microscales(self, mode: str) -> cute.Tensor:
        """A's, for mode "m", or B's: a row of words for each row of tiles.

        A gated operand's up starts a row of tiles, and so does each group, which may take one more.
        """
        spec, sizes, slot = self.spec, self.geometry.sizes, 2 + "mn".index(mode)
        assert spec.microscales is not None
        halves, spare = 1 + (spec.gated == mode), sizes.inner if spec.ragged == mode else 0
        rows = halves * cute.ceil_div(getattr(sizes, mode), halves * SCALE_TILE_ROWS) + spare
        tiles = cute.ceil_div(sizes.k, SCALE_TILE_BLOCKS * spec.microscales.block)
        strides = Strides(*(stride // ELEMENT_BYTES["int64"] for stride in self._strides(slot)))
        shape = rows, tiles * SCALE_TILE_WORDS, sizes.inner, sizes.outer
        return _broadcasting(self.addresses[slot], "int64", shape, strides, True)

    @property
    def offsets(self) -> cute.Pointer:
        """Where each group ends, as the user gave it."""
        return global_pointer(
            self.addresses[self.spec.first_output - 1], Int32, ELEMENT_BYTES["int32"]
        )

    @property
    def row_index(self) -> cute.Pointer:
        """Which row of the gathered operand each place along the ragged mode reads."""
        return global_pointer(
            self.addresses[self.spec.first_output - 2], Int64, ELEMENT_BYTES["int64"]
        )

    @property
    def row_sums(self) -> cute.Tensor | None:
        """(row, inner, outer, slice), with a row's slices side by side."""
        if self.spec.row_sums is None:
            return None
        (m, _, _, inner, outer), slices = self.geometry.sizes, self.geometry.partition.slices
        slices = Int32(1) if self.spec.split == "cluster" else slices  # a cluster adds its own up
        matrix = Int64(m) * Int64(slices)
        strides = Strides(Int64(slices), matrix, matrix * Int64(inner), 1)
        return _strided(self.addresses[-1], "float32", (m, inner, outer, slices), strides)

    @property
    def partials(self) -> cute.Tensor:
        """A parallel split's products, one output after another along the outer batch."""
        geometry = self.geometry
        shape = (*self._shape[:3], geometry.sizes.outer * geometry.partition.slices)
        address, row_major = self.workspace_address, self.spec.out_n_major
        return _aligned(address, self.spec.sum_dtype, shape, geometry.partials, row_major)

    @property
    def _shape(self) -> cute.Shape:
        """The results'."""
        (m, n, _, inner, outer), gated = self.geometry.sizes, self.spec.gated
        return m // 2 if gated == "m" else m, n // 2 if gated == "n" else n, inner, outer

    def _strides(self, slot: int) -> Strides:
        return Strides(*self.geometry.strides[slot])

    def _half(self, slot: int, dtype: str, half: int) -> tuple[Int64, Strides]:
        """Where a matrix starts, or the up half of one that is as wide as a gated product."""
        address, strides = self.addresses[slot], self._strides(slot)
        if half:
            mode = 0 if self.spec.gated == "m" else 1
            address += Int64(self._shape[mode]) * strides[mode] * ELEMENT_BYTES[dtype]
        return address, strides

    def _operand(self, mode: str, rows: int, k_major: bool) -> cute.Tensor:
        sizes, dtype = self.geometry.sizes, self.spec.dtype if mode == "m" else self.spec.b_dtype
        k = sizes.k // self.spec.packing
        if self.spec.weight and mode == "m":
            runs = cute.ceil_div(sizes.k, 8 * VECTOR_BYTES // self.spec.weight.bits)
            dtype, k = "int32", runs * (VECTOR_BYTES // ELEMENT_BYTES["int32"])
        return self._by_halves("mn".index(mode), mode, dtype, (rows, k), k_major)

    def _by_halves(
        self, slot: int, mode: str, dtype: str, extents: tuple[Int32, Int32], row_major: bool
    ) -> cute.Tensor:
        """For TMA, a matrix whose rows are those of an operand, which may be gated."""
        (rows, cols), sizes = extents, self.geometry.sizes
        address, strides = self.addresses[slot], self._strides(slot)
        if self.spec.gated != mode:
            return _broadcasting(address, dtype, (rows, cols, *sizes[3:]), strides, row_major)
        # The halves become the inner batch, so that each is clipped apart, and that the outer.
        strides = strides._replace(inner=Int64(rows // 2) * strides.row, outer=strides.inner)
        shape = rows // 2, cols, Int32(2), sizes.inner
        return _broadcasting(address, dtype, shape, strides, row_major)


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
