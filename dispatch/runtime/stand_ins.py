"""General kernels: the few that can stand in for any other of their kind, with the same bits."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..compiler.kernel import Kernel
from ..planning import planner
from ..problem import Problem
from ..problem.arch import Arch
from ..problem.options import Options
from ..problem.plan import Plan
from ..problem.tokens import mode_of, with_tokens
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
    problem, mode = problem._replace(symmetric=False), mode_of(problem)
    if mode == "k" and problem.block_scales:
        return problem
    resized = with_tokens(problem, mode, tokens)
    residual = resized.matrices.get("residual")
    if residual and mode == "m" and problem.m == 1:  # which `normalise` has made to broadcast
        residual = residual._replace(row_stride=problem.out.row_stride)
        return resized.with_matrices({"residual": residual})
    return resized
