"""The words for a call's work around its product, such as `bias_gelu`, `swiglu` or `reduce_sum`."""

import functools
import re
from typing import NamedTuple

from .problem import ACTIVATIONS, NO_FUSION, REDUCTIONS, Fusion, Problem, dtype_name

PLAIN = "", "matmul", "mm", "bmm", "gemm", "linear", "none"
SHORTHANDS = {"swiglu": "gated_silu", "geglu": "gated_gelu", "reglu": "gated_relu"}
NARROW_TYPES = "bfloat16", "float16"

_GRAMMAR = re.compile(
    rf"(?P<bias>bias_)?(?P<gated>gated_)?((?P<activation>{'|'.join(ACTIVATIONS)})_)?"
    rf"(?P<slopes>slopes_)?(?P<residual>residual_)?"
    rf"((reduce_)?(?P<reduction>{'|'.join(REDUCTIONS)})_(of_(?P<a>{'|'.join(NARROW_TYPES)})_)?)?"
)


class Op(NamedTuple):
    """The words are in the order of the work."""

    bias: bool = False
    fusion: Fusion = NO_FUSION
    residual: bool = False
    a_dtype: str | None = None  # of a 16-bit `a` beside a float32 `b`

    @staticmethod
    def of(problem: Problem) -> "Op":
        a_dtype = dtype_name(problem.a.dtype) if problem.is_mixed else None
        return Op(problem.addend is not None, problem.fusion, problem.residual is not None, a_dtype)

    @staticmethod
    @functools.lru_cache
    def parse(text: str) -> "Op":
        """Any case will do, and any punctuation between the words."""
        words = re.findall(r"[^\W_]+", text.lower())
        if text.lower() in PLAIN:
            return Op()
        found = _GRAMMAR.fullmatch("".join(f"{SHORTHANDS.get(word, word)}_" for word in words))
        if not (words and found):
            raise ValueError(
                f"op must be matmul, or some of these in this order: bias, gated, an activation "
                f"({', '.join((*ACTIVATIONS, *SHORTHANDS))}), slopes, residual, "
                f"{' or '.join(f'reduce_{name}' for name in REDUCTIONS)}, and after a reduction "
                f"{' or '.join(f'of_{name}' for name in NARROW_TYPES)}; not {text!r}"
            )
        gated, slopes = bool(found["gated"]), bool(found["slopes"])
        fusion = Fusion(found["activation"], gated, slopes, found["reduction"])
        return Op(bool(found["bias"]), fusion, bool(found["residual"]), found["a"])

    def __str__(self) -> str:
        words = (
            self.bias and "bias",
            self.fusion.gated and "gated",
            self.fusion.activation,
            self.fusion.saves_slopes and "slopes",
            self.residual and "residual",
            self.fusion.reduction and f"reduce_{self.fusion.reduction}",
            self.a_dtype and f"of_{self.a_dtype}",
        )
        text = "_".join(word for word in words if word)
        for shorthand, meaning in SHORTHANDS.items():
            text = text.replace(meaning, shorthand)
        return text
