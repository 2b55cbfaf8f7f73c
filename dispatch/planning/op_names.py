"""The words for what a call does beyond a plain product: `bias_gelu`, `scaled_row`, `grouped`."""

import functools
import re
from typing import NamedTuple, cast

from ..problem import ROW_SUMS, Problem, Ragged
from ..problem.epilogue.activations import ACTIVATIONS
from ..problem.epilogue.graph import Preset
from ..problem.epilogue.presets import words_for
from ..problem.formats import WEIGHT_FORMATS, dtype_name
from ..problem.weights import Scheme, scheme_of

PLAIN = "", "matmul", "mm", "bmm", "gemm", "linear", "none"
GATES = {"swiglu": "gated_silu", "geglu": "gated_gelu", "reglu": "gated_relu"}
SHORTHANDS = {**GATES, "grouped": "ragged_m", "block": "1x128_128x128"}
NARROW_TYPES = "bfloat16", "float16"
SYMMETRIC = "symmetric"  # `b` is the transpose of `a`. The word stands alone
SYMMETRIC_LAYOUTS = "nt", "tn"
# The values of an operand that share a scale. A "row" of `b` is its column, which runs along K.
GRANULARITIES = TENSOR, ROW, STRIP, SQUARE = "tensor", "row", "1x128", "128x128"
# Those of microscaled formats, whose dtype says how long a block is.
MICROSCALINGS = MICRO, SWIZZLED = "micro", "swizzled"

_MEANINGS = {**SHORTHANDS, "tensorwise": TENSOR, "rowwise": ROW, "blockwise": SHORTHANDS["block"]}
_GRAMMAR = re.compile(
    r"(ragged_(m_)?(?P<ragged>[mnk])_)?"  # so that grouped_k is ragged_k
    rf"(weights_(?P<weight>({'|'.join(WEIGHT_FORMATS)})(_g\d+)?)_)?"
    rf"(scaled_(?P<of_a>{'|'.join(GRANULARITIES)})_((by_)?(?P<of_b>{'|'.join(GRANULARITIES)})_)?"
    r"(?P<fast>fast_(accum_)?)?"
    rf"|scaled_(?P<micro>{'|'.join(MICROSCALINGS)})_(?P<outer>{TENSOR}_)?)?"
    rf"(?P<bias>bias_)?(?P<gated>gated_)?((?P<activation>{'|'.join(ACTIVATIONS)})_)?"
    r"(fused_(?P<digest>[0-9a-f]{8})_)?(?P<slopes>slopes_)?(?P<residual>residual_)?(?P<accumulate>accumulate_)?"
    rf"((reduce_)?(?P<reduction>{'|'.join(ROW_SUMS)})_(of_(?P<a>{'|'.join(NARROW_TYPES)})_)?)?"
)


class Scaling(NamedTuple):
    """The granularity of each operand's scales."""

    a: str
    b: str
    fast_accum: bool = False
    has_outer: bool = False  # each tensor has a scale over those of its blocks

    @staticmethod
    def of(problem: Problem) -> "Scaling | None":
        if problem.a.scales is None or problem.b.scales is None:
            return None
        if problem.is_microscaled:
            word = SWIZZLED if problem.a.scales.swizzled else MICRO
            return Scaling(word, word, has_outer=problem.a.scales.outer is not None)
        if problem.block_scales:
            a, b = (STRIP if x.lines == 1 else SQUARE for x in problem.block_scales)
        else:
            # A lone row's scale is a tensor's too, so it is named as the other operand's is.
            sides = (x for x in (problem.a.scales.matrix, problem.b.scales.matrix.T) if x.rows > 1)
            granularities = [ROW if x.row_stride else TENSOR for x in sides] or [TENSOR]
            a, b = granularities[0], granularities[-1]
        return Scaling(a, b, problem.fast_accum)

    @property
    def blocked(self) -> bool:
        return self.a in (STRIP, SQUARE) or self.b in (STRIP, SQUARE)

    @property
    def is_micro(self) -> bool:
        return self.a in MICROSCALINGS

    def __str__(self) -> str:
        other = TENSOR if self.has_outer else self.b != self.a and self.b
        words = "scaled", self.a, other, self.fast_accum and "fast"
        return "_".join(word for word in words if word)


