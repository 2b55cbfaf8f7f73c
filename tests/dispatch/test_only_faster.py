"""What `only_faster` takes from torch. Speed-ups in comments were measured on an H100."""

from dataclasses import replace

import pytest
import torch

import hybrid
from hybrid.cli.harness.planning import request_for
from hybrid.dispatch import health
from hybrid.dispatch.planning import only_faster
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.runtime import gemm
from tests.hybrid.pytorch import planned, small
from tests.support import expect_calls

TAKEN = [
    Shape(8, 5120, 5120, layout="nt"),
    Shape(512, 512, 128, batch=32),
    Shape(4096, 4096, 4100, layout="nt"),  # 2.88
    Shape(380, 768, 768, layout="nt"),  # 1.27
    Shape(3787, 1536, 1024, dtype="float32", layout="tn"),  # 2.38
    Shape(904, 3520, 320, dtype="tf32", layout="nt"),  # 1.47
    Shape(4096, 4096, 4096, dtype="tf32", layout="tn"),  # 1.41
]
BRIEF = [  # on an H200
    Shape(2, 448, 320, dtype="float32", layout="nt"),  # 3.66
    Shape(97, 20, 360, dtype="float32", layout="nt"),  # 1.86
    Shape(40, 128, 10, layout="nt"),  # 1.93
    Shape(882299, 5, 6, dtype="float16", layout="nt"),
]
LEFT = [
    Shape(501, 6144, 4096, layout="nt"),  # 0.80
    Shape(7456, 1536, 8960, layout="nt"),  # 0.88
    Shape(8, 3584, 5704, layout="tn"),  # 0.91
    Shape(129, 13, 154730, dtype="float16", layout="tn"),  # 0.70
    Shape(8192, 1, 8192),
    Shape(16, 16, 16, batch=20_000),
    Shape(1657, 320, 960, dtype="float32", layout="nt"),  # 0.44
    Shape(2744, 384, 896, dtype="tf32", layout="tn"),  # 0.78
    Shape(4096, 4096, 4096, dtype="tf32", layout="nn"),  # 0.93
    # These win on the GPU, by less than their repacks cost the host.
    Shape(513, 513, 513),
    Shape(600, 1792, 1984, dtype="tf32", layout="tn"),  # 1.20
]


def plan(shape, arch="sm_90", **options):
    with hybrid.options(arch=arch, **options):
        return replace(request_for(shape, torch.device("meta")), only_faster=True).plan()


@pytest.mark.parametrize("shape", TAKEN, ids=str)
def test_a_kind_that_wins_is_taken_on_the_gpu_that_measured_it(shape):
    backends = [plan(shape, arch).backend for arch in ("sm_90", "sm_80", "sm_100")]
    assert backends == ["cute", "torch", "torch"]


@pytest.mark.parametrize("shape", LEFT, ids=str)
def test_the_others_are_left(shape):
    left = plan(shape)
    assert (left.backend, "only_faster" in left.reason) == ("torch", True)


@pytest.mark.parametrize("options", [{"backend": "triton"}, {"batch_invariant": True}], ids=str)
def test_options_that_torch_cannot_honour_come_first(options):
    assert plan(LEFT[0], "sm_80", **options).backend == "triton"


def test_a_dropped_back_end_is_not_asked(monkeypatch):
    monkeypatch.setitem(health._failures, "cute", "it failed")
    assert plan(TAKEN[0]).backend == "torch"


def test_a_call_of_no_kind_is_not_planned(monkeypatch):
    monkeypatch.delattr(only_faster, "make_plan")
    assert plan(LEFT[0]).backend == "torch"


@pytest.mark.parametrize("shape", BRIEF, ids=str)
def test_a_brief_call_is_taken_on_any_backend(shape):
    backends = [plan(shape, arch).backend for arch in ("sm_90", "sm_80")]
    assert backends == ["triton", "torch"]


def test_a_dtype_without_kernels_is_handed_back_at_once(monkeypatch):
    monkeypatch.setattr(gemm, "OBSERVERS", [])
    a, b = small(8, 16, dtype=torch.float64), small(16, 8, dtype=torch.float64)
    with hybrid.override(only_faster=True), planned() as requests, expect_calls("torch"):
        a @ b
    assert not requests
