"""The functions, and torch's own under `enable`, give torch's results and torch's errors."""

import math
import warnings

import pytest
import torch

import hybrid
from tests.hybrid.pytorch import TORCH, both_ways, doubled, expect_ours, small, through
from tests.support import (
    BACKENDS,
    DEVICE,
    HAS_GPU,
    assert_exact,
    assert_guards_intact,
    embedded,
    expect_calls,
    output_of,
    runs_triton,
)

pytestmark = runs_triton
BF16, F32 = torch.bfloat16, torch.float32

PRODUCTS = [
    ("matmul", [(8, 16), (16, 24)], {}),
    ("matmul", [(8, 16), (16,)], {}),
    ("matmul", [(16,), (16, 24)], {}),
    ("matmul", [(2, 8, 16), (16,)], {}),
    ("matmul", [(16,), (2, 16, 24)], {}),
    ("matmul", [(2, 8, 16), (16, 24)], {}),
    ("matmul", [(8, 16), (2, 16, 24)], {}),
    ("matmul", [(2, 1, 8, 16), (3, 16, 24)], {}),
    ("mm", [(7, 13), (13, 5)], {}),
    ("bmm", [(2, 8, 16), (2, 16, 24)], {}),
    ("addmm", [(24,), (8, 16), (16, 24)], {}),
    ("addmm", [(), (8, 16), (16, 24)], {"beta": -2}),
    ("addmm", [(8, 1), (8, 16), (16, 24)], {"alpha": 0.5}),
    ("addmm", [(8, 24), (8, 16), (16, 24)], {"alpha": 2, "beta": 0.25}),
    ("baddbmm", [(2, 1, 24), (2, 8, 16), (2, 16, 24)], {"alpha": -1}),
    ("baddbmm", [(8, 24), (2, 8, 16), (2, 16, 24)], {"beta": 3}),
    ("linear", [(2, 8, 16), (24, 16)], {}),
    ("linear", [(2, 8, 16), (24, 16), (24,)], {}),
    ("linear", [(16,), (24, 16), (24,)], {}),
    ("linear", [(8, 16), (16,)], {}),
]
EMPTY = [
    ("mm", [(0, 16), (16, 24)], {}),
    ("mm", [(8, 16), (16, 0)], {}),
    ("mm", [(8, 0), (0, 24)], {}),
    ("bmm", [(0, 8, 16), (0, 16, 24)], {}),
    ("matmul", [(2, 8, 0), (2, 0, 24)], {}),
    ("addmm", [(24,), (8, 0), (0, 24)], {"beta": 2}),
    ("baddbmm", [(24,), (2, 8, 0), (2, 0, 24)], {}),
    ("linear", [(8, 0), (24, 0), (24,)], {}),
]


def reference(name, inputs, keywords=None):
    return getattr(TORCH, name)(*doubled(inputs), **(keywords or {}))


@both_ways
@pytest.mark.parametrize(("name", "shapes", "keywords"), PRODUCTS, ids=str)
def test_values_and_strides(way, name, shapes, keywords):
    inputs = [small(*shape) for shape in shapes]
    with through(way) as functions, expect_ours(1):
        result = getattr(functions, name)(*inputs, **keywords)
    assert_exact(result, reference(name, inputs, keywords))
    assert result.stride() == getattr(TORCH, name)(*inputs, **keywords).stride()


def test_a_dot_product():
    a, b = small(16), small(16)
    with through("direct"), expect_ours(1):
        assert_exact(hybrid.matmul(a, b), a.double() @ b.double())


@both_ways
@pytest.mark.parametrize(("name", "shapes", "keywords"), EMPTY, ids=str)
def test_empty_dimensions(way, name, shapes, keywords):
    inputs = [small(*shape) for shape in shapes]
    with through(way) as functions:
        result = getattr(functions, name)(*inputs, **keywords)
    assert_exact(result, reference(name, inputs, keywords))


