"""Running an epilogue's program on a thread's values: all in float32, and rounded once."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, cute

from ..call import DTYPES, Call
from ..fragments import to_registers
from ..spec import EpilogueSpec
from .inputs import TermReader
from .primitives import PRIMITIVES


@dataclass(frozen=True)
class Epilogue:
    """Works on any thread's fragment, so every kernel shares it."""

    spec: cutlass.Constexpr[EpilogueSpec]
    out_dtype: cutlass.Constexpr[str]
    scalars: tuple[Float32, ...]
    terms: tuple[TermReader, ...]

    @staticmethod
    def create(call: Call) -> "Epilogue":
        spec = call.spec.epilogue
        terms = tuple(TermReader(term, call.term(term)) for term in spec.terms)
        return Epilogue(spec, call.spec.out_dtype, call.scalars, terms)

    @staticmethod
    def identity(dtype: str) -> "Epilogue":
        """For partial sums, which keep their type and get their epilogue when they are added up."""
        return Epilogue(EpilogueSpec(), dtype, (), ())

    def apply(
        self,
        sums: Sequence[cute.Tensor],
        terms: Sequence[Sequence[Float32]],
        block_peaks: Callable[[Sequence[Float32]], Sequence[Float32]] | None = None,
    ) -> list[cute.Tensor]:
        """From one fragment, or a gate's and an up's, to one for each of the spec's stores.

        `terms` holds the value of each term at the place of each of a fragment's sums.
        `block_peaks` is the one primitive that has to know where the values lie.
        """
        shape, size = sums[0].shape, cute.size(sums[0])
        if self.spec.steps == EpilogueSpec().steps:  # int32 sums must not pass through float32
            return [self._round(sums[0], store.dtype, shape) for store in self.spec.stores]
        values: list[Sequence[Float32]] = []
        for op, *operands in self.spec.steps:
            which = operands[0]
            if op == "acc":
                values.append([sums[which][i].to(Float32) for i in range(size)])
            elif op == "load":
                values.append(terms[which])
            elif op == "scalar":
                values.append([self.scalars[which]] * size)
            elif op == "constant":
                values.append([Float32(*struct.unpack("f", struct.pack("I", which)))] * size)
            elif op == "block_peak":
                assert block_peaks is not None
                values.append(block_peaks(values[which]))
            else:
                values.append(_each(PRIMITIVES[op], [values[i] for i in operands]))
        return [
            self._round(to_registers(values[store.step], Float32), store.dtype, shape)
            for store in self.spec.stores
        ]

    def _round(self, values: cute.Tensor, dtype: str | None, shape: cute.Shape) -> cute.Tensor:
        """All at once, which lets one instruction convert two."""
        finished = cute.make_rmem_tensor(shape, DTYPES[dtype or self.out_dtype])
        finished.store(values.load().reshape(shape).to(finished.element_type))
        return finished


def _each(
    primitive: Callable[..., Float32], operands: Sequence[Sequence[Float32]]
) -> list[Float32]:
    """Once for each distinct set of operands, as the compiler does not merge inline PTX."""
    places = list(zip(*operands, strict=True))
    distinct = {tuple(map(id, place)): place for place in places}
    results = {key: primitive(*place) for key, place in distinct.items()}
    return [results[tuple(map(id, place))] for place in places]
