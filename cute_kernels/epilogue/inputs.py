"""Reading an epilogue's input at the places of a thread's accumulators."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from ..call import address_of
from ..fragments import Origin, Step, constant_steps, first_place, to_registers, widen
from ..load.predicated import load_if
from ..spec import ELEMENT_BYTES, WARPGROUP_THREADS, Term

L2_FETCH_BYTES = 64  # what one miss brings from memory


@dataclass(frozen=True)
class Loaded:
    """A term's bits, as they arrive. Nothing waits for them until they are asked for."""

    spec: cutlass.Constexpr[Term]
    positions: cutlass.Constexpr[tuple[tuple[Step, int], ...]]  # the byte at which each starts
    words: cute.Tensor

    def value(self, step: Step) -> Float32:
        word, byte = divmod(dict(self.positions)[_collapse(self.spec, step)], 4)
        return widen(self.words[word], self.spec.dtype, is_upper=byte > 0)

    def at(self, steps: Sequence[Step]) -> list[Float32]:
        return [self.value(step) for step in steps]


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
            by_rows, run = self.spec.unit_stride == "col", L2_FETCH_BYTES // self._element_bytes
            lines, length = (rows, cols) if by_rows else (cols, rows)
            for first in range(0, lines, WARPGROUP_THREADS):
                for along in range(0, length, run):
                    down, across = (first + thread, along) if by_rows else (along, first + thread)
                    self._prefetch("L2", origin, down, across, rows, cols)

    def gather(self, origin: Origin, offsets: cute.Tensor) -> list[Float32]:
        """The term at the place of each of a thread's values."""
        steps = constant_steps(offsets)
        return self.load(first_place(origin, offsets), steps).at(steps)

    def load(self, first: Origin, steps: Sequence[Step]) -> Loaded:
        """Start loading. Places past the edge, whose results are never stored, are not read."""
        spec, (rows, cols, *_), strides = self.spec, self.tensor.shape, self.tensor.stride
        address, last = address_of(self.tensor, first), (0, 0)
        rows_left, cols_left = Int32(rows - first[0]), Int32(cols - first[1])
        # A bias has each value loaded once. Walking from place to place needs few multiples of
        # the strides, each of which would take two registers.
        wanted = {_collapse(spec, step) for step in steps}
        words, positions = list[Int32](), dict[Step, int]()
        for down, across in sorted(wanted):
            if (down, across) in positions:
                continue
            address += (down - last[0]) * strides[0] + (across - last[1]) * strides[1]
            last, size = (down, across), self._element_bytes
            count = 2 if spec.in_pairs and (down, across + 1) in wanted else 1
            positions |= {(down, across + i): 4 * len(words) + i * size for i in range(count)}
            words += load_if((rows_left > down) & (cols_left > across), address, count * size)
        return Loaded(spec, tuple(positions.items()), to_registers(words, Int32))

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


def _collapse(spec: Term, step: Step) -> Step:
    return step[0] * spec.along_m, step[1] * spec.along_n
