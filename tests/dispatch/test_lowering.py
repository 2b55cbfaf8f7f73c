"""torch.matmul's shape rules, and that simplifying a problem never changes what it computes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybrid.dispatch.problem.lowering import Layout, lower, result_shape
from hybrid.dispatch.problem.validation import normalise
from tests.dispatch.problems import operand_layouts, seeded

shapes = st.lists(st.integers(0, 3), max_size=4)


@seeded
@given(shapes, shapes)
def test_shapes_and_their_errors_are_torchs(a, b):
    try:
        expected = torch.matmul(torch.empty(a), torch.empty(b)).shape
    except RuntimeError:
        with pytest.raises(RuntimeError, match=r"a and b|of a"):
            result_shape(a, b)
    else:
        assert result_shape(a, b) == expected


@seeded
@given(operand_layouts(largest=4))
def test_the_problem_addresses_the_same_elements(layouts):
    memory = [torch.randn(2**18, dtype=torch.float64) for _ in layouts]
    a, b, out = (x.as_strided(at.shape, at.strides) for x, at in zip(memory, layouts, strict=True))
    problem = normalise(lower(*layouts))
    seen_a, seen_b, seen_out = (
        x.as_strided(
            (*problem.batch, m.rows, m.cols), (*m.batch_strides, m.row_stride, m.col_stride)
        )
        for x, m in zip(memory, problem.matrices.values(), strict=True)
    )
    seen_out.copy_(seen_a @ seen_b)
    torch.testing.assert_close(out, a @ b)


def meta(*shape):
    return torch.empty(shape, device="meta")


@pytest.mark.parametrize(
    ("a", "b", "batch", "m"),
    [
        (meta(2, 3, 5, 8), meta(8, 16), (), 30),
        (meta(7, 1, 8), meta(8, 16), (), 7),
        (meta(2, 3, 5, 8), meta(2, 3, 8, 16), (6,), 5),
        (meta(2, 3, 5, 8), meta(2, 1, 8, 16), (2,), 15),
        (meta(2, 5, 3, 8).transpose(1, 2), meta(2, 3, 8, 16), (2, 3), 5),
        (meta(5, 8), meta(4, 8, 16), (4,), 5),
    ],
)
def test_batches_merge_and_fold_into_rows(a, b, batch, m):
    problem = lower(Layout.of(a), Layout.of(b), Layout.of(meta(*result_shape(a.shape, b.shape))))
    assert (problem.batch, problem.m) == (batch, m)
