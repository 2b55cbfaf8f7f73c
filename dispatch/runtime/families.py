"""Calls that differ only in their number of tokens. A new number borrows its bucket's plan."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..planning.request import Request
from ..problem import Problem
from ..problem.epilogue.presets import SCALES
from ..problem.plan import Plan
from ..problem.tokens import BUCKETED, Buckets, Mode
from .binding import Rebind, Run, rebinder

# A tensor's shape and strides, and then all else that a plan depends on.
Description = Any
# A call's settings, of which the first says whether its operands share an address, and then the
# descriptions of its tensors and of any `out`.
Key = tuple[Any, ...]


class Member(NamedTuple):
    """A call's key, taken apart."""

    family: Key  # what is left of it without the tokens
    mode: Mode
    tokens: tuple[int, ...]  # the dimensions that count them


def member_of(key: Key) -> Member | None:
    """It reads only shapes and strides. `Family.admits` holds them to the call's problem."""
    settings, a, b, *others = key
    if len(a[0]) < 2:
        return None
    if len(a[0]) == len(b[0]) == 2 and a[1][0] == b[1][1] == 1 != a[1][1]:
        (m, k), (depth, n) = a[0], b[0]
        family = settings, "k", (m, *a[1:]), (n, *b[1:]), *others
        return Member(family, "k", (k,)) if k == depth else None
    tokens = a[0][:-1]
    if (a := _of_one_token(a, tokens)) is None:
        return None
    others = [_of_one_token(x, tokens) or x for x in others]
    return Member((settings, "m", a, b, *others), "m", tokens)


def _of_one_token(description: Description, tokens: tuple[int, ...]) -> Hashable:
    """For a tensor that has a row for each token, all the same distance apart."""
    shape, strides = description[:2]
    if shape[:-1] != tokens:
        return None
    for dim in range(1, len(tokens)):
        if strides[dim - 1] != strides[dim] * shape[dim]:
            return None
    return len(shape), shape[-1], strides[-2:], description[2:]


class Family:
    """The plans that its calls have made so far, by their buckets."""

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self._rebinders: dict[int, Callable[[], Rebind | None]] = {}

    @staticmethod
    def admits(key: Key, member: Member, request: Request, plan: Plan) -> bool:
        """Whether each call with this family's key is legal, and has this problem but for size."""
        ((share_address, *_), a, b, *others), problem = key, plan.problem
        if plan.buckets is None or plan.buckets.mode != member.mode:
            return False
        # One count could make the product of such operands symmetric.
        if share_address or math.prod(member.tokens) not in BUCKETED:
            return False
        if member.mode == "k":
            return (problem.a.matrix[1:5], problem.b.matrix[1:5]) == (a[0] + a[1], b[0] + b[1])
        # Another `b` has batch dimensions, which would have to match those of `a`.
        if len(b[0]) != 2 + bool(problem.ragged) or a[0][-1] != problem.a.matrix.cols:
            return False
        if any(x.shape[:-1] != member.tokens for x in request.outputs):
            return False
        return _follow_tokens(problem, others, member.family[4:])

    def add(self, member: Member, request: Request, plan: Plan) -> None:
        """Most plans are never borrowed, so nothing is bound yet."""
        bucket = self._buckets.around(math.prod(member.tokens))
        self._rebinders[bucket.start] = functools.cache(lambda: rebinder(request, plan))

    def run_of(self, tokens: tuple[int, ...]) -> Run | None:
        count = math.prod(tokens)
        found = self._rebinders.get(self._buckets.around(count).start)
        rebind = found and found()
        return rebind(count, tokens) if rebind else None


def _follow_tokens(problem: Problem, given: Sequence[Description], kept: Sequence[Any]) -> bool:
    """Whether the family's key has left out the count of just those tensors that depend on it."""
    for name, description, in_family in zip(list(problem.slots)[2:], given, kept, strict=False):
        shape, is_left_out = description[0], in_family is not description
        if name == SCALES[0]:
            is_right = is_left_out or math.prod(shape) == 1
        elif name == "out" or name in problem.graph.inputs:
            is_right = is_left_out or math.prod(shape[:-1]) == 1
        else:  # those of `b`, and offsets, whose sizes can match only by chance
            is_right = not is_left_out
        if not is_right:
            return False
    return True
