"""Reading an addend or a residual at the places of a thread's accumulators."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from .call import address_of
from .predicated import load_if
from .spec import ELEMENT_BYTES, WARPGROUP_THREADS, Term

CACHE_LINE_BYTES = 128

Origin = tuple[Int32, Int32, Int32, Int32]  # an element's (row, column, inner, outer)


@dataclass(frozen=True)
class TermReader:
    spec: cutlass.Constexpr[Term]
    tensor: cute.Tensor

    def prefetch(self, origin: Origin, rows: int, cols: int, thread: Int32) -> None:
        """Bring a block closer: a vector into L1, a matrix into L2. One warpgroup calls this."""
        if self.spec.is_vector:
            # Two values per thread span the widest tile, and threads that share a line merge.
            self._prefetch("L1", origin, 2 * thread + 1, 2 * thread + 1, rows, cols)
        elif self.spec.unit_stride is not None:
            by_rows, run = self.spec.unit_stride == "col", CACHE_LINE_BYTES // self._element_bytes
            lines, length = (rows, cols) if by_rows else (cols, rows)
            for first in range(0, lines, WARPGROUP_THREADS):
                for along in range(0, length, run):
                    down, across = (first + thread, along) if by_rows else (along, first + thread)
                    self._prefetch("L2", origin, down, across, rows, cols)

    def gather(self, origin: Origin, offsets: cute.Tensor) -> cute.TensorSSA:
        """The term at each value's place. Places past the edge, never stored, are not read."""
        spec, (rows, cols, *_), strides = self.spec, self.tensor.shape, self.tensor.stride
        # Only a thread's first place is a run-time value. The rest are constant steps from it.
        row, col = origin[0] + offsets[0][0], origin[1] + offsets[0][1]
        address = address_of(self.tensor, (row, col, *origin[2:]))
        rows_left, cols_left = Int32(rows - row), Int32(cols - col)
        steps = [_constant_step(offsets, i) for i in range(cute.size(offsets))]
        steps = [(down * spec.along_m, across * spec.along_n) for down, across in steps]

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

    @property
    def _element_bytes(self) -> int:
        return ELEMENT_BYTES[self.spec.dtype]

    def _prefetch(
        self, cache: str, origin: Origin, down: Int32, across: Int32, rows: int, cols: int
    ) -> None:
        row, col, inner, outer = origin
        row = cutlass.min(row + cutlass.min(down, rows - 1), self.tensor.shape[0] - 1)
        col = cutlass.min(col + cutlass.min(across, cols - 1), self.tensor.shape[1] - 1)
        address = address_of(self.tensor, (row, col, inner, outer)).toint()
        cute.arch.inline_ptx(f"prefetch.global.{cache} [{{$r0}}];", read_only_args=[address])


def _constant_step(offsets: cute.Tensor, index: int) -> tuple[int, int]:
    """Rows and columns from a thread's first value. A layout leaves out trailing zeros."""
    step = [*cute.flatten_to_tuple(offsets.layout(index)), 0]
    return step[0], step[1]
