"""Problems without tensors: by hand, and as a hypothesis strategy."""

from dataclasses import replace

import torch
from hypothesis import settings
from hypothesis import strategies as st

import hybrid
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem import ROW_SUMS
from hybrid.dispatch.problem.epilogue.activations import ACTIVATIONS
from hybrid.dispatch.problem.formats import TF32
from hybrid.dispatch.problem.lowering import Layout, contiguous_strides, lower, result_shape
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.validation import normalise
from hybrid.ops.fused_matmul import call_of, prepare
from tests.epilogues import swiglu
from tests.groups import gathered_request
from tests.support import UNFUSED, graph_for

seeded = settings(max_examples=300, derandomize=True, deadline=None)


def meta(*shape, dtype=torch.float32, layout="n"):
    """A tensor without memory. `layout` "t" is a transposed view."""
    if layout == "t":
        return meta(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return torch.empty(shape, dtype=dtype, device="meta")


def plan_on(arch, request, **options):
    """The plan of a request for meta tensors."""
    return replace(request, options=Options(arch=arch, **options)).plan()


def lowered(a, b, out, addend=None, scaled=False, tf32=False, residual=None, fusion=UNFUSED):
    """From layouts. `fusion` is an `Op`, and with `scaled` there are an alpha and a beta."""
    graph = graph_for(fusion, addend is not None, residual is not None, scaled)
    saved = [Layout.contiguous(out.dtype, result_shape(a.shape, b.shape))] * fusion.saves_derivative
    inputs = [x for x in (addend, residual) if x is not None]
    made = lower(a, b, out, *saved, graph=graph, inputs=inputs)._replace(row_sums=fusion.row_sums)
    return made.with_format(TF32) if tf32 else made


def problem(m, n, k, layout="nt", dtype=torch.bfloat16, batch=(), symmetric=False, **more):
    """`a`, `b` and `out` may each be a `Matrix`. The other keywords are those of `lowered`."""
    given = {name: more.pop(name) for name in ("a", "b", "out") if name in more}

    def operand(rows, cols, major):
        strides = (cols, 1) if major == "n" else (1, rows)
        return Layout(
            dtype, (*batch, rows, cols), (*contiguous_strides(batch, rows * cols), *strides)
        )

    cols = n // (1 + more.get("fusion", UNFUSED).gated)
    out = Layout.contiguous(dtype, (*batch, m, cols))
    made = lowered(operand(m, k, layout[0]), operand(k, n, layout[1]), out, **more)
    return made.with_matrices(given)._replace(symmetric=symmetric)


def fused_problem(m, n, k, fusion, bias=False, residual=False, b_dtype=torch.bfloat16):
    """x @ weight.T, with x in bfloat16. `n` counts the weight's rows."""
    out = Layout.contiguous(b_dtype, (m, n // (1 + fusion.gated)))
    return lowered(
        Layout.contiguous(torch.bfloat16, (m, k)),
        Layout(b_dtype, (k, n), (1, k)),
        out,
        addend=Layout.contiguous(b_dtype, (n,)) if bias else None,
        residual=out if residual else None,
        fusion=fusion,
    )


@st.composite
def layouts(draw, dtype, shape, may_broadcast=True):
    """Any order of dimensions, with gaps, broadcasts and any alignment."""
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 1, 2]))
    order = draw(st.one_of(st.just(range(len(shape))[::-1]), st.permutations(range(len(shape)))))
    for axis in order:
        if not (may_broadcast and draw(st.integers(0, 15)) == 15):
            strides[axis] = step
            step = step * shape[axis] + draw(st.sampled_from([0, 0, 0, 1, 4, 8]))
    return Layout(dtype, tuple(shape), tuple(strides), draw(st.sampled_from([16, 16, 16, 8, 4])))


@st.composite
def operand_layouts(draw, largest=20_000, dtypes=(torch.bfloat16, torch.float16, torch.float32)):
    """(a, b, out)"""
    sizes = st.one_of(
        st.integers(1, largest), st.integers(1, max(largest // 64, 1)).map(lambda n: n * 8)
    )
    m, n, k, dtype = draw(sizes), draw(sizes), draw(sizes), draw(st.sampled_from(dtypes))
    batch = draw(st.lists(st.integers(1, 4), max_size=4))
    a_shape, b_shape = (
        (*(draw(st.sampled_from([size, size, 1])) for size in batch), *matrix)
        for matrix in ((m, k), (k, n))
    )
    out = draw(layouts(dtype, result_shape(a_shape, b_shape), may_broadcast=False))
    out = out._replace(dtype=draw(st.sampled_from([dtype, dtype, torch.float32])))
    return draw(layouts(dtype, a_shape)), draw(layouts(dtype, b_shape)), out


problems = operand_layouts().map(lambda operands: normalise(lower(*operands)))


@st.composite
def fused_problems(draw):
    """What the fused functions can ask for: any `a`, `b` and residual, and a contiguous result."""
    a, b, _ = draw(operand_layouts())
    dtype, residual, addend = a.dtype, None, None
    if reduction := draw(st.sampled_from([None, None, *ROW_SUMS])):
        fusion = Op(row_sums=reduction)
        dtype = draw(st.sampled_from([dtype, torch.float32]))
        b = b._replace(dtype=draw(st.sampled_from([b.dtype, dtype])))
    else:
        activation = draw(st.sampled_from(list(ACTIVATIONS)))
        fusion = Op(False, activation, draw(st.booleans()), draw(st.booleans()))
        b = draw(layouts(dtype, (b.shape[-2], b.shape[-1] * (1 + fusion.gated))))
        addend = draw(st.sampled_from([None, Layout.contiguous(dtype, b.shape[-1:])]))
    *rows, n = result_shape(a.shape, b.shape)
    out = Layout.contiguous(dtype, (*rows, n // (1 + fusion.gated)))
    if not reduction and draw(st.booleans()):
        residual = draw(layouts(dtype, out.shape))
    tf32 = b.dtype == torch.float32 and draw(st.booleans())
    return normalise(lowered(a, b, out, addend, False, tf32, residual, fusion))


def gathered_problem(tokens, width=2048, gated=False, layout="t"):
    """The first projection of 128 experts, of which each token has 8."""
    a, b = (
        meta(tokens, width, dtype=torch.bfloat16),
        meta(128, width, 1536, dtype=torch.bfloat16, layout=layout),
    )
    index, offs = meta(8 * tokens, dtype=torch.int64), meta(128, dtype=torch.int32)
    return gathered_request(a, b, index, offs, gated).problem


def quantizing_problem(m, n, k):
    """A SwiGLU whose results are FP8."""
    a, b = meta(m, k, dtype=torch.bfloat16), meta(k, n, dtype=torch.bfloat16, layout="t")
    (text, *_), tensors, _, settings = prepare(a, b, _quantized_swiglu, (), None, None, None)
    return Request.of(*tensors, call=call_of(text, settings)).problem


def _quantized_swiglu(acc):
    return hybrid.quantize(swiglu(acc), "1x128")