@both_ways
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "batch"), [("addmm", ()), ("baddbmm", (2,))])
def test_beta_of_zero_ignores_nans_between_calls_that_add(way, backend, name, batch):
    a, b, bias = small(*batch, 8, 16), small(*batch, 16, 24), small(24)
    with through(way, backend) as functions, expect_calls(backend, 3):
        calls = (bias, 1), (bias * math.nan, 0), (bias, 2)
        results = [getattr(functions, name)(x, a, b, beta=beta) for x, beta in calls]
    for result, (_, beta) in zip(results, calls, strict=True):
        assert_exact(result, a.double() @ b.double() + beta * bias)


@both_ways
def test_alpha_of_zero_is_torchs(way):
    a, b, bias = small(8, 16) * math.inf, small(16, 24), small(24)
    with through(way) as functions, expect_calls("torch"):
        result = functions.addmm(bias, a, b, alpha=0)
    assert_exact(result, torch.addmm(bias, a, b, alpha=0))


@both_ways
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("layout", "pad", "offset"), [("n", 0, 0), ("t", 8, 0), ("n", 3, 1)])
def test_strided_out(way, backend, layout, pad, offset):
    a, b, out = small(8, 16), small(16, 24), embedded((8, 24), BF16, layout, pad, offset)
    version, strides = out._version, out.stride()
    with through(way, backend) as functions, expect_calls(backend):
        assert functions.mm(a, b, out=out) is out
    assert (out._version, out.stride()) == (version + 1, strides)
    assert_exact(out, a.double() @ b.double())
    assert_guards_intact(out)


@both_ways
@pytest.mark.parametrize("size", [0, 5])
def test_out_is_resized_with_a_warning_unless_it_was_empty(way, size):
    a, b = small(2, 8, 16), small(2, 16, 24)
    for _ in range(2):
        out = small(size)
        with through(way) as functions, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            with expect_ours(1):
                assert functions.bmm(a, b, out=out) is out
        assert any("was resized" in str(warning.message) for warning in warned) == bool(size)
        assert_exact(out, a.double() @ b.double())


ALIASED = {
    "both operands": lambda f, x: f.mm(x, x.t(), out=x),
    "a shifted operand": lambda f, x: f.mm(x[:-1], x.clone(), out=x[1:]),
    "the addend": lambda f, x: f.addmm(x, x.clone(), x.clone(), out=x),
    "the transposed addend": lambda f, x: f.addmm(x.t(), x.clone(), x.clone(), out=x),
    "a broadcast row": lambda f, x: f.addmm(x[0], x.clone(), x.clone(), out=x),
}


@both_ways
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ALIASED)
def test_out_that_overlaps_an_input(way, backend, case):
    class WithoutOut:
        def __getattr__(self, name):
            return lambda *inputs, out: getattr(torch, name)(*inputs)

    x = small(136, 136)
    expected = ALIASED[case](WithoutOut(), x.double())
    with through(way, backend) as functions, expect_calls(backend):
        assert_exact(ALIASED[case](functions, x), expected)