class Op(NamedTuple):
    """The words are in the order of the work."""

    bias: bool = False
    activation: str | None = None
    gated: bool = False
    saves_derivative: bool = False
    residual: bool = False
    row_sums: str | None = None
    a_dtype: str | None = None  # of a 16-bit `a` beside a float32 `b`
    ragged: Ragged | None = None
    scaling: Scaling | None = None
    accumulate: bool = False  # a scaled product is added into `out`
    symmetric: bool = False
    digest: str | None = None  # of a user's own epilogue, which no words can describe
    weight: Scheme | None = None

    @staticmethod
    def of(problem: Problem) -> "Op":
        """Of a normalised problem."""
        preset, weight = problem.graph.preset, scheme_of(problem)
        op = Op(ragged=problem.ragged, scaling=Scaling.of(problem), weight=weight)
        if preset is None:
            return op._replace(digest=words_for(problem.graph).split()[-1])
        if op.scaling:
            # The old `out` is the addend, unless a bias has taken that place.
            bias = preset.addend and (preset.residual or problem.epilogue.inputs[0].row_stride == 0)
            return op._replace(bias=bias, accumulate=preset.residual or preset.addend != bias)
        a_dtype = dtype_name(problem.a.matrix.dtype) if problem.is_mixed else None
        work = preset.activation, preset.gated, preset.saves_derivative, preset.residual
        op = Op(preset.addend, *work, problem.row_sums, a_dtype, problem.ragged, weight=weight)
        is_listable = op == Op() and problem.layout in SYMMETRIC_LAYOUTS
        return op._replace(symmetric=problem.symmetric and is_listable)

    @staticmethod
    @functools.lru_cache
    def parse(text: str) -> "Op":
        """Any case will do, and any punctuation between the words."""
        words = re.findall(r"[^\W_]+", text.lower().replace("\N{MULTIPLICATION SIGN}", "x"))
        if text.lower() in PLAIN:
            return Op()
        if words == [SYMMETRIC]:
            return Op(symmetric=True)
        found = _GRAMMAR.fullmatch("".join(f"{_MEANINGS.get(word, word)}_" for word in words))
        if not (words and found):
            raise ValueError(
                "op must be matmul, or some of these in this order: grouped (or grouped_n, "
                "grouped_k), a weight (such as weights_int4_g128, weights_fp8 or weights_mxfp4) or "
                "a scaling (scaled_tensor, scaled_row, scaled_block, scaled_1x128, "
                "scaled_micro, scaled_swizzled, and either of those with _tensor), "
                f"fast, bias, gated, an activation ({', '.join((*ACTIVATIONS, *GATES))}), slopes, "
                f"residual, accumulate, {' or '.join(f'reduce_{name}' for name in ROW_SUMS)}, "
                f"and after a reduction {' or '.join(f'of_{name}' for name in NARROW_TYPES)}; "
                f"or else {SYMMETRIC}; not {text!r}"
            )
        bias, gated, slopes, residual, fast, accumulate = map(
            bool, found.group("bias", "gated", "slopes", "residual", "fast", "accumulate")
        )
        work = found["activation"], gated, slopes, residual, found["reduction"], found["a"]
        scaling = Scaling(a, found["of_b"] or a, fast) if (a := found["of_a"]) else None
        if micro := found["micro"]:
            scaling = Scaling(micro, micro, has_outer=bool(found["outer"]))
        ragged = cast(Ragged | None, found["ragged"])
        weight = Scheme.parse(found["weight"]) if found["weight"] else None
        return Op(bias, *work, ragged, scaling, accumulate, digest=found["digest"], weight=weight)

    @property
    def is_fused(self) -> bool:
        return bool(
            self.activation or self.gated or self.saves_derivative or self.residual or self.row_sums
        )

    @property
    def preset(self) -> Preset:
        return Preset(self.bias, self.activation, self.gated, self.residual, self.saves_derivative)

    def __str__(self) -> str:
        words = (
            self.symmetric and SYMMETRIC,
            self.ragged and ("grouped" if self.ragged == "m" else f"grouped_{self.ragged}"),
            self.weight and f"weights_{self.weight}",
            self.scaling and str(self.scaling),
            self.digest and f"fused_{self.digest}",
            self.bias and "bias",
            self.gated and "gated",
            self.activation,
            self.saves_derivative and "slopes",
            self.residual and "residual",
            self.accumulate and "accumulate",
            self.row_sums and f"reduce_{self.row_sums}",
            self.a_dtype and f"of_{self.a_dtype}",
        )
        text = "_".join(word for word in words if word)
        for shorthand, meaning in SHORTHANDS.items():
            text = text.replace(meaning, shorthand)
        return text
