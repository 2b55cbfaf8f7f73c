"""The one checker behind the tests' tables of cases, and ways to make its inputs."""

import math
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.planner import Candidate, realise
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem.arch import arch_named, arch_of_device, emulate
from hybrid.dispatch.problem.call import Call
from hybrid.dispatch.problem.epilogue.presets import graph_of
from hybrid.dispatch.problem.lowering import Layout
from hybrid.dispatch.problem.validation import normalise, validate
from hybrid.dispatch.runtime import executor
from hybrid.ops import calls, operators
from tests.emulator import switch

ROOT = Path(__file__).parent.parent
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
ARCH = arch_of_device(0) if HAS_GPU else switch.emulated  # None, unless under `--emulate`
if HAS_GPU and (older := os.environ.get("HYBRID_ARCH")):
    ARCH = emulate(arch_named(older), ARCH)
HAS_CUTE = bool(ARCH) and any(REGISTRY[name].language == "cute" for name in ARCH.backends)
UNFUSED = Op()
GUARD = 256  # elements on each side of a buffer

needs_cute = [pytest.mark.gpu, pytest.mark.skipif(not HAS_CUTE, reason="no CuTe kernel here")]
if switch.emulated:
    needs_cute = []
# Triton runs everywhere: compiled on a GPU, where `-m gpu` selects it, and otherwise interpreted.
runs_triton = [pytest.mark.gpu] if HAS_GPU else []
BACKENDS = [pytest.param("triton", marks=runs_triton), pytest.param("cute", marks=needs_cute)]


def on_gpu_but(cases, *interpreted):
    """Cases that take the interpreter too long, but for those at the given places."""
    marks = ([] if i in interpreted else [pytest.mark.gpu] for i in range(len(cases)))
    return [pytest.param(case, marks=mark) for case, mark in zip(cases, marks, strict=True)]


def embedded(shape, dtype, layout="n", pad=0, offset=0, device=DEVICE):
    """A tensor inside a NaN-filled buffer, so that a stray read or write shows.

    `layout` "t" is a transposed view, `pad` lengthens each line, `offset` shifts the start.
    """
    if layout == "t":
        return embedded((*shape[:-2], shape[-1], shape[-2]), dtype, "n", pad, offset, device).mT
    full = (*shape[:-1], shape[-1] + pad)
    size = math.prod(full) + 2 * GUARD + offset
    buffer = torch.full((size,), _poison(dtype), dtype=dtype, device=device)
    return buffer[GUARD + offset : -GUARD].view(full)[..., : shape[-1]]


def _poison(dtype):
    """Integers have no NaN, and get a value that no test's result has."""
    return math.nan if dtype.is_floating_point else torch.iinfo(dtype).max


def integers(shape, dtype, *args, **kwargs):
    """Small integers, whose products and float32 sums are exact."""
    tensor = embedded(shape, dtype, *args, **kwargs)
    return tensor.copy_(torch.randint(-3, 4, shape, device=tensor.device))


def normal(shape, dtype, *args, **kwargs):
    tensor = embedded(shape, dtype, *args, **kwargs)
    return tensor.copy_(torch.randn(shape, device=tensor.device))


