"""Torch's 8-bit and grouped operators under `enable`."""

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

import hybrid
from tests.hybrid.eight_bit import (
    BF16,
    E4M3,
    GROUPED,
    K,
    M,
    N,
    grouped_reference,
    offsets,
    operands,
    powers,
    restored,
    scaled_grouped_reference,
)
from tests.hybrid.pytorch import (
    assert_all_exact,
    doubled,
    expect_ours,
    small,
    through,
    with_gradients,
)
from tests.support import ARCH, DEVICE, HAS_GPU, assert_exact, expect_calls, runs_triton

pytestmark = runs_triton
aten = torch.ops.aten
TENSOR, ROWS = ScalingType.TensorWise, ScalingType.RowWise
LINES, SQUARES = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
ENDS = [16, 32, 48]  # torch's own kernels need whole 16 bytes in each group


@pytest.fixture(autouse=True, scope="module")
def _kernels_to_override():
    """Some operators have none for the CPU, where our kernels are interpreted."""

    def missing(*_args, **_kwargs):
        raise NotImplementedError("torch has no CPU kernel")

    with torch.library._scoped_library("aten", "IMPL") as library:
        for packet in aten._scaled_mm_v2, aten._scaled_grouped_mm, aten._scaled_grouped_mm_v2:
            for op in (getattr(packet, name) for name in packet.overloads()):
                if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
                    library.impl(op, missing, "CPU")
        yield


