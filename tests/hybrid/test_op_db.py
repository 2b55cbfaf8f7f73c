"""PyTorch's own samples for these operators, forward and backward."""

import functools

import pytest
import torch

from tests.hybrid.pytorch import doubled, expect_ours, through, with_gradients
from tests.support import DEVICE, HAS_GPU, runs_triton

pytestmark = runs_triton
NAMES = ["matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "nn.functional.linear"]
PARTS = 4 if HAS_GPU else 1  # each new layout compiles a kernel
DTYPES = [torch.bfloat16, torch.float32] if HAS_GPU else [torch.float32]
FORMS = [("contiguous", "enabled"), ("strided", "direct")]
if HAS_GPU:
    FORMS += [("contiguous", "direct"), ("strided", "enabled")]
# In units of the dtype's epsilon, times the result for absolute values: a few roundings to 16
# bits, or one float32 rounding for each of up to 128 terms.
ROUNDINGS = {torch.bfloat16: 2, torch.float32: 64}


@functools.cache
def operator(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == name)


def function_of(functions, name):
    if name == "mv":
        return torch.mv if functions.mm is torch.mm else functions.matmul
    return getattr(functions, name.rpartition(".")[2])


@pytest.mark.parametrize(("form", "way"), FORMS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, part, dtype, form, way):
    op = operator(name)
    samples = list(op.sample_inputs(DEVICE, dtype, requires_grad=True))
    for sample in samples[part % len(samples) :: PARTS]:
        sample = sample if form == "contiguous" else sample.noncontiguous()
        inputs, keywords = [sample.input, *sample.args], sample.kwargs
        with through(way) as functions:
            function = functools.partial(function_of(functions, name), **keywords)
            if is_a_gemm(inputs, keywords, way):
                with expect_ours():
                    results = with_gradients(function, *inputs)
            else:
                results = with_gradients(function, *inputs)

        references = with_gradients(functools.partial(op, **keywords), *doubled(inputs))
        absolute = doubled([x.abs() for x in inputs])
        size = op(*absolute, **{key: abs(value) for key, value in keywords.items()})
        sizes = size, *torch.autograd.grad(size.sum(), absolute)
        for result, reference, size in zip(results, references, sizes, strict=True):
            assert (result.shape, result.dtype) == (reference.shape, dtype)
            bound = ROUNDINGS[dtype] * torch.finfo(dtype).eps * size
            assert ((result - reference).abs() <= bound).all(), sample.summary()


def is_a_gemm(inputs, keywords, way):
    """Torch keeps empty products, those scaled by zero, and under `enable` its dot product."""
    is_dot = way == "enabled" and all(x.ndim == 1 for x in inputs)
    return all(x.numel() for x in inputs) and keywords.get("alpha") != 0 and not is_dot
