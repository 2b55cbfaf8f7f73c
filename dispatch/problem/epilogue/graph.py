"""The records of an epilogue. Every value is float32, and a truth value is 0 or 1."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

Axis = Literal["m", "n"]
# A gated graph pairs each column of the product's first half, 0, with one of its second half, 1.
Half = int | None
HALVES = 0, 1
BLOCK = "block"  # of a result that is the same all along a block of columns, and is stored once


class Node(NamedTuple):
    """A function of earlier nodes, or a leaf.

    The leaves are "acc", an "input" or a "scalar" with `which` it is, and a "constant" with its
    `text`. A "scale" is an input that an empty group does not read, as it may hold anything.
    """

    op: str
    args: tuple[int, ...] = ()
    which: int = 0
    half: Half = None  # of a leaf that is as wide as a gated product
    text: str = ""  # which, unlike a float, tells 0 from -0 and equals itself when it is NaN


class Result(NamedTuple):
    """One output. With two nodes it is as wide as a gated product, and they are its halves."""

    nodes: tuple[int, ...]
    dtype: torch.dtype | None = None  # None: the call's own
    reduction: str | None = None  # "sum" or "amax" in float32, or BLOCK
    axis: Axis | None = None  # the mode that is reduced
    is_saved: bool = False  # only a backward pass reads it, so it asks for no finer sums
    is_coarse: bool = False  # it is FP8, or is about to be, so the sums of bfloat16 will do


class Preset(NamedTuple):
    """activation(alpha * acc + beta * addend) + residual: what the named functions compute."""

    addend: bool = False
    activation: str | None = None
    gated: bool = False  # the result is activation(gate) * up
    residual: bool = False
    saves_derivative: bool = False  # a second output holds the result's derivative by `acc`
    has_scalars: bool = False  # otherwise alpha and beta are 1

    @property
    def is_fused(self) -> bool:
        """Whether it does more than torch's own GEMMs do."""
        return self.activation is not None or self.gated or self.residual

    @property
    def is_multiple(self) -> bool:
        """Whether it is just alpha * acc."""
        return not (self.addend or self.is_fused)


class Expr:
    """A node while its graph is being built. Arithmetic on it rounds after every operator."""

    __slots__ = "args", "half", "op", "text", "which"

    def __init__(
        self, op: str, *args: Value, which: int = 0, half: Half = None, text: str = ""
    ) -> None:
        self.op, self.which, self.half, self.text = op, which, half, text
        self.args: tuple[Expr, ...] = tuple(map(lift, args))

    @property
    def constant(self) -> float | None:
        return float(self.text) if self.text else None

    def __neg__(self) -> Expr:
        return Expr("neg", self) if self.constant is None else lift(-self.constant)

    def __abs__(self) -> Expr:
        return Expr("abs", self)

    def __add__(self, other: Value) -> Expr:
        return Expr("add", self, other)

    def __sub__(self, other: Value) -> Expr:
        return self + -lift(other)

    def __rsub__(self, other: Value) -> Expr:
        return -self + other

    def __mul__(self, other: Value) -> Expr:
        other = lift(other)
        if 1 in (self.constant, other.constant):
            return other if self.constant == 1 else self
        return Expr("mul", self, other)

    def __truediv__(self, other: Value) -> Expr:
        """A constant divisor becomes a multiplication, as in torch."""
        divisor = lift(other).constant
        return self * (1 / divisor) if divisor else Expr("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return Expr("div", other, self)

    def __lt__(self, other: Value) -> Expr:
        return Expr("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return Expr("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return Expr("lt", other, self)

    def __ge__(self, other: Value) -> Expr:
        return Expr("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


Value = Expr | float


def lift(value: Value) -> Expr:
    return value if isinstance(value, Expr) else Expr("constant", text=repr(float(value)))


Output = tuple[Sequence[Expr], Result]  # a result before its nodes are numbered


@dataclass(frozen=True, eq=False)
class Graph:
    """`Graph.of` makes equal graphs one object, so that a cache key hashes only its identity."""

    nodes: tuple[Node, ...]  # each after its arguments
    results: tuple[Result, ...]
    inputs: tuple[str, ...]  # their names
    scalars: int
    gated: bool
    preset: Preset | None  # which it was made from, for the words that describe a call

    @staticmethod
    def of(
        outputs: Iterable[Output],
        inputs: Iterable[str] = (),
        scalars: int = 0,
        gated: bool = False,
        preset: Preset | None = None,
    ) -> Graph:
        """Equal expressions become one node, and those that no result needs are dropped."""
        numbers: dict[Node, int] = {}

        @functools.cache
        def number(x: Expr) -> int:
            node = Node(x.op, tuple(map(number, x.args)), x.which, x.half, x.text)
            return numbers.setdefault(node, len(numbers))

        results = tuple(kind._replace(nodes=tuple(map(number, xs))) for xs, kind in outputs)
        return _interned(tuple(numbers), results, tuple(inputs), scalars, gated, preset)

    def expressions(self, substitute: Callable[[Expr], Expr] = lambda x: x) -> list[Expr]:
        """One for each node. `substitute` sees each after its arguments, and may replace it."""
        made: list[Expr] = []
        for op, args, which, half, text in self.nodes:
            arguments = (made[i] for i in args)
            made.append(substitute(Expr(op, *arguments, which=which, half=half, text=text)))
        return made

    def outputs(self, substitute: Callable[[Expr], Expr] = lambda x: x) -> list[Output]:
        made = self.expressions(substitute)
        return [([made[i] for i in result.nodes], result) for result in self.results]

    def with_outputs(self, outputs: Iterable[Output]) -> Graph:
        return Graph.of(outputs, self.inputs, self.scalars, self.gated, self.preset)

    @functools.cached_property
    def halves(self) -> int:
        """How many of the product's columns make one of a result's."""
        return 2 if self.gated else 1

    @functools.cached_property
    def product_wide_inputs(self) -> frozenset[int]:
        """Those of a gated graph that are read by halves."""
        return frozenset(x.which for x in self.nodes if x.op != "acc" and x.half is not None)

    @functools.cached_property
    def output_names(self) -> tuple[str, ...]:
        return "out", *(f"out[{i}]" for i in range(1, len(self.results)))

    @functools.cached_property
    def reduces(self) -> bool:
        return any(result.axis for result in self.results)

    @functools.cached_property
    def quantizes(self) -> bool:
        """Whether its results are FP8 values and their scales: see `quantizing`."""
        return self.results[-1].reduction == BLOCK

    @functools.cached_property
    def reads_product(self) -> bool:
        return any(node.op == "acc" for node in self.nodes)

    @functools.cached_property
    def text(self) -> str:
        """For the operator's argument, and so for exported programs. `parse` is its inverse."""
        results = [(x.nodes, x.dtype and str(x.dtype), *x[2:]) for x in self.results]
        fields = self.nodes, results, self.inputs, self.scalars, self.gated, self.preset
        return json.dumps(fields, separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(1024)
    def parse(text: str) -> Graph:
        nodes, results, inputs, scalars, gated, preset = json.loads(text)
        return _interned(
            tuple(Node(op, tuple(args), *rest) for op, args, *rest in nodes),
            tuple(
                Result(tuple(xs), dtype and getattr(torch, dtype.removeprefix("torch.")), *rest)
                for xs, dtype, *rest in results
            ),
            tuple(inputs),
            scalars,
            gated,
            preset and Preset(*preset),
        )


_interned = functools.cache(Graph)
