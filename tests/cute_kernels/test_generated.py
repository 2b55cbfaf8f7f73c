"""Generated Hopper kernels of every kind of call: right, and with their general kernel's bits."""

import random

import pytest
import torch

import hybrid
from hybrid.cli.harness import contest, samples, tuner
from hybrid.cli.harness.planning import precision_of, request_for
from hybrid.cli.harness.reference import Reference, tensors_in
from hybrid.dispatch.planning.planner import all_candidates, realise, stand_in
from hybrid.dispatch.planning.shape import Shape
from tests import support
from tests.cute_kernels.tilings import BACKEND

pytestmark = [
    *support.needs_cute,
    pytest.mark.skipif(BACKEND.name != "sm90", reason="only Hopper's tilings are generated"),
]

DEVICE = torch.device("cuda", 0) if support.HAS_GPU else torch.device("cpu")
E4M3 = "float8_e4m3fn"
KINDS = [
    *({"layout": layout} for layout in ("nt", "nn", "tn", "tt")),
    {"dtype": "float16", "op": "bias"},
    {"out_dtype": "float32"},
    *({"op": op} for op in ("bias_gelu", "silu_residual", "bias_gelu_tanh_slopes")),
    *({"op": op} for op in ("swiglu", "bias_geglu_slopes", "reduce_sumsq")),
    {"op": "reduce_sum", "layout": "tn"},
    *({"dtype": "tf32", "layout": layout} for layout in ("nt", "nn", "tn", "tt")),
    *({"dtype": dtype} for dtype in ("float32", "int8")),
    *({"dtype": E4M3, "op": f"scaled_{op}"} for op in ("row_bias", "row_fast", "block", "1x128")),
    {"op": "grouped", "batch": 5},
    {"op": "grouped_n", "batch": 5},
    {"op": "grouped_k", "batch": 3, "layout": "tn"},
    {"op": "grouped_scaled_row", "batch": 5, "dtype": E4M3},
    {"op": "symmetric"},
    {"op": "symmetric", "layout": "tn", "batch": 2},
    {"op": "symmetric", "dtype": "float32"},
]
PLANS_EACH = 3


def name_of(kind):
    return ",".join(f"{name}={value}" for name, value in kind.items())


def drawn(kind, rng):
    m, n, k = rng.randrange(16, 600, 16), rng.randrange(32, 600, 32), rng.randrange(272, 2400, 16)
    if kind.get("dtype") == "float32" and not support.HAS_GPU:  # its repacks are interpreted
        m, n, k = m // 4, n // 4, k // 4
    return Shape(m, m if kind.get("op") == "symmetric" else n, k, **{"layout": "nt"} | kind)


def results(plan, shape, request, operands):
    contender = tuner.contender(plan, shape, request)
    return tensors_in(contender.call(*contender.own(operands)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS, ids=name_of)
def test_a_sample_of_the_candidates(kind, seed):
    rng = random.Random(f"{kind} {seed}")
    shape = drawn(kind, rng)
    operands = samples.operands(shape, DEVICE)
    with hybrid.options(backend="cute", sm_count=rng.choice([3, 8, 20])), precision_of(shape):
        request = request_for(shape, DEVICE)
        arch = request.arch()
        if shape.out_dtype:  # which torch lacks on a CPU
            reference = Reference(shape, operands, None)
        else:
            reference = contest.baseline_for(shape, operands)[0]
        found = list(all_candidates(request.problem, arch, request.options))
        for candidate in rng.sample(found, min(PLANS_EACH, len(found))):
            plan = realise(candidate, arch)
            own = results(plan, shape, request, operands)
            assert reference.judge(own).fault is None, plan
            general = results(stand_in(plan), shape, request, operands)
            assert all(map(torch.equal, own, general)), plan
            if "symmetric" in shape.op:
                assert torch.equal(own[0], own[0].mT), plan