def scale_for(recipe, lines, k):
    """For an operand of (lines, k): a scale in that orientation, with the strides torch wants."""
    if recipe == LINES:
        return powers(k // 128, lines).T
    return powers(
        *{TENSOR: (1, 1), ROWS: (lines, 1), SQUARES: (-(-lines // 128), k // 128)}[recipe]
    )


def as_v2_wants(recipe, scale, is_b):
    if recipe == SQUARES:  # K comes first, and is padded to four blocks
        return functional.pad(scale, (0, -scale.shape[1] % 4), value=64).T
    return scale.T if is_b and recipe == ROWS else scale


def scaled(version, of_a, of_b):
    is_blocked = LINES in (of_a, of_b)
    # The first version does not pad, so torch's own result needs whole fours of blocks.
    m, k, n = (256, 512 if version == 1 else 384, 256) if is_blocked else (M, K, N)
    if is_blocked and not HAS_GPU:
        m, k, n = 136 if of_a == SQUARES else 16, 256, 136 if of_b == SQUARES else 16
    (a, b), scale_a, scale_b = (
        operands((m, k), (k, n)),
        scale_for(of_a, m, k),
        scale_for(of_b, n, k),
    )
    expected = restored(a, scale_a) @ restored(b, scale_b.T)
    if version == 1:
        return lambda: torch._scaled_mm(a, b, scale_a, scale_b.T, out_dtype=BF16), expected
    scale_a, scale_b = as_v2_wants(of_a, scale_a, False), as_v2_wants(of_b, scale_b, True)
    return lambda: functional.scaled_mm(a, b, scale_a, of_a, scale_b, of_b), expected


def scaled_into_out(version):
    (a, b), scale, bias, out = operands(), powers(), small(N), small(0)
    expected = restored(a, scale) @ restored(b, scale) + bias
    if version == 1:
        return lambda: torch._scaled_mm(a, b, scale, scale, bias, None, BF16, out=out), expected
    recipe = [scale], [TENSOR.value], []
    return lambda: torch._scaled_mm_v2(a, b, *recipe, *recipe, bias, BF16, out=out), expected


def integers(has_out):
    a, b = operands(dtype=torch.int8)
    keywords = {"out": small(M, N, dtype=torch.int32)} if has_out else {}
    return lambda: torch._int_mm(a, b, **keywords), a.double() @ b.double()


def grouped(form):
    (a, b), offs = operands(*GROUPED[form][:2], BF16), None if form == "batch" else offsets(ENDS)
    expected = grouped_reference(a.double(), b.double(), ENDS)
    return lambda: functional.grouped_mm(a, b, offs=offs), expected


def scaled_grouped(version, form):
    (a, b), offs = operands(*GROUPED[form][:2]), offsets(ENDS)
    of_a, of_b = (powers(*shape) for shape in GROUPED[form][2:])
    expected = scaled_grouped_reference(a, b, of_a, of_b, ENDS)
    if version == 1:
        return lambda: torch._scaled_grouped_mm(a, b, of_a, of_b, offs, out_dtype=BF16), expected
    return lambda: functional.scaled_grouped_mm(a, b, of_a, ROWS, of_b, ROWS, offs=offs), expected


RECIPES = (TENSOR, TENSOR), (ROWS, ROWS), (LINES, SQUARES), (SQUARES, LINES), (LINES, LINES)
CASES = [
    *((scaled, version, *recipes) for version in (1, 2) for recipes in RECIPES),
    *((scaled_into_out, version) for version in (1, 2)),
    *((integers, has_out) for has_out in (False, True)),
    *((grouped, form) for form in GROUPED),
    (scaled_grouped, 1, "ragged m"),
    (scaled_grouped, 1, "ragged k"),
    (scaled_grouped, 2, "ragged m"),
]
each_case = pytest.mark.parametrize(
    "case",
    CASES,
    ids=lambda c: "-".join([c[0].__name__, *(str(getattr(x, "name", x)) for x in c[1:])]),
)


@each_case
def test_torchs_operators_reach_our_kernels(case):
    call, expected = case[0](*case[1:])
    with through("enabled"), expect_ours(1):
        result = call()
    assert result.dtype == (torch.int32 if case[0] is integers else BF16)
    assert result.is_contiguous()
    assert_exact(result, expected)


@pytest.mark.gpu
@pytest.mark.skipif(HAS_GPU and ARCH.name != "sm_90", reason="torch has them all only on Hopper")
@each_case
def test_torch_reads_these_arguments_as_we_do(case):
    call, expected = case[0](*case[1:])
    with through("enabled", "torch"), expect_calls("torch"):
        assert_exact(call(), expected)


def test_sizes_and_layouts_that_torch_refuses():
    a, b, scale = small(5, 37, dtype=E4M3), small(37, 11, dtype=E4M3), powers()
    with through("enabled"), expect_ours(1):
        result = torch._scaled_mm(a, b, scale, scale, out_dtype=BF16)
    assert_exact(result, restored(a, scale) @ restored(b, scale))


def test_a_grouped_result_has_torchs_padded_rows():
    (a, b), offs = operands((M, K), (3, K, 12), BF16), offsets(ENDS)
    with through("enabled"), expect_ours(1):
        result = torch._grouped_mm(a, b, offs)
    assert result.stride() == torch._grouped_mm(a, b, offs).stride() == (16, 1)
    assert_exact(result, grouped_reference(a.double(), b.double(), ENDS))


@pytest.mark.skipif("out" not in aten._grouped_mm.overloads(), reason="this torch lacks it")
def test_a_grouped_product_into_out():
    (a, b), out = operands((M, K), (3, K, N), BF16), small(M, N)
    with through("enabled"), expect_ours(1):
        assert torch._grouped_mm(a, b, offsets(ENDS), out=out) is out
    assert_exact(out, grouped_reference(a.double(), b.double(), ENDS))


def test_torchs_backward_pass_comes_to_us_with_the_options_of_its_forward():
    (a, b), offs = operands((M, K), (3, K, N), BF16, grad=True), offsets(ENDS)

    def multiply(a, b):
        with hybrid.options(backend="triton"):
            return torch._grouped_mm(a, b, offs)

    with through("enabled", "torch"), expect_calls("triton", 3):
        results = with_gradients(multiply, a, b)
    expected = with_gradients(lambda a, b: grouped_reference(a, b, ENDS), *doubled([a, b]))
    assert_all_exact(results, expected)


def unswizzled_mxfp8():
    scale = torch.full((128, 4), 127, dtype=torch.uint8, device=DEVICE).view(torch.float8_e8m0fnu)
    recipe, swizzle = ScalingType.BlockWise1x32, SwizzleType.NO_SWIZZLE
    a, b = operands((128, 128), (128, 128))
    return functional.scaled_mm(a, b, scale, recipe, scale, recipe, swizzle, swizzle)


OTHERS = {
    "unswizzled MXFP8": unswizzled_mxfp8,
    "an FP8 result": lambda: torch._scaled_mm(*operands(), powers(), powers()),
    "no scaling": lambda: torch._scaled_mm(*operands(), powers(5, 1), powers(), out_dtype=BF16),
    "no such recipe": lambda: functional.scaled_mm(
        *operands(), powers(M, 1), TENSOR, powers(), TENSOR
    ),
    "scaled int8": lambda: torch._scaled_mm(
        *operands(dtype=torch.int8), powers(), powers(), out_dtype=BF16
    ),
    "floats for int8": lambda: torch._int_mm(*operands(dtype=BF16)),
    "int64 offsets": lambda: torch._grouped_mm(*operands(dtype=BF16), offsets(ENDS).long()),
}


def outcome(call):
    torch.manual_seed(0)
    try:
        return call().float().nan_to_num().tolist()
    except (RuntimeError, ValueError) as error:
        return type(error), str(error).partition("\n")[0]


@pytest.mark.parametrize("name", OTHERS)
def test_the_rest_gets_torchs_result_or_error(name):
    expected = outcome(OTHERS[name])
    with through("enabled"), expect_calls("torch"):
        assert outcome(OTHERS[name]) == expected
