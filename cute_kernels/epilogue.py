"""The arithmetic between accumulator and output: all in float32, rounded once."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from .activations import ACTIVATIONS
from .call import DTYPES, Call
from .spec import EpilogueSpec
from .terms import Origin, TermReader


@dataclass(frozen=True)
class Epilogue:
    """Works on any thread's fragment, given the place of each value, so every kernel shares it."""

    spec: cutlass.Constexpr[EpilogueSpec]
    out_dtype: cutlass.Constexpr[str]
    alpha: Float32
    beta: Float32
    addends: tuple[TermReader, ...]  # none, one, or the gate's and the up's
    residual: TermReader | None
    factors: tuple[TermReader, ...]

    @staticmethod
    def create(call: Call) -> "Epilogue":
        spec = call.spec.epilogue
        addends = tuple(TermReader(spec.addend, tensor) for tensor in call.addends)
        residual = spec.residual and TermReader(spec.residual, call.residual)
        factors = tuple(map(TermReader, spec.factors, call.factors))
        scalars = call.alpha, call.beta
        return Epilogue(spec, call.spec.out_dtype, *scalars, addends, residual, factors)

    @staticmethod
    def identity(dtype: str) -> "Epilogue":
        """For partial sums, which keep their type and get their epilogue when they are reduced."""
        return Epilogue(EpilogueSpec(), dtype, Float32(1), Float32(0), (), None, ())

    def prefetch(self, origin: Origin, rows: int, cols: int, thread: Int32) -> None:
        """Start fetching what `apply` will read for a block. One warpgroup calls this."""
        for term in *self.factors, *self.addends:
            if term.spec.is_vector:
                term.prefetch("L1", origin, rows, cols, thread)
        if self.residual is not None:
            cache = "L1" if self.residual.spec.is_vector else "L2"
            self.residual.prefetch(cache, origin, rows, cols, thread)

    def prefetch_subtile(self, origin: Origin, rows: int, cols: int, thread: Int32) -> None:
        """Bring the residual the rest of the way. L1 has room for only a few subtiles of it."""
        if self.residual is not None and not self.residual.spec.is_vector:
            self.residual.prefetch("L1", origin, rows, cols, thread)

    def apply(
        self, sums: Sequence[cute.Tensor], origin: Origin, offsets: cute.Tensor
    ) -> list[cute.Tensor]:
        """From one fragment, or a gate's and an up's, to one for each of `Call.outputs`.

        Value `i` of each fragment lies `offsets[i]` rows and columns from `origin`.
        """
        shape, halves = sums[0].shape, [fragment.load() for fragment in sums]
        for factor in self.factors:
            halves[0] = halves[0].to(Float32) * factor.gather(origin, offsets).reshape(shape)
        if self.spec.scaled:
            halves = [values * self.alpha for values in halves]
        for half, addend in enumerate(self.addends):
            halves[half] += addend.gather(origin, offsets).reshape(shape) * self.beta
        result, *slopes = self._activate(*halves)
        if self.residual is not None:
            result += self.residual.gather(origin, offsets).reshape(shape)
        return [self._round(values, shape) for values in (result, *slopes)]

    def _activate(
        self, gate: cute.TensorSSA, up: cute.TensorSSA | None = None
    ) -> list[cute.TensorSSA]:
        """The result and, if they are saved, its derivatives by the gate and by the up."""
        if self.spec.activation is None:
            return [gate]
        value, slope = ACTIVATIONS[self.spec.activation](gate)
        results = [value, slope] if up is None else [value * up, slope * up, value]
        return results if self.spec.saves_slopes else results[:1]

    def _round(self, values: cute.TensorSSA, shape: cute.Shape) -> cute.Tensor:
        finished = cute.make_rmem_tensor(shape, DTYPES[self.out_dtype])
        finished.store(values.to(finished.element_type))
        return finished
