"""The stride and alignment rules."""

import pytest
import torch
from hypothesis import given

from hybrid.dispatch.backends.hopper.adapter import GENERAL
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning.planner import Candidate, realise
from hybrid.dispatch.problem import Matrix
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.plan import Choice
from hybrid.dispatch.problem.validation import (
    Requirements,
    UnusableError,
    Validated,
    needs_wide_offsets,
    normalise,
    tma_can_store,
    validate,
    vector_width,
)
from tests.dispatch.problems import problem, problems, seeded

BF16 = torch.bfloat16
DTYPES = frozenset({"bfloat16", "float16", "float32"})
TMA, ANY = Requirements(DTYPES, "tma"), Requirements(DTYPES, "any")

FAULTS = [
    (Matrix(BF16, 64, 64, 65, 1), "multiples of 16 bytes, and one is 130 bytes"),
    (Matrix(BF16, 64, 64, 1, 68), "multiples of 16 bytes, and one is 136 bytes"),
    (Matrix(BF16, 64, 64, 64, 1, alignment=2), "16-byte aligned, and is only 2-byte aligned"),
    (Matrix(BF16, 64, 64, 128, 2), r"one stride must be 1, and they are \(128, 2\)"),
    (Matrix(BF16, 64, 64, 0, 1), "one of its strides is 0"),
    (Matrix(BF16, 64, 64, 2**39, 1), r"below 2\^40 bytes"),
]


@pytest.mark.parametrize(("a", "rule"), FAULTS)
def test_an_operand_that_tma_cannot_read_is_repacked(a, rule):
    validated = validate(problem(64, 64, 64, a=a), TMA)
    assert [repack.operand for repack in validated.repacks] == ["a"]
    assert validated.problem.a.matrix.row_major == a.row_major
    assert not validate(problem(64, 64, 64, a=a), ANY).repacks


@pytest.mark.parametrize(("a", "rule"), FAULTS)
def test_forced_onto_tma_unrepacked_it_names_the_rule(a, rule):
    hopper, unrepacked = REGISTRY["sm90"], Validated(problem(64, 64, 64, a=a), ())
    candidate = Candidate(0.0, hopper, TMA, unrepacked, Choice(GENERAL))
    with pytest.raises(UnusableError, match=f"^a: .*{rule}"):
        realise(candidate, ARCHS["sm_90"])


@pytest.mark.parametrize(
    ("unusable", "requirements", "rule"),
    [
        (problem(8, 8, 8, dtype=torch.float64), ANY, "not float64"),
        (problem(1, 1, 8, batch=(2**31,)), ANY, r"at most 2\^30 blocks"),
        (problem(8, 8, 2**20), TMA._replace(max_extent=2**19), "K must be at most 524288"),
        (problem(8, 8, 8, a=Matrix(BF16, 8, 8, 8, 1, alignment=1)), ANY, "a: its address"),
    ],
)
def test_what_no_copy_can_mend_is_unusable(unusable, requirements, rule):
    with pytest.raises(UnusableError, match=rule):
        validate(unusable, requirements)


@pytest.mark.parametrize(
    "a", [Matrix(BF16, 32, 1, 1, 1), Matrix(BF16, 1, 33, 7, 1), Matrix(BF16, 1, 1, 0, 0)]
)
def test_strides_of_size_1_dimensions_do_not_count(a):
    assert not validate(normalise(problem(a.rows, 64, a.cols, "nn", a=a)), TMA).repacks


def test_long_lines_are_padded_to_128_bytes_and_broadcasts_are_not_copied():
    shared = Matrix(BF16, 1001, 203, 203, 1, (0,))
    (repack,) = validate(problem(64, 203, 1001, "tn", batch=(5,), b=shared), TMA).repacks
    assert repack.packed == Matrix(BF16, 1001, 203, 256, 1, (0,))
    assert repack.bytes == 1001 * 512


@seeded
@given(problems)
def test_a_repacked_problem_meets_every_rule_of_tma(original):
    repacked, repacks = validate(original, TMA)
    assert len(repacked.batch) <= 2
    for matrix in repacked.a.matrix, repacked.b.matrix:
        unit, pitch = sorted((matrix.row_stride, matrix.col_stride))
        assert (unit, matrix.alignment) == (1, 16)
        assert all(s * matrix.dtype.itemsize % 16 == 0 for s in (pitch, *matrix.batch_strides))
    for name in "m", "n", "k", "batch_count":
        assert getattr(repacked, name) == getattr(original, name)
    for repack in repacks:
        assert repack.packed.span(repack.batch) * repack.packed.dtype.itemsize <= repack.bytes
    assert not validate(repacked, TMA).repacks


@seeded
@given(problems)
def test_every_line_starts_on_a_whole_vector(original):
    for matrix in original.matrices.values():
        width = vector_width(matrix)
        assert matrix.alignment % (width * matrix.dtype.itemsize) == 0
        strides = [matrix.row_stride, matrix.col_stride, *matrix.batch_strides]
        assert width == 1 or [s for s in strides if s % width] == [1]


def test_tma_does_not_store_a_line_that_ends_inside_a_vector():
    assert tma_can_store(Matrix(BF16, 64, 248, 256, 1))
    assert not tma_can_store(Matrix(BF16, 64, 251, 256, 1))


def test_index_width_follows_the_furthest_offset():
    assert needs_wide_offsets((), Matrix(BF16, 17, 64, 2**27, 1))
    assert needs_wide_offsets((8209,), Matrix(BF16, 512, 512, 512, 1, (2**18,)))
    assert not needs_wide_offsets((2**20,), Matrix(BF16, 512, 512, 512, 1, (0,)))
