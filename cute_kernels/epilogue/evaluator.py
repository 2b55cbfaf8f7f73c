"""The arithmetic between accumulator and output: all in float32, rounded once."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, cute

from ..call import DTYPES, Call
from ..spec import EpilogueSpec
from .activations import ACTIVATIONS
from .inputs import TermReader
from .rounding import add, fma


@dataclass(frozen=True)
class Epilogue:
    """Works on any thread's fragment, so every kernel shares it."""

    spec: cutlass.Constexpr[EpilogueSpec]
    out_dtype: cutlass.Constexpr[str]
    alpha: Float32
    beta: Float32
    terms: tuple[TermReader, ...]  # as `GemmSpec.terms`

    @staticmethod
    def create(call: Call) -> "Epilogue":
        spec = call.spec
        terms = tuple(map(TermReader, spec.terms, call.terms))
        return Epilogue(spec.epilogue, spec.out_dtype, call.alpha, call.beta, terms)

    @staticmethod
    def identity(dtype: str) -> "Epilogue":
        """For partial sums, which keep their type and get their epilogue when they are reduced."""
        return Epilogue(EpilogueSpec(), dtype, Float32(1), Float32(0), ())

    def apply(
        self, sums: Sequence[cute.Tensor], terms: Sequence[cute.TensorSSA]
    ) -> list[cute.Tensor]:
        """From one fragment, or a gate's and an up's, to one for each of `Call.outputs`.

        `terms` holds the value of each term at the place of each of a fragment's sums.
        """
        shape, halves = sums[0].shape, [fragment.load() for fragment in sums]
        unused = (values.reshape(shape) for values in terms)
        factors = [next(unused) for _ in self.spec.factors]
        for factor in factors[::-1] if self.spec.b_factor_first else factors:
            halves[0] = halves[0].to(Float32) * factor
        if self.spec.scaled:
            halves = [values * self.alpha for values in halves]
        if self.spec.addend:
            halves = [fma(next(unused), self.beta, values) for values in halves]
        result, *slopes = self._activate(*halves)
        if self.spec.residual:
            result = add(result, next(unused))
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
