"""compute-sanitizer over each kind of kernel."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import support

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

PROGRAM = """
import sys, torch, hybrid

FP8 = torch.float8_e4m3fn

def integers(rows, cols, layout, dtype):
    if layout == "t":
        return integers(cols, rows, "n", dtype).T
    return torch.randint(-2, 3, (rows, cols)).float().to(dtype)

def run(m, n, k, batch=(), **options):
    a = torch.randint(-2, 3, (*batch, m, k)).bfloat16()
    b = torch.randint(-2, 3, (*batch, n, k)).bfloat16().mT
    bias = torch.randint(-2, 3, (n,)).bfloat16()
    with hybrid.options(**options):
        if batch:
            result = hybrid.baddbmm(bias.cuda(), a.cuda(), b.cuda()).cpu()
        else:
            result, bias = hybrid.matmul(a.cuda(), b.cuda()).cpu(), 0
    assert torch.equal(result, (a.float() @ b.float() + bias).bfloat16())

if sys.argv[1] == "shapes":
    for shape in (2056, 2040, 200), (4100, 3080, 72), (5, 1000, 2056), (301, 203, 1001):
        run(*shape)
    run(70, 45, 136, batch=(3,))
elif sys.argv[1] == "bytes":
    for layout in "nt", "tn":
        a, b = integers(301, 1001, layout[0], FP8), integers(1001, 203, layout[1], FP8)
        scales = torch.ones(301, 8).cuda(), torch.ones(8, 2).cuda()
        with hybrid.options(batch_invariant=True):  # which always repacks
            result = hybrid.scaled_mm(a.cuda(), b.cuda(), *scales).cpu()
        assert torch.equal(result, (a.float() @ b.float()).bfloat16())
    a, b = integers(1025, 2064, "n", FP8), integers(2064, 521, "t", FP8)
    with hybrid.options(sm_count=2):  # so that it pays to pack the scales
        scales = torch.ones(1025, 17).cuda(), torch.ones(17, 5).cuda()
        result = hybrid.scaled_mm(a.cuda(), b.cuda(), *scales).cpu()
    assert torch.equal(result, (a.float() @ b.float()).bfloat16())
elif sys.argv[1] == "offsets":
    from tests.groups import OFFSETS, TOTAL, expected

    offsets = OFFSETS["hostile"]
    offs = torch.tensor(offsets, dtype=torch.int32).cuda()
    x, dy = (integers(TOTAL, width, "n", torch.bfloat16) for width in (136, 72))
    weights = torch.randint(-2, 3, (len(offsets), 72, 136)).bfloat16()
    for ragged, a, b in ("m", x, weights.mT), ("n", weights, x.T), ("k", dy.T, x):
        result = hybrid.grouped_mm(a.cuda(), b.cuda(), offs).cpu()
        assert torch.equal(result, expected(ragged, a.float(), b.float(), offsets).bfloat16())
elif sys.argv[1].startswith("reduce"):
    a, b = (torch.randint(-2, 3, (1024, 8192)).bfloat16() for _ in range(2))
    with hybrid.options(split_k=8, split_k_mode=sys.argv[1].split()[1]):
        result, sums = hybrid.matmul_reduce(a.cuda(), b.cuda().T, "sum")
    assert torch.equal(result.cpu(), (a.float() @ b.float().T).bfloat16())
    assert torch.equal(sums.cpu(), a.float().sum(1))
else:
    run(1024, 1024, 8192, split_k=8, split_k_mode=sys.argv[1])
"""


@pytest.mark.parametrize("backend", support.BACKENDS)
@pytest.mark.parametrize(
    ("tool", "workload"),
    [
        ("memcheck", "shapes"),
        ("memcheck", "bytes"),
        ("memcheck", "offsets"),
        ("memcheck", "serial"),
        ("memcheck", "parallel"),
        ("memcheck", "reduce serial"),
        ("memcheck", "reduce parallel"),
        ("racecheck", "serial"),
        ("racecheck", "parallel"),
    ],
)
def test_no_errors(tool, workload, backend):
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]
    command += ["--error-exitcode", "1", sys.executable, "-c", PROGRAM, workload]
    # Without torch's caching allocator, each tensor has bounds of its own.
    variables = {"HYBRID_BACKEND": backend, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    if backend == "triton" and "reduce" in workload and support.ARCH.capability > 86:
        variables["HYBRID_ARCH"] = "sm_86"
    finished = subprocess.run(
        command, env=os.environ | variables, cwd=support.ROOT, capture_output=True, text=True
    )
    if "Device not supported" in finished.stdout + finished.stderr:  # as under gVisor
        pytest.skip("compute-sanitizer refuses this device")
    assert finished.returncode == 0, finished.stdout[-4000:] + finished.stderr[-2000:]
    assert "SUMMARY: 0 " in finished.stdout