def assert_exact(result, reference):
    """`result` is the float64 `reference`, rounded once."""
    expected = reference.to(result.dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def assert_guards_intact(out):
    """Nothing but `out` itself was written in the buffer from `embedded`."""
    buffer = out._base.clone()
    buffer.as_strided(out.shape, out.stride(), out.storage_offset()).fill_(_poison(out.dtype))
    written = ~buffer.isnan() if out.is_floating_point() else buffer != _poison(out.dtype)
    assert not written.any(), f"{written.sum()} elements written outside the output"


def assert_accurate(result, a, b, torchs, tf32=False):
    """The accuracy contract, in the Frobenius norm against torch's result and for each element."""
    k, reference = a.shape[-1], a.double() @ b.double()
    error, torchs_error = (
        (x.double() - reference).norm() / reference.norm() for x in (result, torchs)
    )
    assert error <= max(1.25 * torchs_error, 2**-24 * math.sqrt(k))

    # Each of K additions may lose one float32 place (tensor cores truncate); then one rounding.
    magnitude = a.double().abs() @ b.double().abs()
    summing = (k * 2**-23 + (2**-10 if tf32 else 0)) * magnitude
    info = torch.finfo(result.dtype)
    rounding = info.eps / 2 * (reference.abs() + summing).clamp(min=info.tiny)
    assert ((result.double() - reference).abs() <= summing + rounding).all()


@contextmanager
def expect_calls(backend, count=1):
    """Exactly `count` GEMMs run inside, all on `backend`."""
    before = hybrid.stats().calls
    yield
    made = {name: n - before[name] for name, n in hybrid.stats().calls.items() if n > before[name]}
    assert made == ({backend: count} if count else {})


@contextmanager
def reading_only(*tensors):
    """Interpreted Triton kernels read nothing before or after these. Compiled ones go unchecked."""
    from triton.runtime.interpreter import InterpreterBuilder

    spans = [
        (x.data_ptr(), x[(-1,) * x.ndim].data_ptr() + x.itemsize) for x in tensors if x is not None
    ]
    load = InterpreterBuilder.create_masked_load

    def checked_load(builder, pointers, mask, *arguments, **keywords):
        first, size = pointers.data[mask.data], pointers.get_element_ty().primitive_bitwidth // 8
        inside = sum((start <= first) & (first + size <= end) for start, end in spans)
        assert inside.all(), f"{(inside == 0).sum()} reads lie outside the operands"
        return load(builder, pointers, mask, *arguments, **keywords)

    with mock.patch.object(InterpreterBuilder, "create_masked_load", checked_load):
        yield


def run_python(code, *args, timeout=600, **variables):
    """Run code in a fresh process in which Triton compiles, and return it finished.

    `code` may be a list, such as ["-m", "hybrid"]. A variable set to None is removed.
    """
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, "TRITON_INTERPRET": None, **variables}
    environment = {name: str(value) for name, value in merged.items() if value is not None}
    program = code if isinstance(code, list) else ["-c", textwrap.dedent(code)]
    command = [sys.executable, *program, *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


def output_of(code, *args, **kwargs):
    """What `run_python` printed. It must succeed."""
    finished = run_python(code, *args, **kwargs)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def graph_for(fusion, addend=False, residual=False, has_scalars=False):
    """`fusion` is an `Op`."""
    return graph_of(
        fusion.preset._replace(addend=addend, residual=residual, has_scalars=has_scalars)
    )


def request_of(
    a, b, addend=None, scaled=False, out=None, out_dtype=None, residual=None, fusion=UNFUSED, **more
):
    """With `scaled`, there are an alpha and a beta. The other keywords are fields of `Call`."""
    graph = graph_for(fusion, addend is not None, residual is not None, scaled)
    call = Call(graph, out_dtype, row_sums=fusion.row_sums, **more)
    return Request.of(a, b, *(x for x in (addend, residual) if x is not None), call=call, out=out)


def scaled_request(a, b, scale_a, scale_b, bias=None, out_dtype=None, out=None, *more, **keywords):
    call, tensors = calls.scaled(a, b, scale_a, scale_b, bias, out_dtype, out, *more, **keywords)
    return calls.checked_request(*tensors, call=call, out=out)


def grouped_request(a, b, offs=None, *more, **keywords):
    call, tensors = calls.grouped(a, b, offs, *more, **keywords)
    return calls.checked_request(*tensors, call=call)


def by_kernel(prepared, out=None):
    """Run what `calls` has prepared, without autograd or torch's own kernels to fall back on."""
    results = operators.by_kernel(*prepared, (), out)
    return results if results is None or len(results) > 1 else results[0]


def plan_with(backend, choice, a, b, out, addend=None, scaled=False, form=None, **keywords):
    """The plan that runs one given choice, whatever the cost model would pick.

    `form` picks among the requirements. The keywords are options, `fusion` and `residual`.
    """
    fused = {name: keywords.pop(name) for name in ("fusion", "residual") if name in keywords}
    with hybrid.options(backend=backend.language, **keywords):
        request = request_of(a, b, addend, scaled, out, out.dtype, **fused)
    return plan_of(request, backend, choice, form)


def plan_of(request, backend, choice, form=None):
    """As `plan_with`, for any request. The kernel does what it can of any reduction."""
    ways = backend.ways(request.problem, request.arch(), request.options)
    ways = [way for way in ways if way.transposes in (None, "ab"[choice.swapped])]
    ways = [way for way in ways if way.gathers or not request.problem.gathered]
    requirements = next(way for way in ways if form in (None, way.form))
    requirements = requirements._replace(reduces=request.problem.graph.reduces)
    validated = validate(normalise(request.problem), requirements)
    return realise(Candidate(0.0, backend, requirements, validated, choice), request.arch())


def run_plan(plan, a, b, out, addend=None, alpha=1.0, beta=1.0, derivative=None, **others):
    """`others` are the rest of the problem's slots, by name."""
    named = {"a": a, "b": b, "addend": addend, "out": out, "out[1]": derivative, **others}
    slots, scalars = list(plan.problem.slots), (alpha, beta)[: plan.problem.graph.scalars]
    tensors, first = tuple(named[slot] for slot in slots), slots.index("out")
    execute = executor.bind(plan, [Layout.of(out)], out.device)
    return execute(tensors[:first], scalars, tensors[first:])[0]


@contextmanager
def allowing_tf32(allowed=True):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
