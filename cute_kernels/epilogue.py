"""The arithmetic between accumulator and output: all in float32, rounded once."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from .call import DTYPES, Call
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

    def apply(self, sums: cute.Tensor, origin: Origin, offsets: cute.Tensor) -> cute.Tensor:
        """Finish `sums`, whose value `i` lies `offsets[i]` rows and columns from `origin`."""
        values = sums.load()
        if self.spec.scaled:
            values = values * self.alpha
        if self.addend is not None:
            values = values + self._gather(self.addend, sums, origin, offsets) * self.beta
        finished = cute.make_rmem_tensor(sums.shape, DTYPES[self.out_dtype])
        finished.store(values.to(finished.element_type))
        return finished

    @staticmethod
    def _gather(
        matrix: cute.Tensor, like: cute.Tensor, origin: Origin, offsets: cute.Tensor
    ) -> cute.TensorSSA:
        row, col, inner, outer = origin
        last_row, last_col = matrix.shape[0] - 1, matrix.shape[1] - 1
        gathered = cute.make_rmem_tensor(like.shape, matrix.element_type)
        for i in range(cute.size(gathered)):
            # Places past the edge are never stored. Clamping them keeps the loads branch-free.
            down, across = offsets[i]
            place = cutlass.min(row + down, last_row), cutlass.min(col + across, last_col)
            gathered[i] = matrix[(*place, inner, outer)]
        return gathered.load().to(Float32)
