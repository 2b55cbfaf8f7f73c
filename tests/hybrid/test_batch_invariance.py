"""In batch-invariant mode, every public call gives a row the same bits alone and among others."""

import functools

import pytest
import torch
from torch.nn import functional

import hybrid
from hybrid.dispatch.problem.epilogue.activations import ACTIVATIONS
from tests import support
from tests.epilogues import block
from tests.support import BACKENDS, DEVICE, HAS_GPU

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# On a GPU, these numbers of rows bring out narrow, swapped, clustered and ping-pong tilings.
M, N, K = (4096, 2048, 2560) if HAS_GPU else (72, 48, 272)
FEW = (slice(0, 1), slice(37, 45), slice(5, 69))
FEW += (slice(100, 229), slice(1000, 2040)) if HAS_GPU else ()


@functools.cache
def normal(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def plain(dtype, layout, **keywords):
    x, w = normal(M, K, dtype=dtype), normal(N, K, dtype=dtype)
    x, w = (
        x.T.contiguous().T if layout[0] == "t" else x,
        w.T if layout[1] == "t" else w.T.contiguous(),
    )
    return lambda rows: hybrid.matmul(x[rows], w, **keywords)


def scaled(of_x, of_w, dtype=torch.float8_e4m3fn, **keywords):
    (x, x_scale), (w, w_scale) = (
        hybrid.quantize(normal(size, K), scaling, dtype) for size, scaling in ((M, of_x), (N, of_w))
    )

    def call(rows):
        of_rows = x_scale if of_x == "tensor" else x_scale[rows]
        of_columns = w_scale if of_w == "tensor" else w_scale.T
        return hybrid.scaled_mm(x[rows], w.T, of_rows, of_columns, out_dtype=FP32, **keywords)

    return call


def grouped(rows):
    ends = torch.tensor([3, 40, 41, M], dtype=torch.int32, device=DEVICE)
    offs = ends.clamp(rows.start, rows.stop) - rows.start
    return hybrid.grouped_mm(normal(M, K)[rows], normal(4, N, K).mT, offs)


def summed(rows):
    terms = normal(M, N, dtype=FP32)[rows], normal(M, K)[rows], normal(K, N)
    return hybrid.addmm(*terms, FP32, alpha=0.3, beta=0.7)


def layer(function, width=N, **keywords):
    def call(rows):
        further = {name: x[rows] if name == "residual" else x for name, x in keywords.items()}
        # Products near 1, where the activations bend.
        return function(normal(M, K)[rows] * K**-0.5, normal(width, K), normal(width), **further)

    return call


def reduced(op, a_dtype=BF16, b_dtype=BF16):
    a, b = normal(M, K, dtype=a_dtype), normal(K, N, dtype=b_dtype)
    return lambda rows: hybrid.matmul_reduce(a[rows], b, op)


def fused(rows):
    args = normal(N), normal(M, 1)[rows], normal(M, N)[rows]
    return hybrid.fused_matmul(normal(M, K)[rows] * K**-0.5, normal(K, N), block, *args)


def enabled(rows):
    with hybrid.override():
        return functional.linear(normal(M, 2, K)[rows][:, -1:], normal(N, K), normal(N))


CALLS = {
    **{f"matmul {x}": functools.partial(plain, BF16, x) for x in ("nt", "nn", "tn")},
    "matmul into float32": lambda: plain(FP16, "nt", out_dtype=FP32),
    **{f"float32 {x}": functools.partial(plain, FP32, x) for x in ("nt", "nn", "tn")},
    "int8": lambda: plain(torch.int8, "nt", out_dtype=torch.int32),
    "by a vector": lambda: lambda rows: hybrid.matmul(normal(M, K)[rows], normal(K)),
    "by its transpose": lambda: (
        lambda rows: hybrid.matmul(normal(M, K, dtype=FP32)[rows], normal(M, K, dtype=FP32).T)
    ),
    "bmm": lambda: (
        lambda rows: hybrid.bmm(normal(2, M, K)[:, rows], normal(2, K, N)).transpose(0, 1)
    ),
    "addmm": lambda: summed,
    "linear": lambda: layer(hybrid.linear),
    **{
        f"linear {name}": lambda name=name: layer(
            hybrid.linear, activation=name, residual=normal(M, N)
        )
        for name in ACTIVATIONS
    },
    **{
        f"gated {name}": functools.partial(layer, hybrid.gated_linear, 2 * N, activation=name)
        for name in ("silu", "gelu")
    },
    **{op: functools.partial(reduced, op) for op in ("sum", "sumsq")},
    "sumsq by float32": lambda: reduced("sumsq", b_dtype=FP32),
    "sum of float32": lambda: reduced("sum", FP32, FP32),
    "tensor scales": lambda: scaled("tensor", "tensor"),
    "row scales": lambda: scaled("row", "row", bias=normal(N)),
    "row scales, fast": lambda: scaled("row", "row", fast_accum=True),
    "row scales of int8": lambda: scaled("row", "row", torch.int8),
    "block scales": lambda: scaled("1x128", "128x128"),
    "1x128 scales": lambda: scaled("1x128", "1x128"),
    "fused_matmul": lambda: fused,
    "groups": lambda: grouped,
    "F.linear of the last tokens": lambda: enabled,
}
OPTIONS = [{"sm_count": 7}, {"split_k": 4}, {"split_k_mode": "serial"}, {"arch": "sm_80"}]


def assert_invariant(call, few=FEW):
    whole = call(slice(0, M))
    for rows in few:
        alone = call(rows)
        for part, full in zip(
            *(x if isinstance(x, tuple) else (x,) for x in (alone, whole)), strict=True
        ):
            assert torch.equal(part, full[rows]), rows


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_call(backend, name):
    # Forced, CuTe refuses what it has no batch-invariant kernel for, and a GPU's first choice runs.
    if backend == "cute" and not HAS_GPU and ("float32" in name.split() or "transpose" in name):
        pytest.skip("Triton runs it")
    forced = None if backend == "cute" and HAS_GPU else backend
    with hybrid.options(backend=forced, batch_invariant=True):
        assert_invariant(CALLS[name](), FEW if HAS_GPU else FEW[:2])


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("float32")])
@pytest.mark.parametrize("backend", BACKENDS)
def test_tf32(backend, name):
    with hybrid.options(backend=backend, batch_invariant=True), support.allowing_tf32():
        assert_invariant(CALLS[name]())


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_under_every_other_option(name, options):
    with hybrid.options(batch_invariant=True, **options):
        assert_invariant(CALLS[name](), FEW[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "triton"])
def test_a_long_unsplit_sum_is_as_accurate_as_torchs(backend):
    a, b = (torch.rand(64, 2**20, device=DEVICE).mul_(0.25).half() for _ in range(2))
    with hybrid.options(backend=backend, batch_invariant=True):
        support.assert_accurate(hybrid.matmul(a, b.T), a, b.T, a @ b.T)
