"""Reading an addend, a residual or a scale at the places of a thread's accumulators."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from .call import address_of
from .predicated import load_if
from .spec import ELEMENT_BYTES, WARPGROUP_THREADS, Term

FETCH_BYTES = {"L1": 32, "L2": 64}  # what one prefetch is sure to bring

Origin = tuple[Int32, Int32, Int32, Int32]  # an element's (row, column, inner, outer)


@dataclass(frozen=True)
class TermReader:
    spec: cutlass.Constexpr[Term]
    tensor: cute.Tensor

    def prefetch(self, cache: str, origin: Origin, rows: int, cols: int, thread: Int32) -> None:
        """Bring a block into "L1" or "L2". One warpgroup calls this."""
        if self.spec.is_vector:
            # Two values per thread span the widest tile, and threads that share a line merge.
            self._prefetch(cache, origin, 2 * thread + 1, 2 * thread + 1, rows, cols)
        elif self.spec.unit_stride is not None:
            by_rows, run = self.spec.unit_stride == "col", FETCH_BYTES[cache] // self._element_bytes
            lines, length = (rows, cols) if by_rows else (cols, rows)
            runs = -(-length // run)
            for first in range(0, lines * runs, WARPGROUP_THREADS):
                line, along = (first + thread) // runs, (first + thread) % runs * run
                down, across = (line, along) if by_rows else (along, line)
                self._prefetch(cache, origin, down, across, rows, cols)

    def gather(self, origin: Origin, offsets: cute.Tensor) -> cute.TensorSSA:
        """The term at each value's place. Places past the edge, never stored, are not read."""
        spec, (rows, cols, *_), strides = self.spec, self.tensor.shape, self.tensor.stride
        # Only a thread's first place is a run-time value. The rest are constant steps from it.
        row, col = origin[0] + offsets[0][0], origin[1] + offsets[0][1]
        address = address_of(self.tensor, (row, col, *origin[2:]))
        rows_left, cols_left = Int32(rows - row), Int32(cols - col)
        steps = [(d * spec.along_m, a * spec.along_n) for d, a in constant_steps(offsets)]

        # A bias has each value loaded once. Walking from place to place needs few multiples of
        # the strides, each of which would take two registers.
        loaded, last = {}, (0, 0)
        for down, across in sorted(set(steps)):
            if (down, across) in loaded:
                continue
            address += (down - last[0]) * strides[0] + (across - last[1]) * strides[1]
            last = down, across
            count = 2 if spec.in_pairs and (down, across + 1) in steps else 1
            values = load_if((rows_left > down) & (cols_left > across), address, count)
            loaded |= {(down, across + i): value.to(Float32) for i, value in enumerate(values)}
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


def constant_steps(places: cute.Tensor) -> list[tuple[int, int]]:
    """Rows and columns from a thread's first value to each. A layout leaves out trailing zeros."""
    steps = ([*cute.flatten_to_tuple(places.layout(i)), 0] for i in range(cute.size(places)))
    return [(down, across) for down, across, *_ in steps]
