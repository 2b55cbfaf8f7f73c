"""The thin kernels against float64: compiled on a GPU, and otherwise interpreted."""

import contextlib
import math
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import planner
from hybrid.dispatch.problem.validation import normalise
from tests import support
from tests.support import (
    assert_accurate,
    assert_exact,
    assert_guards_intact,
    embedded,
    integers,
    normal,
    reading_only,
    request_of,
    run_plan,
)

pytestmark = support.runs_triton

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Case(NamedTuple):
    """`layout` is that of a, b and out. `traits` are words of the config that must be reached."""

    sizes: tuple[int, ...]  # the batch, M, N and K
    dtype: torch.dtype
    layout: str
    traits: str
    pad: int = 0
    offset: int = 0

    def __str__(self):
        sizes = "x".join(map(str, self.sizes))
        return f"{sizes} {self.dtype} {self.layout} pad{self.pad} offset{self.offset}"

    def tensors(self, values=integers, out_dtype=None):
        *batch, m, n, k = self.sizes
        placing = self.pad, self.offset
        return (
            values((*batch, m, k), self.dtype, self.layout[0], *placing),
            values((*batch, k, n), self.dtype, self.layout[1], *placing),
            embedded((*batch, m, n), out_dtype or self.dtype, self.layout[2], *placing),
        )


# One of each way through the kernels.
ALONG_K = Case((9, 3, 300), FP32, "ntn", "fma lanes16 vectors4x4x1")
ACROSS_K = Case((2, 2, 44, 300), FP16, "nnn", "fma layers16 vectors4x1x4")
BY_RESULTS = Case((140, 8, 11), FP32, "nnn", "fma 8x4x4 lanes1 vectors1x4x4")
SPLIT = Case((12, 5, 2101), FP32, "tnn", "fma layers64 parallel_split")
SEVERAL = Case((5, 19, 23, 27), BF16, "ntn", "mma tiles4 one_step")
PROMOTED = Case((43, 11, 2101), FP16, "tnn", "mma promoted parallel_split")
KINDS = [ALONG_K, ACROSS_K, BY_RESULTS, SPLIT, SEVERAL, PROMOTED]

CASES = [
    # A matrix and a vector, in both majors and on both sides.
    Case((13, 1, 520), FP32, "nnn", "fma vectors4x4x1"),
    Case((1, 13, 131), BF16, "ntn", "fma vectors1x1x1"),
    Case((72, 1, 300), BF16, "tnn", "fma layers64 vectors8x1x8"),
    Case((4, 1, 40, 101), FP16, "nnn", "fma layers32 vectors8x1x8"),
    Case((9, 1, 64, 58), BF16, "nnn", "fma layers16 vectors8x1x8"),
    Case((21, 1, 28, 75), FP32, "nnn", "fma layers8 vectors4x1x4"),
    Case((3, 1, 37, 50), FP32, "nnn", "fma layers4 vectors1x1x1"),
    Case((3, 1, 21, 64), FP16, "ntn", "fma vectors8x8x1"),
    # Dot products.
    Case((37, 1, 1, 64), FP32, "nnn", "fma 1x1x8 lanes8"),
    Case((1, 1, 9001), BF16, "nnn", "fma parallel_split"),
    # Few columns.
    Case((50, 9, 165), FP32, "nnn", "fma 8x4x4 lanes8"),
    Case((21, 12, 72), FP32, "nnn", "fma vectors4x4x4"),
    Case((13, 36, 130), FP32, "nnn", "fma 4x8x4"),
    Case((18, 4, 52), FP32, "ttt", "fma vectors1x1x1", offset=1),
    # A short K.
    Case((11, 16, 10), FP32, "ntn", "fma 1x1x16 one_step"),
    Case((401, 3, 3), FP32, "nnn", "fma 8x1x4 one_step"),
    Case((3, 404, 3), FP32, "nnn", "fma vectors4x1x4"),
    Case((301, 5, 6), FP16, "ntn", "fma vectors2x2x1"),
    Case((40, 44, 1), BF16, "nnt", "fma one_step"),
    Case((35, 36, 5), FP32, "ntn", "fma vectors1x1x1", pad=1),
    # Tiny matrices.
    Case((401, 3, 1, 3), BF16, "nnn", "fma 4x1x4"),
    Case((19, 8, 8, 8), BF16, "nnn", "fma vectors4x8x8"),
    Case((3, 23, 19, 27), FP32, "ttn", "fma 8x4x4"),
    Case((6, 16, 16, 40), FP16, "nnn", "mma 16x16x16 tiles4 vectors8x8x8"),
    Case((2, 39, 37, 35), BF16, "tnt", "mma 64x64x16"),
    # Tall, on the tensor cores.
    Case((140, 21, 34), FP16, "ntn", "mma 128x32x16 vectors2x2x1"),
    Case((33, 130, 79), BF16, "ttn", "mma 128x64x32 vectors1x1x2"),
]


