"""General kernels: the few that can stand in for any other of their kind, with the same bits."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..compiler.kernel import Kernel
from ..planning import planner
from ..problem import Matrix, Problem
from ..problem.arch import Arch
from ..problem.options import Options
from ..problem.plan import Plan
from ..problem.validation import UnusableError, normalise
from .kernels import kernels_of

# Powers of two, and sizes that no tile or vector divides.
TOKENS = 1, 2, 3, 4, 7, 8, 16, 23, 32, 64, 111, 256, 499, 1024, 2047, 4096, 16384


def stand_ins(plan: Plan) -> list[Plan]:
    """Plans with the same bits that need fewer kernels, or commoner ones. The fastest is first."""
    repacks = tuple(x._replace(by_torch=x.action == "copy") for x in plan.repacks)
    plan = replace(plan, repacks=repacks)
    general = planner.stand_in(plan)
    return [plan] if general is None else [plan, general]


def general_kernels(problems: Iterable[Problem], arch: Arch, options: Options) -> list[Kernel]:
    """What calls like these would wait for, whatever their number of tokens."""
    return kernels_of(stand_ins(plan)[-1] for plan in _plans(problems, arch, options))


def _plans(problems: Iterable[Problem], arch: Arch, options: Options) -> Iterator[Plan]:
    for problem in problems:
        for tokens in TOKENS:
            with contextlib.suppress(UnusableError):
                plan = planner.make_plan(_with_tokens(normalise(problem), tokens), arch, options)
                if plan.backend != "torch":
                    yield plan


def _with_tokens(problem: Problem, tokens: int) -> Problem:
    """A layer's tokens are the rows of `a`, except in its weight's gradient, which sums them."""
    a, b, out, scales = problem.a, problem.b, problem.out, problem.scales
    problem = problem._replace(symmetric=False)
    if problem.ragged == "k" or (b.row_major and not a.row_major):
        if scales and scales.blocked:
            return problem
        return problem._replace(a=a._replace(cols=tokens), b=b._replace(rows=tokens))

    def resized(matrix: Matrix, rows: int = tokens) -> Matrix:
        return matrix._replace(rows=rows)

    residual = problem.residual
    if residual and residual.rows == 1:  # which `normalise` has made to broadcast
        residual = residual._replace(row_stride=out.row_stride)
    return problem._replace(
        a=resized(a),
        out=resized(out),
        addend=problem.addend and resized(problem.addend),
        residual=residual and resized(residual),
        scales=scales and scales._replace(a=resized(scales.a, -(-tokens // scales.a_rows))),
    )
