"""The shapes file and the commands' harness, for microscaled operands and quantised weights."""

import pytest

import hybrid
from hybrid.cli import shapes
from hybrid.cli.harness import contest, samples
from hybrid.cli.harness.planning import request_for
from hybrid.cli.harness.public import public_call
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.options import Options
from tests.support import DEVICE, on_gpu_but, runs_triton

pytestmark = runs_triton
KINDS = [
    {"dtype": "mxfp8_e5m2 by mxfp8", "layout": "nt"},
    {"dtype": "mxfp4", "layout": "nt", "op": "scaled_swizzled_bias"},
    {"dtype": "nvfp4", "layout": "nt", "op": "grouped_scaled_micro_tensor", "batch": "3"},
    {"dtype": "nvfp4"},
    {"op": "weights_int4_g128"},
    {"dtype": "fp16", "op": "weights_uint8_g32_bias_swiglu"},
    {"op": "weights_nvfp4_gelu_residual"},
    {"op": "grouped_weights_mxfp4", "batch": "3"},
    {"op": "weights_fp8", "batch": "2"},
]


@pytest.mark.parametrize("kind", on_gpu_but(KINDS, 1, 5), ids=lambda kind: " ".join(kind.values()))
def test_a_listed_call_is_made_judged_and_recorded(kind, tmp_path):
    shape = shapes.parse("20", "48", "160", **kind)
    assert Shape.of(request_for(shape).problem) == shape
    shapes.record(tmp_path / "shapes.csv", {shape: 1})
    assert shapes.read(tmp_path / "shapes.csv") == [shape]

    operands, public = samples.operands(shape, DEVICE), public_call(shape)
    reference = contest.reference_for(shape, operands)
    ours = contest.ours("hybrid", shape, operands[0].device, Options("triton"))
    assert contest.verify(ours, operands, reference).fault is None
    with hybrid.options(backend="triton"):
        result = public.call(*public.arguments(samples.Arguments(*operands)))
    assert reference.judge(result).fault is None
    assert reference.judge(result.roll(1, -1)).fault


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ({"op": "weights_int4_g48"}, "group_size"),
        ({"op": "weights_int4", "dtype": "fp32"}, "needs bfloat16 or float16"),
        ({"op": "weights_int4", "layout": "nn"}, "layout must be one of nt"),
        ({"op": "scaled_micro", "dtype": "fp8"}, "are for mxfp8"),
        ({"op": "scaled_row", "dtype": "mxfp8"}, "are for mxfp8"),
        ({"op": "grouped_scaled_swizzled", "dtype": "mxfp8"}, "plain scales"),
        ({"dtype": "mxfp4"}, "k must be even"),
    ],
)
def test_a_call_that_cannot_be_is_refused(kind, message):
    with pytest.raises(ValueError, match=message):
        shapes.parse("20", "48", "161", **kind)
