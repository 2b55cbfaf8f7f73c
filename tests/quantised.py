"""The checkers and cases of FP8 and int8 products, whatever their back end.

A checker takes a backend, and a `Choice` or None for the planner's. Other keywords are options.
"""

import math
from typing import NamedTuple

import torch

import hybrid
from tests.support import (
    DEVICE,
    assert_exact,
    assert_guards_intact,
    embedded,
    integers,
    plan_of,
    request_of,
    run_plan,
    scaled_request,
)

E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# The (rows, columns) of `a` and of `b` that share a factor. None is all of them.
SCALINGS = {
    "tensor": ((None, None), (None, None)),
    "row": ((1, None), (None, 1)),
    "column": ((None, None), (None, 1)),
    "block": ((1, 128), (128, 128)),
    "line": ((1, 128), (128, 1)),
}


class Case(NamedTuple):
    sizes: tuple[int, int, int]  # M, N, K
    scaling: str | None = "row"  # None is int8 into int32
    dtypes: tuple[torch.dtype, torch.dtype] = (E4M3, E4M3)
    layout: str = "nt"
    pitch: int | None = None  # of both operands, in bytes. None: their lines touch
    offset: int = 0
    out_dtype: torch.dtype = BF16
    bias: torch.dtype | None = None
    accumulate: bool = False
    fast_accum: bool = False
    scale_layout: str = "n"


def name_of(case):
    """A test's id: the fields of a case that differ from their defaults."""
    usual = case._field_defaults
    changed = (f"{name}={x}" for name, x in case._asdict().items() if x != usual.get(name))
    return ",".join(changed).replace("torch.", "").replace(" ", "")


ALIGNED = 72, 264, 400  # three blocks of N and four of K, of which the last are partial
SCALED = [
    Case(ALIGNED, "tensor", (E5M2, E5M2), out_dtype=FP16, fast_accum=True),
    Case(ALIGNED, "row", bias=BF16),
    Case(ALIGNED, "column", (E4M3, E5M2), out_dtype=FP32, bias=FP16, accumulate=True),
    Case(ALIGNED, "block", bias=FP32, scale_layout="t"),
    Case((40, 136, 384), "line", (E5M2, E4M3), out_dtype=FP32, accumulate=True),
    Case(ALIGNED, "row", (INT8, INT8), bias=BF16),
    Case((72, 264, 272), "block", scale_layout="packed"),
]
UNALIGNED = [
    Case((300, 203, 1001), "row", layout="nn"),
    Case((37, 131, 261), "block", layout="tt", offset=1),
    Case((37, 77, 261), "row", (INT8, INT8), offset=3),
    Case((1, 1, 1), "tensor"),
    Case((1, 131, 100), "block"),  # these scales differ from a row's in N alone
]
# dy.T @ x, added to a float32 gradient: as the tensors lie, and as copies that run along K.
WEIGHT_GRADIENTS = [
    Case(sizes, "line", (E5M2, E4M3), layout, pitch, out_dtype=FP32, accumulate=True)
    for sizes, layout, pitch in [
        ((13, 11, 259), "tn", 16),
        ((37, 43, 259), "tn", 48),
        ((67, 101, 259), "tn", 1001),
        ((67, 101, 13), "nt", 16),
        ((67, 101, 43), "nt", 48),
        ((67, 101, 259), "nt", 1001),
    ]
]
INTEGER = [
    Case(sizes, None, (INT8, INT8), layout, offset=offset, out_dtype=torch.int32)
    for sizes, layout, offset in [(ALIGNED, "nt", 0), ((1, 77, 261), "nn", 1), ((5, 9, 3), "tt", 0)]
]


def factors(shape, layout="n"):
    """Quarters, so that results stay exact. Unless "packed", their lines are unaligned."""
    placing = ("t", -shape[-2] % 4, 0) if layout == "packed" else (layout, 1, 1)
    scale = embedded(shape, FP32, *placing)
    return scale.copy_(torch.randint(1, 9, shape, device=DEVICE) / 4)