def plan_for(a, b, out, addend=None, scaled=False, split=False):
    """The thin plan for a GPU of 4 SMs, whether or not it would claim the product."""
    with hybrid.options(backend="triton", sm_count=4):
        request = request_of(a, b, addend, scaled, out, out.dtype)
    problem, arch = normalise(request.problem), request.arch()
    found = planner.candidates(REGISTRY["thin"], problem, arch, request.options)
    return planner.realise(found[split], arch)


def run(case, a, b, out, addend=None, alpha=1.0, beta=1.0, **changes):
    plan = plan_for(a, b, out, addend, alpha != 1, "parallel_split" in case.traits)
    plan = replace(plan, config=replace(plan.config, **changes))
    # A split also reads its workspace.
    with contextlib.nullcontext() if plan.config.split else reading_only(a, b, addend):
        run_plan(plan, a, b, out, addend, alpha, beta)
    return plan


def check(case, a, b, out, addend=None, alpha=1.0, beta=1.0, **changes):
    reference = alpha * a.double() @ b.double()
    reference += 0 if addend is None else beta * addend.double()
    plan = run(case, a, b, out, addend, alpha, beta, **changes)
    assert_exact(out, reference)
    assert_guards_intact(out)
    return plan


@pytest.mark.parametrize("case", [*KINDS, *CASES], ids=str)
def test_products(case):
    plan = check(case, *case.tensors())
    assert set(case.traits.split()) <= set(str(plan.config).split()), plan.config


@pytest.mark.parametrize("addend", ["row", "column", "transposed", "out"])
@pytest.mark.parametrize("case", [ACROSS_K, BY_RESULTS, SPLIT, SEVERAL], ids=str)
def test_alpha_and_addend_into_float32(case, addend):
    a, b, out = case.tensors(out_dtype=FP32)
    m, n = out.shape[-2:]
    if addend == "out":
        terms = out.copy_(integers(out.shape, FP32))
    else:
        shape = {"row": (n,), "column": (m, 1), "transposed": out.shape}[addend]
        terms = integers(shape, case.dtype, "t" if addend == "transposed" else "n")
    check(case, a, b, out, terms, 0.5, -3.0)


@pytest.mark.parametrize("case", KINDS, ids=str)
def test_two_batch_levels_any_strides_and_64_bit_offsets(case):
    *_, m, n, k = case.sizes
    a = integers((2, 1, m, 2 * k), case.dtype)[..., ::2]
    b = integers((2, k, n), case.dtype, "t", pad=1)
    out = embedded((2, 2, m, 2 * n), case.dtype)[..., ::2]
    traits = case.traits if case in (SEVERAL, PROMOTED) else ""
    plan = check(case._replace(traits=traits), a, b, out, wide_offsets=True)
    assert plan.problem.batch == (2, 2)


@pytest.mark.parametrize("case", KINDS, ids=str)
def test_non_finite_values_reach_only_their_rows_and_columns(case):
    a, b, out = case.tensors()
    a[..., 0, 0], a[..., -1, -1], b[..., -1, -1] = math.inf, math.nan, -math.inf
    check(case, a, b, out)


