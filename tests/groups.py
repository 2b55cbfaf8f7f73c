"""The checker and cases of grouped products, whatever their back end.

It takes a backend, and a `Choice` or None for the planner's. Other keywords are options.
"""

import contextlib
from typing import NamedTuple

import torch

import hybrid
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem.call import Call
from hybrid.dispatch.problem.epilogue.graph import Preset
from hybrid.dispatch.problem.epilogue.presets import BARE, graph_of
from tests.quantised import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    SCALINGS,
    factors,
    factors_for,
    wide_values,
)
from tests.support import (
    DEVICE,
    assert_exact,
    assert_guards_intact,
    embedded,
    grouped_request,
    integers,
    plan_of,
    reading_only,
    run_plan,
)

TOTAL = 304
# For a ragged extent of TOTAL.
OFFSETS = {
    "uneven": (0, 3, 3, 150, 151, TOTAL, TOTAL),
    "short": (128, 137, 200),
    "hostile": (-5, 70, 33, -(2**31), 201, 2**31 - 1, 7),
    "empty": (0, 0),
    "single": (TOTAL,),
}


class Case(NamedTuple):
    ragged: str | None  # None is a plain batch, with a matrix for each offset
    sizes: tuple[int, int, int]  # M, N and K, of which the ragged one is a total
    layout: str = "nt"
    dtypes: tuple[torch.dtype, torch.dtype] = (BF16, BF16)
    scaling: str | None = None  # one of `SCALINGS`, where "row" has torch's flat shapes
    out_dtype: torch.dtype = BF16
    offset: int = 0
    fast_accum: bool = False


# A mixture-of-experts layer's forward pass, input gradient and weight gradient, and then the rest.
LAYER = [
    Case("m", (TOTAL, 72, 136)),
    Case("m", (TOTAL, 72, 136), "nn"),
    Case("k", (40, 72, TOTAL), "tn"),
]
PLAIN = [
    *LAYER,
    Case("n", (40, TOTAL, 136), dtypes=(FP16, FP16), out_dtype=FP16),
    Case("k", (40, 72, TOTAL), "nt", out_dtype=FP32),
]
UNALIGNED = [
    Case("m", (TOTAL - 3, 37, 45), "tt", offset=1),
    Case("n", (37, TOTAL, 48), "nn"),
    Case("k", (37, 45, TOTAL - 3), "tn", offset=1),
    Case("m", (TOTAL - 3, 37, 131), "nn", (E4M3, E4M3), "row", offset=1),
]
SCALED = [
    Case("m", (TOTAL, 72, 144), dtypes=(E4M3, E4M3), scaling="row"),
    Case("m", (TOTAL, 136, 272), dtypes=(E5M2, E4M3), scaling="block", out_dtype=FP32),
    Case("m", (TOTAL, 72, 144), dtypes=(E4M3, E4M3), scaling="tensor", fast_accum=True),
    Case("n", (40, TOTAL, 144), dtypes=(E4M3, E4M3), scaling="row"),
    Case("n", (40, TOTAL, 272), dtypes=(E4M3, E4M3), scaling="block"),
    Case("k", (40, 72, TOTAL), dtypes=(E4M3, E4M3), scaling="row"),
    Case(None, (40, 72, 144), dtypes=(E4M3, E4M3), scaling="row"),
]


def bounds(offsets, total):
    """Each group's slice, as the kernels must read the offsets."""
    start = 0
    for offset in offsets:
        end = min(max(offset, start), total)
        yield slice(start, end)
        start = end


def expected(ragged, a, b, offsets):
    """From float64 operands."""
    if ragged is None:
        return a @ b
    if ragged == "k":
        return torch.stack([a[:, ks] @ b[ks] for ks in bounds(offsets, len(b))])
    if ragged == "n":
        return expected("m", b.mT, a.mT, offsets).T
    result = a.new_zeros(len(a), b.shape[-1])
    for rows, matrix in zip(bounds(offsets, len(a)), b, strict=True):
        result[rows] = a[rows] @ matrix
    return result


