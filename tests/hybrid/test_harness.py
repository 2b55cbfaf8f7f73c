"""8-bit and grouped shapes in the harness: their operands, their reference and torch's calls."""

import itertools

import pytest
import torch

import hybrid
from hybrid.cli.harness import contest, equivalents, samples, timing, tuner
from hybrid.cli.harness.contest import Contender, Outcome
from hybrid.cli.harness.equivalents import AS_GIVEN, LOOPED, PADDED
from hybrid.cli.harness.planning import request_for
from hybrid.cli.harness.samples import Arguments, dequantised, group_sizes
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.options import Options, changed, using
from tests.support import ARCH, DEVICE, HAS_GPU, runs_triton

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
CPU = torch.device("cpu")


def fp8(m, n, k, op, batch=1, layout="nt", **fields):
    return Shape(m, n, k, batch, E4M3, layout, op=op, **fields)


# With the equivalent that torch has on Hopper.
DENSE = {
    fp8(48, 64, 96, "scaled_tensor_fast"): AS_GIVEN,
    fp8(48, 64, 96, "scaled_row_bias"): AS_GIVEN,
    fp8(48, 64, 96, "scaled_row_tensor"): AS_GIVEN,
    fp8(48, 272, 512, "scaled_block"): AS_GIVEN,
    fp8(48, 64, 512, "scaled_1x128_accumulate"): AS_GIVEN,
    fp8(48, 64, 96, "scaled_tensor", align_a=1): PADDED,
    fp8(45, 67, 99, "scaled_row_bias", layout="nn"): PADDED,
    fp8(45, 131, 259, "scaled_block", layout="tn"): PADDED,
    fp8(45, 67, 259, "scaled_1x128_bias_accumulate"): PADDED,
    Shape(48, 64, 96, dtype=E5M2, layout="nt", op="scaled_row"): None,
}
GROUPED = {
    Shape(50, 24, 32, 4, layout="nt", op="grouped"): AS_GIVEN,
    Shape(24, 32, 50, 3, layout="tn", op="grouped_k"): AS_GIVEN,
    Shape(24, 72, 32, 3, "float16", op="grouped_n"): LOOPED,
    Shape(50, 23, 33, 4, op="grouped"): LOOPED,
    fp8(50, 32, 48, "grouped_scaled_row", 4): AS_GIVEN,
    fp8(32, 48, 112, "grouped_k_scaled_row", 3): AS_GIVEN,
    fp8(32, 48, 64, "scaled_row", 3): AS_GIVEN,
    fp8(50, 144, 160, "grouped_scaled_block", 3): None,
}
INT8 = {
    Shape(48, 64, 96, dtype="int8", layout="nt"): AS_GIVEN,
    Shape(5, 67, 99, dtype="int8"): PADDED,
    Shape(48, 64, 96, dtype="int8", layout="nt", op="scaled_row_bias"): AS_GIVEN,
    Shape(48, 64, 96, 2, dtype="int8", layout="nt"): None,
}
TORCHS = DENSE | GROUPED | INT8


