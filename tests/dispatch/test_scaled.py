"""Scaled and int8 products as the dispatcher sees them: checks, plans, and guards around a run."""

import re
from dataclasses import replace

import pytest
import torch

import hybrid
from hybrid.dispatch.problem import Matrix
from hybrid.dispatch.runtime import copies
from hybrid.ops import calls
from tests import support
from tests.dispatch.problems import meta, plan_on
from tests.quantised import BF16, E4M3, E5M2, FP32, INT8, SCALINGS, factors_for, wide_values
from tests.support import (
    DEVICE,
    assert_exact,
    by_kernel,
    expect_calls,
    integers,
    request_of,
    scaled_request,
)

gpu = pytest.mark.gpu


def scaled_gemm(*tensors, **keywords):
    return by_kernel(calls.scaled(*tensors, **keywords), keywords.get("out"))


def request(m=300, n=203, k=1001, scales=((), ()), layout="nt", dtype=E4M3, **changes):
    a, b = meta(m, k, dtype=dtype, layout=layout[0]), meta(k, n, dtype=dtype, layout=layout[1])
    arguments = {"a": a, "b": b, "scale_a": meta(*scales[0]), "scale_b": meta(*scales[1])}
    return scaled_request(**arguments | changes)


def inputs(m, n, k, scaling="row", layout="nt"):
    """(a, b, scale_a, scale_b), and the float64 result."""
    a, b = integers((m, k), E4M3, layout[0]), integers((k, n), E4M3, layout[1])
    (scale_a, left), (scale_b, right) = map(factors_for, (a, b), SCALINGS[scaling])
    return (a, b, scale_a, scale_b), left @ right


@pytest.fixture(params=support.BACKENDS)
def backend(request):
    with hybrid.options(backend=request.param):
        yield request.param


@pytest.mark.parametrize(
    ("k", "scales", "words"),
    [
        (1001, ((), (1, 1)), "tensor scales"),
        (1001, ((300, 1), (1,)), "row scales"),
        (1001, ((300, 1), (1, 203)), "row and column scales"),
        (1001, ((300, 8), (8, 2)), "1x128 by 128x128 scales"),
        (1001, ((300, 8), (8, 203)), "1x128 by 1x128 scales"),
        (128, ((300, 1), (1, 2)), "1x128 by 128x128 scales"),
    ],
)
def test_the_scaling_follows_from_the_shapes(k, scales, words):
    assert str(request(k=k, scales=scales).problem).endswith(f"float8_e4m3fn nt, {words}")