@pytest.mark.parametrize("way", ["direct", pytest.param("enabled", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("mm", [(8, 16), (16, 24)]),
        ("bmm", [(2, 8, 16), (2, 16, 24)]),
        ("addmm", [(8, 24), (8, 16), (16, 24)]),
        ("baddbmm", [(2, 8, 24), (2, 8, 16), (2, 16, 24)]),
    ],
)
def test_a_float32_result_is_not_rounded(way, has_out, name, shapes):
    inputs = [small(*shape) * 101 for shape in shapes]
    expected = reference(name, inputs)
    keywords = {"out": torch.empty_like(expected, dtype=F32)} if has_out else {}
    with through(way) as functions, expect_ours(1):
        result = getattr(functions, name)(*inputs, F32, **keywords)
    assert result.dtype == F32
    assert_exact(result, expected)


def test_out_dtype_when_torch_multiplies():
    a, b = small(2, 8, 16) * 101, small(16, 24) * 101
    with torch.autocast(DEVICE, BF16):
        result = hybrid.matmul(a, b, out_dtype=F32, backend="torch")
    assert result.dtype == F32
    assert_exact(result, a.double() @ b.double())
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        hybrid.matmul(a, b, out_dtype=torch.float16)


@both_ways
@pytest.mark.parametrize("negated", range(4))
def test_negated_views(way, negated):
    tensors = [small(8, 24), small(8, 16), small(16, 24), small(8, 24)]
    tensors[negated] = torch._neg_view(tensors[negated])
    *inputs, out = tensors
    with through(way) as functions, expect_ours(1):
        functions.addmm(*inputs, out=out)
    assert_exact(out, reference("addmm", inputs))


UNCOVERED = {
    "float64": lambda x: x.double(),
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "sparse": lambda x: x.to_sparse() if len(x) == 8 else x,
    "symbolic zeros": lambda x: torch._efficientzerotensor(x.shape, device=DEVICE),
    "host integers": lambda x: x.long().cpu(),
}


@both_ways
@pytest.mark.parametrize("case", UNCOVERED)
def test_what_no_kernel_covers_is_torchs(way, case):
    a, b = (UNCOVERED[case](small(*shape, dtype=F32)) for shape in ((8, 16), (16, 24)))
    with through(way, backend=None) as functions:
        result = functions.matmul(a, b)
    assert torch.equal(result, a @ b)


@both_ways
def test_complex_scalars(way):
    c, a, b = (small(8, 8, dtype=torch.complex64) for _ in range(3))
    with through(way, backend=None) as functions, expect_calls("torch"):
        result = functions.addmm(c, a, b, alpha=2j, beta=1 - 1j)
    assert torch.equal(result, torch.addmm(c, a, b, alpha=2j, beta=1 - 1j))


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    rows, weight = [small(3, 16, dtype=F32), small(5, 16, dtype=F32)], small(8, 16, dtype=F32)
    result = hybrid.linear(torch.nested.nested_tensor(rows, layout=layout), weight)
    for part, x in zip(result.unbind(), rows, strict=True):
        assert_exact(part, x @ weight.T)


def test_meta_tensors_are_not_counted():
    a, b = small(2, 8, 16).to("meta"), small(16, 24).to("meta")
    with expect_ours(0):
        result = hybrid.matmul(a[:, 1:], b, out_dtype=F32, backend="triton")
    assert (result.shape, result.dtype, result.is_meta) == ((2, 7, 24), F32, True)


def inference_tensor(*shape):
    with torch.inference_mode():
        return small(*shape)


MISTAKES = {
    "K differs": lambda f: f.matmul(small(8, 16), small(8, 16)),
    "a scalar": lambda f: f.matmul(small(), small(8, 16)),
    "batches differ": lambda f: f.matmul(small(2, 8, 8), small(3, 8, 8)),
    "mm of a batch": lambda f: f.mm(small(2, 8, 8), small(8, 8)),
    "mm of a vector": lambda f: f.mm(small(8, 8), small(8)),
    "bmm of matrices": lambda f: f.bmm(small(8, 8), small(8, 8)),
    "bmm does not broadcast": lambda f: f.bmm(small(1, 8, 8), small(2, 8, 8)),
    "dtypes differ": lambda f: f.mm(small(8, 8), small(8, 8, dtype=F32)),
    "the addend's dtype": lambda f: f.addmm(small(8, dtype=F32), small(8, 8), small(8, 8)),
    "the addend's shape": lambda f: f.addmm(small(7), small(8, 8), small(8, 8)),
    "the addend's rank": lambda f: f.addmm(small(1, 8, 8), small(8, 8), small(8, 8)),
    "no addend": lambda f: f.addmm(None, small(8, 8), small(8, 8)),
    "baddbmm of matrices": lambda f: f.baddbmm(small(8), small(8, 8), small(8, 8)),
    "a complex alpha": lambda f: f.addmm(small(8), small(8, 8), small(8, 8), alpha=1j),
    "the weight's rank": lambda f: f.linear(small(8, 8), small(2, 8, 8)),
    "the bias's shape": lambda f: f.linear(small(8, 8), small(8, 8), small(7)),
    "a list": lambda f: f.matmul([1.0], small(1)),
    "out's dtype": lambda f: f.mm(small(8, 8), small(8, 8), out=small(8, 8, dtype=F32)),
    "an empty out's dtype": lambda f: f.mm(small(8, 8), small(8, 8), out=small(0, dtype=F32)),
    "out with gradients": lambda f: f.mm(small(8, 8, grad=True), small(8, 8), out=small(8, 8)),
    "out needs gradients": lambda f: f.mm(small(8, 8), small(8, 8), out=small(8, 8, grad=True)),
    "an inference out": lambda f: f.mm(small(8, 8), small(8, 8), out=inference_tensor(8, 8)),
}
if HAS_GPU:
    MISTAKES["devices differ"] = lambda f: f.mm(small(8, 8), small(8, 8).cpu())
    MISTAKES["out's device"] = lambda f: f.mm(small(8, 8), small(8, 8), out=small(8, 8).cpu())
else:  # torch's CUDA kernel may not look at an addend that it does not read
    MISTAKES["an unread addend"] = lambda f: f.addmm(small(7), small(8, 8), small(8, 8), beta=0)


@both_ways
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_raise_what_torch_raises(way, mistake):
    with pytest.raises((RuntimeError, TypeError, IndexError, ValueError)) as expected:
        MISTAKES[mistake](TORCH)
    with through(way) as functions, pytest.raises(expected.type) as raised:
        MISTAKES[mistake](functions)
    assert raised.type is expected.type


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match=r"backend must be one of .* not 'cublas'"):
        hybrid.matmul(small(8, 8), small(8, 8), backend="cublas")