def hoppers_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, use_fast_accum):
    """The rules of torch's CUDA kernels, which its CPU kernel does not share."""
    (m, k), n, blocks = a.shape, b.shape[1], -(-a.shape[1] // 128)
    if k % 16 or n % 16 or a.stride(1) != 1 or b.stride(0) != 1 or a.dtype == torch.float8_e5m2:
        raise RuntimeError("refused")
    assert a.data_ptr() % 16 == b.data_ptr() % 16 == 0
    assert bias is None or bias.dtype == out_dtype != torch.float32
    if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
        assert (scale_a.is_contiguous(), scale_b.is_contiguous()) == (True, True)
    elif (scale_a.numel(), scale_b.numel()) != (1, 1):
        assert (scale_a.shape, scale_a.stride(), m % 4, blocks % 4) == ((m, blocks), (1, m), 0, 0)
        width = 1 if scale_b.shape[1] == n else 128
        assert scale_b.stride() == ((n, 1) if width == 1 else (1, blocks))
        scale_a = scale_a.repeat_interleave(128, 1)[:, :k]
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(width, 1)[:k, :n]
    product = (a.float() * scale_a) @ (b.float() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


@pytest.mark.parametrize("shape", DENSE, ids=str)
def test_torch_gets_the_layouts_that_it_needs(shape, monkeypatch):
    monkeypatch.setattr(equivalents, "scaled_mm", hoppers_scaled_mm)
    assert_baseline(shape, CPU)


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU or ARCH.name != "sm_90", reason="the table is of Hopper's rules")
@pytest.mark.parametrize("shape", TORCHS, ids=str)
def test_torchs_own_kernels_agree_with_the_reference(shape):
    assert_baseline(shape, torch.device("cuda"))


@pytest.mark.parametrize("shape", [s for s in GROUPED if not s.work.scaling], ids=str)
def test_torch_multiplies_the_same_groups(shape):
    assert_baseline(shape, CPU)


def assert_baseline(shape, device):
    _, outcome, calls = contest.baseline_for(shape, samples.operands(shape, device))
    assert (outcome.kernel if calls else None) == TORCHS[shape], outcome
    assert outcome.declined if not calls else outcome.error < 2**-8


@pytest.mark.parametrize("shape", [s for s in TORCHS if s.work.scaling], ids=str)
def test_quantised_operands_fill_their_range_and_stand_for_normal_values(shape):
    given = Arguments(*samples.operands(shape, CPU))
    for stored, values in zip(given[:2], dequantised(shape, given), strict=True):
        info = torch.finfo if stored.is_floating_point() else torch.iinfo
        assert stored.float().abs().max() == info(stored.dtype).max
        assert float(values.std()) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("op", ["scaled_row", "scaled_block", "scaled_1x128"])
def test_a_result_with_misplaced_scales_is_wrong(op):
    shape = fp8(48, 256, 512, op)
    given = Arguments(*samples.operands(shape, CPU))
    reference = contest.reference_for(shape, given)
    for scale_b, is_right in (given.scale_b, True), (given.scale_b.flip(1), False):
        a, b = dequantised(shape, given._replace(scale_b=scale_b))
        assert (reference.judge((a @ b).bfloat16()).fault is None) == is_right


def test_int8_must_be_exact():
    shape = Shape(48, 64, 4096, dtype="int8")
    a, b, _ = operands = samples.operands(shape, CPU)
    reference, result = contest.reference_for(shape, operands), a.int() @ b.int()
    assert reference.judge(result) == (0, None)
    result[3, 5] += 1
    assert reference.judge(result).fault == "1 of its elements are wrong"


def test_every_input_set_has_the_same_uneven_groups():
    shape = Shape(512, 8, 8, 128, layout="nt", op="grouped")
    sizes = group_sizes(shape)
    assert (len(sizes), sum(sizes), min(sizes)) == (128, 512, 0)
    assert max(sizes) >= 8
    for *_, offs in timing.input_sets(shape, CPU, most=2):
        assert offs.tolist() == list(itertools.accumulate(sizes))


@pytest.mark.parametrize(
    ("op", "layout"), [("grouped", "tn"), ("grouped_n", "nt"), ("ragged_k", "nt")]
)
def test_groups_start_where_torchs_kernels_need_them_to(op, layout):
    sizes = group_sizes(Shape(203, 203, 203, 5, layout=layout, op=op))
    assert sum(sizes) == 203
    assert not any(size % 16 for size in sizes[:-1])


def test_a_call_that_torch_refuses_is_still_judged_and_timed(monkeypatch):
    def exact(*operands):
        return torch.mm(*dequantised(shape, Arguments(*operands))).bfloat16()

    shape = Shape(48, 64, 96, dtype=E5M2, layout="nt", op="scaled_row")
    monkeypatch.setattr(equivalents, "scaled_mm", hoppers_scaled_mm)
    monkeypatch.setattr(timing, "input_sets", lambda *where: [samples.operands(*where)])
    monkeypatch.setattr(timing, "record", lambda call, *_: call)
    monkeypatch.setattr(timing, "race", lambda recordings, _: [5] * len(recordings))
    contenders = Contender("right", "", exact), Contender("wrong", "", lambda *x: -exact(*x))
    torchs, right, wrong = contest.compare(shape, contenders, CPU)
    assert (torchs.us, torchs.fault, torchs.declined) == (None, "RuntimeError: refused", True)
    assert (right.us, right.speedup_over(torchs), wrong.failed) == (5, None, True)


@pytest.mark.parametrize(
    ("shape", "label", "winner"),
    [
        (Shape(64, 64, 64, dtype="int8"), AS_GIVEN, "torch"),
        (Shape(64, 64, 64, dtype="int8"), PADDED, "cute"),
        (Shape(64, 64, 64, dtype="int8", op="scaled_row"), AS_GIVEN, "cute"),
        (Shape(64, 64, 64, 1, "float8_e4m3fn", "nt", op="scaled_row"), AS_GIVEN, "torch"),
        (Shape(64, 64, 64, 4, op="grouped"), AS_GIVEN, "cute"),
    ],
    ids=str,
)
def test_torch_wins_a_tuning_only_where_it_would_run_what_was_timed(shape, label, winner):
    with hybrid.options(arch="sm_90"):
        asked = request_for(shape)
    assert tuner.winner(asked, [Outcome("torch", label, 1), Outcome("cute", "k", 2)]).name == winner


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(shape, marks=runs_triton, id=str(shape))
        for shape in (
            fp8(45, 67, 259, "scaled_1x128_bias_accumulate"),
            fp8(50, 32, 48, "grouped_scaled_row", 4),
            Shape(48, 64, 96, dtype="int8", layout="nt"),
        )
    ],
)
def test_the_dispatcher_and_a_given_plan_pass_on_the_same_operands(shape):
    device = torch.device(DEVICE, 0) if HAS_GPU else CPU
    with using(changed(backend="triton")):
        request = request_for(shape, device)
        planned = tuner.contender(request.plan(), shape, request)
    operands = samples.operands(shape, device)
    reference = contest.reference_for(shape, operands)
    for contender in contest.ours("", shape, device, Options(backend="triton")), planned:
        assert contest.verify(contender, operands, reference).fault is None