def inputs(case, offsets):
    """(a, b, offs, scale_a, scale_b), and the float64 result."""
    (m, n, k), groups = case.sizes, len(offsets)
    a_shape = (groups, m, k) if case.ragged in ("n", None) else (m, k)
    b_shape = (groups, k, n) if case.ragged in ("m", None) else (k, n)
    a, b = (
        integers(shape, dtype, layout, offset=case.offset)
        for shape, dtype, layout in zip((a_shape, b_shape), case.dtypes, case.layout, strict=True)
    )
    offs = torch.tensor(offsets, dtype=torch.int32, device=DEVICE) if case.ragged else None
    scale_a, scale_b, a_values, b_values, outer = None, None, wide_values(a), wide_values(b), 1
    if case.scaling and case.ragged == "k":
        scale_a, scale_b = factors((groups * m,)), factors((groups * n,))
        outer = scale_a.view(groups, m, 1) * scale_b.view(groups, 1, n)
    elif case.scaling:
        of_a, of_b = SCALINGS[case.scaling]
        (scale_a, a_values), (scale_b, b_values) = factors_for(a, of_a), factors_for(b, of_b)
        if case.scaling == "row":
            scale_a, scale_b = scale_a.squeeze(-1), scale_b.squeeze(-2)
    reference = expected(case.ragged, a_values, b_values, offsets) * outer
    return (a, b, offs, scale_a, scale_b), reference


def check(backend, case, offsets=OFFSETS["uneven"], choice=None, form=None, **options):
    """The result is exact, and nothing else is written. Returns the plan."""
    tensors, reference = inputs(case, offsets)
    plan, out = _run(backend, case, tensors, reference.shape, choice, form, options)
    assert_exact(out, reference)
    assert_guards_intact(out)
    return plan


def check_isolation(backend, case, choice=None, **options):
    """NaN in one group, or past the last, reaches no other group's result."""
    offsets, poisoned = OFFSETS["short"], [slice(128, 137), slice(200, None)]
    tensors, reference = inputs(case, offsets)
    (a, b, *_), nan = tensors, torch.tensor(torch.nan, device=DEVICE)
    for lines in {"m": [a], "n": [b.mT], "k": [a.mT, b]}[case.ragged]:
        for part in poisoned:
            lines[part].copy_(nan)
    results = reference.T if case.ragged == "n" else reference
    results[1 if case.ragged == "k" else poisoned[0]] = nan
    assert_exact(_run(backend, case, tensors, reference.shape, choice, None, options)[1], reference)


def check_unused_scales(backend, case, choice=None, **options):
    """Rows past the last offset, and an empty group, are zeros whatever their scales hold."""
    tensors, reference = inputs(case, (0, 130))
    unused = slice(130, None) if case.ragged == "m" else slice(case.sizes[0])
    tensors[3][unused] = torch.nan
    assert_exact(_run(backend, case, tensors, reference.shape, choice, None, options)[1], reference)


def gathered_request(a, b, index, offs, gated=False):
    graph = graph_of(Preset(activation="relu", gated=True)) if gated else BARE
    return Request.of(a, b, index, offs, call=Call(graph, grouped=True, gathered=True))


def check_gathered(backend, choice, offsets=OFFSETS["uneven"], gated=False, **options):
    """The rows of `a` end inside a vector, and NaN lies between them. Returns the plan."""
    a = integers((TOTAL // 4, 133), BF16, pad=11)
    b = integers((len(offsets), 133, 80), BF16, "t", 3)
    index, offs = torch.randperm(TOTAL, device=DEVICE) // 4, torch.tensor(offsets).to(DEVICE).int()
    reference = expected("m", a[index].double(), b.double(), offsets)
    if gated:
        reference = reference[:, :40].relu() * reference[:, 40:]
    with hybrid.options(backend=backend.language, **options):
        request = gathered_request(a, b, index, offs, gated)
    plan, out = plan_of(request, backend, choice), embedded(reference.shape, BF16)
    with reading_only(a, b, index, offs):
        assert_exact(run_plan(plan, a, b, out, row_index=index, offs=offs), reference)
    assert_guards_intact(out)
    return plan


def _run(backend, case, tensors, shape, choice, form, options):
    a, b, offs, scale_a, scale_b = tensors
    with hybrid.options(backend=backend.language, **options):
        request = grouped_request(*tensors, case.out_dtype, case.fast_accum)
    plan = request.plan() if choice is None else plan_of(request, backend, choice, form)
    others = {"scale_a": scale_a, "scale_b": scale_b, "offs": offs}
    with contextlib.nullcontext() if plan.repacks else reading_only(*tensors):
        return plan, run_plan(plan, a, b, embedded(shape, case.out_dtype), **others)