@pytest.mark.parametrize("case", KINDS, ids=str)
def test_accuracy(case):
    a, b, out = case.tensors(normal, FP32)
    run(case, a, b, out)
    assert_accurate(out, a, b, a.float() @ b.float())


@pytest.mark.parametrize(
    "case",
    [
        Case((9, 9, 165), FP32, "ntn", ""),
        Case((12, 12, 2101), FP32, "tnn", "parallel_split"),
        Case((44, 44, 7), FP32, "ntn", ""),
        Case((5, 23, 23, 27), BF16, "ntn", ""),
    ],
    ids=str,
)
def test_a_matrix_times_its_transpose_is_symmetric(case):
    a, _, out = case.tensors(normal, FP32)
    assert not run(case, a, a.mT, out).mirrors
    assert torch.equal(out, out.mT)


def test_the_general_kernel_gives_the_same_bits():
    a, b, out = BY_RESULTS.tensors(normal)
    plan = run(BY_RESULTS, a, b, out)
    general = planner.stand_in(plan)
    assert general.config != plan.config
    assert torch.equal(run_plan(general, a, b, torch.empty_like(out)), out)


@pytest.mark.parametrize("sizes", [(1, 1, 203), (3, 17, 1, 40), (1, 24, 40), (37, 3, 3)], ids=str)
def test_the_portable_kernel_takes_thin_shapes_in_batch_invariant_mode(sizes):
    a, b, out = Case(sizes, FP32, "nnn", "").tensors()
    with hybrid.options(backend="triton", batch_invariant=True):
        assert hybrid.explain(a, b).kernel == "triton"
        assert_exact(hybrid.matmul(a, b, out=out), a.double() @ b.double())
    assert_guards_intact(out)


def test_tf32_being_allowed_costs_no_precision():
    a, b = normal((9, 256), FP32), normal((256, 1), FP32)
    with hybrid.options(backend="triton"):
        full = hybrid.matmul(a, b)
        with support.allowing_tf32():
            assert torch.equal(hybrid.matmul(a, b), full)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize(
    ("sizes", "layout"),
    [
        ((8191, 1, 8193), "nnn"),
        ((8191, 1, 8193), "tnn"),
        ((100_000, 1, 1, 64), "nnn"),
        ((2**20, 3, 1, 3), "nnn"),
        ((20_000, 32, 1, 32), "nnn"),
        ((5_000, 32, 32, 32), "ntn"),
        ((5_001, 23, 19, 27), "nnn"),
        ((1_000_003, 3, 3), "nnn"),
        ((130_001, 9, 165), "nnn"),
        ((70_001, 184, 5), "ntn"),
        ((129, 13, 150_001), "tnn"),
        ((3, 3, 1_000_003), "tnn"),
    ],
    ids=str,
)
def test_large_products_by_the_public_function(sizes, layout, dtype):
    a, b, out = Case(sizes, dtype, layout, "").tensors(out_dtype=FP32)
    assert hybrid.explain(a, b).kernel == "thin"
    assert_exact(hybrid.matmul(a, b, out=out, out_dtype=FP32), a.double() @ b.double())
    assert_guards_intact(out)
    a, b = a.normal_(), b.normal_()
    result = hybrid.matmul(a, b)
    assert_accurate(result, a, b, a @ b)
    assert torch.equal(hybrid.matmul(a, b), result)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [1, 13])
def test_offsets_beyond_32_bits(n):
    pitch = 2**21 + 1
    a = torch.empty(1100 * pitch, dtype=BF16, device="cuda").as_strided((1100, 601), (pitch, 1))
    a.copy_(integers(a.shape, BF16))
    for x in a, a.T:
        b, out = integers((x.shape[1], n), BF16), embedded((x.shape[0], n), FP32)
        assert check(ALONG_K, x, b, out).config.wide_offsets
