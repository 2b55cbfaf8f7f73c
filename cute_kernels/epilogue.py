"""The arithmetic between accumulator and output: all in float32, rounded once."""

import functools
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from .call import DTYPES, Call, address_of
from .predicated import load_if
from .spec import EpilogueSpec

Origin = tuple[Int32, Int32, Int32, Int32]  # an element's (row, column, inner, outer)


@dataclass(frozen=True)
class Epilogue:
    """Works on any thread's fragment, given the place of each value, so every kernel shares it."""

    spec: cutlass.Constexpr[EpilogueSpec]
    out_dtype: cutlass.Constexpr[str]
    alpha: Float32
    beta: Float32
    addend: cute.Tensor | None

    @staticmethod
    def create(call: Call) -> "Epilogue":
        return Epilogue(call.spec.epilogue, call.spec.out_dtype, call.alpha, call.beta, call.addend)

    @staticmethod
    def identity() -> "Epilogue":
        """For partial sums, which stay float32 and get their epilogue when they are reduced."""
        return Epilogue(EpilogueSpec(), "float32", Float32(1), Float32(0), None)

    def prefetch(self, origin: Origin, rows: int, cols: int, thread: Int32) -> None:
        """Bring a block's bias into L1, where `apply` will find it. One warpgroup calls this."""
        spec = self.spec
        if self.addend is None or (spec.addend_along_m and spec.addend_along_n):
            return
        row, col, inner, outer = origin
        # Two values per thread span the widest tile, and threads that share a line merge.
        row = cutlass.min(row + cutlass.min(2 * thread + 1, rows - 1), self.addend.shape[0] - 1)
        col = cutlass.min(col + cutlass.min(2 * thread + 1, cols - 1), self.addend.shape[1] - 1)
        address = address_of(self.addend, (row, col, inner, outer)).toint()
        cute.arch.inline_ptx("prefetch.global.L1 [{$r0}];", read_only_args=[address])

    def apply(self, sums: cute.Tensor, origin: Origin, offsets: cute.Tensor) -> cute.Tensor:
        """Finish `sums`, whose value `i` lies `offsets[i]` rows and columns from `origin`."""
        values = sums.load()
        if self.spec.scaled:
            values = values * self.alpha
        if self.addend is not None:
            values = values + self._gather_addend(origin, offsets).reshape(values.shape) * self.beta
        finished = cute.make_rmem_tensor(sums.shape, DTYPES[self.out_dtype])
        finished.store(values.to(finished.element_type))
        return finished

    def _gather_addend(self, origin: Origin, offsets: cute.Tensor) -> cute.TensorSSA:
        """The addend at each value's place. Places past the edge, never stored, are not read."""
        assert self.addend is not None
        spec, (rows, cols, *_), strides = self.spec, self.addend.shape, self.addend.stride
        # Only a thread's first place is a run-time value. The rest are constant steps from it.
        row, col = origin[0] + offsets[0][0], origin[1] + offsets[0][1]
        first = address_of(self.addend, (row, col, *origin[2:]))
        rows_left, cols_left = Int32(rows - row), Int32(cols - col)

        @functools.cache  # a bias has each value loaded once
        def load(down: int, across: int) -> Float32:
            inside = (rows_left > down) & (cols_left > across)
            return load_if(inside, first + (down * strides[0] + across * strides[1])).to(Float32)

        gathered = cute.make_rmem_tensor(cute.size(offsets), Float32)
        for i in range(cute.size(offsets)):
            down, across, *_ = *cute.flatten_to_tuple(offsets.layout(i)), 0
            gathered[i] = load(down * spec.addend_along_m, across * spec.addend_along_n)
        return gathered.load()