@both_ways
def test_float32_is_not_silently_tf32(way):
    ramp = torch.arange(8192 if HAS_GPU else 100, dtype=F32, device=DEVICE)[None] + 4097
    x = torch.randn(48, 48, device=DEVICE)
    with through(way) as functions, expect_ours(2):
        assert torch.equal(functions.matmul(ramp.new_ones(1, 1), ramp), ramp)
        assert torch.equal(functions.matmul(x, torch.eye(48, device=DEVICE)), x)


PRECISION_FLAGS = """
    import sys, torch, hybrid
    from hybrid.dispatch.runtime.gemm import observe

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, eye = torch.randn(64, 64, device=device), torch.eye(64, device=device)
    ran = []
    observe(lambda request, plan: lambda: ran.append((plan.backend, plan.problem.tf32)))
    matmul = torch.backends.cuda.matmul
    steps = [
        (lambda: None, False),
        (lambda: setattr(matmul, "allow_tf32", True), True),
        (lambda: setattr(matmul, "allow_tf32", False), False),
        (lambda: torch.set_float32_matmul_precision("high"), True),
        (lambda: torch.set_float32_matmul_precision("highest"), False),
        (lambda: setattr(matmul, "fp32_precision", "tf32"), True),
        (lambda: setattr(matmul, "fp32_precision", "ieee"), False),
    ]
    hybrid.enable()
    for step, tf32 in steps:
        step()
        for result in hybrid.matmul(x, eye), x @ eye:
            backend, used_tf32 = ran.pop()
            assert backend != "torch" and used_tf32 == tf32
            assert torch.equal(result, x) != tf32
"""


def test_old_and_new_precision_flags():
    """In a process of its own, since torch refuses to read the old flag once the new one is set."""
    interpreted = {} if HAS_GPU else {"TRITON_INTERPRET": 1, "HYBRID_BACKEND": "triton"}
    output_of(PRECISION_FLAGS, **interpreted)


@both_ways
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_operands_on_a_gpu_that_is_not_current(way):
    a, b = small(8, 16).to("cuda:1"), small(16, 24).to("cuda:1")
    with through(way) as functions, expect_ours(1):
        result = functions.mm(a, b)
    assert torch.cuda.current_device() == 0
    assert_exact(result, a.double() @ b.double())