def test_scales_keep_their_strides():
    problem = request(scale_a=meta(8, 600)[:, ::2].T, scale_b=meta(2).expand(8, 2)).problem
    assert problem.a.scales.matrix == Matrix(FP32, 300, 8, 2, 600, (), 16)
    assert problem.b.scales.matrix == Matrix(FP32, 8, 2, 0, 1, (), 16)
    assert problem.traffic_bytes == 1001 * (300 + 203) + 2 * 300 * 203 + 4 * 8 * (300 + 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"scales": ((300,), (8, 2))},
            "These would: one element, on either side (per tensor); (300, 1) with (1, 203) (rows "
            "and columns); (300, 8) with (8, 2) (1x128 by 128x128 blocks); (300, 8) with (8, 203)",
        ),
        ({"scales": ((300, 8), ())}, "scale_a (300, 8) and scale_b () fit no scaling"),
        ({"scales": ((300, 8), (8, 2)), "dtype": INT8}, "fit no scaling of int8"),
        ({"scale_b": meta(dtype=BF16)}, "scale_b must be float32, not bfloat16"),
        ({"scale_a": torch.ones(())}, "scale_a must be on a's device, meta, not cpu"),
        ({"a": meta(300, 1001, dtype=INT8)}, "or both be int8, not int8 and float8_e4m3fn"),
        ({"a": meta(2, 300, 1001, dtype=E4M3)}, "must have 2 dimensions, not 3 and 2"),
        ({"a": meta(300, 1000, dtype=E4M3)}, "has K = 1000"),
        ({"bias": meta(300)}, "bias (300,) does not broadcast to (300, 203)"),
        ({"bias": meta(203, dtype=E4M3)}, "bias must be bfloat16, float16 or float32"),
        ({"out_dtype": E4M3}, "out_dtype must be bfloat16, float16 or float32"),
        ({"out": meta(300, 203), "out_dtype": torch.half}, "out must have dtype torch.float16"),
        ({"out": meta(203, 300)}, "out must have shape (300, 203)"),
        ({"out": meta(300, 203, dtype=BF16), "accumulate": True}, "a float32 out, not bfloat16"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        request(**changes)


def test_a_number_is_not_a_scale():
    (a, b, _, scale_b), _ = inputs(4, 4, 4)
    with pytest.raises(TypeError, match="scale_a must be a Tensor, not float"):
        scaled_gemm(a, b, 1.0, scale_b)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize(
    ("sizes", "layout", "words"),
    [
        ((4096, 4096, 4096), "nt", []),
        ((4095, 4097, 4099), "nt", ["a: padded", "b: padded"]),
        ((4096, 4096, 4096), "tn", ["a: transposed", "b: transposed"]),
    ],
)
def test_a_plan_shows_the_repacks_of_a_large_product(sizes, layout, words, arch):
    shown = str(plan_on(arch, request(*sizes, layout=layout)))
    assert re.findall(r"(\w: \w+) copy of", shown) == words


@pytest.mark.parametrize(
    ("m", "scale_a", "scale_b", "words"),
    [
        (4096, meta(32, 4096).T, meta(32, 32), []),
        (4095, meta(32, 4096).T[:4095], meta(32, 32).T, []),
        (4095, meta(32, 4095).T, meta(32, 32), ["scale_a: padded"]),
        (4096, meta(4096, 32), meta(32, 4096), ["scale_a: transposed"]),
        (4096, meta(4096, 32), meta(4096, 32).T, ["scale_a: transposed", "scale_b: transposed"]),
        (64, meta(64, 32), meta(32, 32), []),
    ],
)
def test_block_scales_are_packed_where_that_pays(m, scale_a, scale_b, words):
    plan = plan_on("sm_90", request(m, 4096, 4096, scale_a=scale_a, scale_b=scale_b))
    assert re.findall(r"(\w+: \w+) copy of", str(plan)) == words
    assert plan.config.spec.block_scales.are_packed[0] == (m > 64)


@pytest.mark.parametrize(
    ("arch", "changes", "traits"),
    [
        ("sm_80", {}, (True, None)),
        ("sm_86", {"scales": ((300, 8), (8, 2))}, (True, 128)),
        ("sm_89", {}, (False, 128)),
        ("sm_90", {}, (False, 128)),
        ("sm_90", {"fast_accum": True}, (False, None)),
        ("sm_90", {"fast_accum": True, "scales": ((300, 8), (8, 2))}, (False, 128)),
        ("sm_100", {}, (False, None)),
        ("sm_80", {"dtype": INT8}, (False, None)),
    ],
)
def test_which_gpus_decode_and_which_promote(arch, changes, traits):
    config = plan_on(arch, request(**changes), backend="triton").config
    assert (config.decodes, config.promote_every) == traits


def test_batch_invariant_plans_do_not_depend_on_m():
    requests = (request(m, layout="nn") for m in (2, 300, 8192))
    plans = [plan_on("sm_80", r, batch_invariant=True) for r in requests]
    assert len({(plan.config, plan.label) for plan in plans}) == 1


@pytest.mark.parametrize(
    ("arch", "taker"), [("sm_89", "torch"), ("sm_90", "cute"), ("sm_100", "torch")]
)
def test_only_faster_takes_only_hoppers(arch, taker):
    cautious = replace(request(512, 512, 512), only_faster=True)
    assert plan_on(arch, cautious).backend == taker


@pytest.mark.parametrize(
    ("dtype", "keywords", "reason"),
    [
        (E5M2, {}, "only with scales"),
        (INT8, {}, "into int32, not int8"),
        (INT8, {"out_dtype": torch.int32, "scaled": True}, "takes no alpha"),
    ],
)
def test_other_products_of_bytes_go_to_torch(dtype, keywords, reason):
    x = meta(64, 64, dtype=dtype)
    plan = plan_on("sm_80", request_of(x, x, **keywords))
    assert plan.backend == "torch"
    assert reason in plan.rejected["triton"]


@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_an_empty_k_gives_the_bias(backend, scaling):
    a, b, bias = integers((5, 0), E4M3), integers((0, 7), E4M3), integers((7,), BF16)
    shapes = ((5, 0), (0, 1)) if scaling == "block" else ((), ())
    scales = (torch.ones(shape, device=DEVICE) for shape in shapes)
    assert_exact(hybrid.scaled_mm(a, b, *scales, bias=bias), bias.double().expand(5, 7))


@pytest.mark.parametrize("side", [2, 3])
def test_out_may_overlap_a_scale(backend, side):
    (*tensors,), reference = inputs(24, 136, 16)
    out = torch.zeros(24, 136, device=DEVICE)
    # The first tile's results land on factors that a later tile needs.
    tensors[side] = (out[0, :24, None] if side == 2 else out[:1]).copy_(tensors[side])
    with expect_calls(backend):
        scaled_gemm(*tensors, out=out)
    assert_exact(out, reference)


@pytest.mark.parametrize("chosen", support.BACKENDS[:1])
def test_without_memory_for_a_repack_the_copy_free_kernel_runs(chosen, monkeypatch):
    refused = []

    def refuse(repack, _device):
        refused.append(repack)
        raise torch.OutOfMemoryError("no memory for the copy")

    tensors, reference = inputs(128, 128, 515, "block", "nn")
    monkeypatch.setattr(copies, "allocate", refuse)
    with hybrid.options(backend=chosen, sm_count=1), expect_calls(chosen):
        assert_exact(scaled_gemm(*tensors), reference)
    assert refused


@gpu
def test_a_rows_bits_do_not_depend_on_the_batch():
    a, b = (torch.randn(size, 1024, device="cuda").to(E4M3) for size in (300, 256))
    one = torch.ones((), device="cuda")
    with hybrid.options(batch_invariant=True):
        few, all_rows = (scaled_gemm(x, b.T, one, one, out_dtype=FP32) for x in (a[:3], a))
    assert torch.equal(few, all_rows[:3])


@gpu
@pytest.mark.parametrize("chosen", [None, "triton"])
@pytest.mark.parametrize(("scaling", "dtype"), [("tensor", FP32), ("row", BF16), ("block", BF16)])
def test_fp8_is_as_accurate_as_torchs(scaling, dtype, chosen):
    capability = torch.cuda.get_device_capability()
    if capability < (8, 9) or (scaling == "block" and capability != (9, 0)):
        pytest.skip("torch has no such kernel on this GPU")
    for k in 1024, 8192, 32768:
        a, b = (torch.randn(2048, k, device="cuda").to(E4M3) for _ in range(2))
        b = b.T
        (scale_a, left), (scale_b, right) = map(factors_for, (a, b), SCALINGS[scaling])
        # torch wants fresh, dense scales, and those of blocks by columns.
        scales = [
            (x.new_empty(x.T.shape).T if scaling == "block" else x.new_empty(x.shape)).copy_(x)
            for x in (scale_a, scale_b)
        ]
        ours = scaled_gemm(a, b, *scales, out_dtype=dtype, backend=chosen)
        torchs, reference = torch._scaled_mm(a, b, *scales, out_dtype=dtype), left @ right
        error, torchs_error = ((wide_values(x) - reference).norm() for x in (ours, torchs))
        assert error <= 1.25 * torchs_error, f"K = {k}"