def factors_for(x, sharing, layout="n"):
    """Those of a matrix, or of a stack of them, and the float64 values that `x` then stands for."""
    *stack, rows, cols = x.shape
    tall, wide = sharing[0] or rows, sharing[1] or cols
    scale = factors((*stack, -(-rows // tall), -(-cols // wide)), layout)
    each = scale.repeat_interleave(tall, -2).repeat_interleave(wide, -1)[..., :rows, :cols]
    return scale, wide_values(x) * each


def wide_values(x):
    return x.float().double()


def operands(case):
    m, n, k = case.sizes
    for shape, dtype, layout in zip(((m, k), (k, n)), case.dtypes, case.layout, strict=True):
        pad = case.pitch - shape[layout == "n"] if case.pitch else 0
        x = integers(shape, dtype, layout, pad, case.offset)
        if case.scaling is None:  # sums that float32 could not hold
            x.copy_(torch.randint(96, 128, shape, device=DEVICE))[:, ::7] = -128
        yield x


def check(backend, case, choice=None, form=None, **options):
    """The result is exact, and nothing else is written. Returns the plan."""
    (a, b), (m, n, _) = operands(case), case.sizes
    out = embedded((m, n), case.out_dtype)
    if case.scaling is None:
        with hybrid.options(backend=backend.language, **options):
            request = request_of(a, b, out=out, out_dtype=out.dtype)
        addend, others, reference = None, {}, wide_values(a) @ wide_values(b)
    else:
        (scale_a, a_values), (scale_b, b_values) = (
            factors_for(x, sharing, case.scale_layout)
            for x, sharing in zip((a, b), SCALINGS[case.scaling], strict=True)
        )
        bias = integers((n,), case.bias) if case.bias else None
        old = out.copy_(integers((m, n), FP32)) if case.accumulate else None
        terms = [x for x in (bias, old) if x is not None]
        reference = a_values @ b_values + sum(x.double() for x in terms)
        addend, residual, *_ = *terms, None, None
        others = {"residual": residual, "scale_a": scale_a, "scale_b": scale_b}
        with hybrid.options(backend=backend.language, **options):
            flags = case.accumulate, case.fast_accum
            request = scaled_request(a, b, scale_a, scale_b, bias, out.dtype, out, *flags)
    plan = request.plan() if choice is None else plan_of(request, backend, choice, form)
    run_plan(plan, a, b, out, addend, **others)
    assert_exact(out, reference)
    assert_guards_intact(out)
    return plan


def check_every_value(backend, dtype, **options):
    """Each of the 256 bytes, in `a` and in `b`: subnormals, Inf and NaN included."""
    values = torch.zeros(256, 32, dtype=torch.uint8)
    values[torch.arange(256), torch.arange(256) % 32] = torch.arange(256, dtype=torch.uint8)
    x, ones = values.view(dtype).to(DEVICE), torch.ones(256, 32).to(dtype).to(DEVICE)
    one = torch.ones((), device=DEVICE)
    for a, b in (x, ones.T), (ones, x.T):
        out = embedded((256, 256), FP32)
        with hybrid.options(backend=backend.language, **options):
            plan = scaled_request(a, b, one, one, out=out).plan()
        run_plan(plan, a, b, out, scale_a=one, scale_b=one)
        assert_exact(out, wide_values(a) @ wide_values(b))


def check_long_int8(backend, **options):
    """With scales, sums beyond int32 are right too."""
    k, one = 2**17 + 128, torch.ones((), device=DEVICE)
    a, out = torch.full((16, k), -128, dtype=INT8, device=DEVICE), embedded((16, 16), FP32)
    with hybrid.options(backend=backend.language, split_k=1, **options):
        plan = scaled_request(a, a.T, one, one, out=out).plan()
    run_plan(plan, a, a.T, out, scale_a=one, scale_b=one)
    assert_exact(out, torch.full_like(out, math.ldexp(k, 14)))
