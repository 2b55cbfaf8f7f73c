"""The arithmetic between accumulator and output: all in float32, rounded once."""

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
        address = address_of(self.addend, (row, col, *origin[2:]))
        rows_left, cols_left = Int32(rows - row), Int32(cols - col)
        steps = [_constant_step(offsets, i) for i in range(cute.size(offsets))]
        steps = [(d * spec.addend_along_m, a * spec.addend_along_n) for d, a in steps]

        # A bias has each value loaded once. Walking from place to place needs few multiples of
        # the strides, each of which would take two registers.
        loaded, last = {}, (0, 0)
        for down, across in sorted(set(steps)):
            address += (down - last[0]) * strides[0] + (across - last[1]) * strides[1]
            last = down, across
            loaded[last] = load_if((rows_left > down) & (cols_left > across), address).to(Float32)
        gathered = cute.make_rmem_tensor(len(steps), Float32)
        for i, step in enumerate(steps):
            gathered[i] = loaded[step]
        return gathered.load()


def _constant_step(offsets: cute.Tensor, index: int) -> tuple[int, int]:
    """Rows and columns from a thread's first value. A layout leaves out trailing zeros."""
    step = [*cute.flatten_to_tuple(offsets.layout(index)), 0]
    return step[0], step[1]
