"""The Triton tilings that the planner picks from, compiled for GPUs that are not at hand."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import torch

from hybrid.cli.harness.compiling import kernels_of
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import planner
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.formats import TF32
from hybrid.dispatch.problem.lowering import Layout
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.plan import Choice
from hybrid.triton_kernels.config import Tiling
from tests.cute_kernels.binaries import loops_of
from tests.dispatch.problems import fused_problem, lowered, meta, problem
from tests.support import grouped_request, on_gpu_but, output_of, request_of, scaled_request

MI300 = replace(
    ARCHS["sm_86"],
    name="gfx942",
    capability=0,
    smem_bytes=64 * 1024,
    platform="hip",
    known=False,
    warp_size=64,
)
SHAPES = [(8192, 8192, 8192), (256, 256, 4096), (8, 4096, 4096)]
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "tf32": torch.float32}
TMEM_COLUMNS = 512

MMA_SYNC = r"mma\.sync\.aligned\.\w+\.row\.col\.f32\.{0}\.{0}\.f32"
# (GPU, operand types, which of its tilings, the instruction that multiplies)
ALL, SOME, LARGEST = slice(None), slice(None, None, 3), slice(1)
TARGETS = [
    (ARCHS["sm_80"], ["bf16"], ALL, MMA_SYNC),
    (ARCHS["sm_80"], ["tf32"], SOME, MMA_SYNC),
    (ARCHS["sm_86"], ["f16", "tf32"], ALL, MMA_SYNC),
    (ARCHS["sm_89"], ["bf16", "tf32"], SOME, MMA_SYNC),
    (ARCHS["sm_120"], ["bf16", "tf32"], SOME, MMA_SYNC),
    (ARCHS["sm_121"], ["f16", "tf32"], LARGEST, MMA_SYNC),
    (ARCHS["sm_87"], ["f16"], LARGEST, MMA_SYNC),
    (ARCHS["sm_100"], ["bf16"], ALL, r"tcgen05\.mma|" + MMA_SYNC),
    (ARCHS["sm_103"], ["f16", "tf32"], LARGEST, r"tcgen05\.mma"),
    (ARCHS["sm_75"], ["bf16"], LARGEST, r"fma\.rn\.f32"),
    (MI300, ["bf16"], SOME, r"v_mfma_f32"),
]


def plans(arch, dtype):
    """One for each tiling, those with the most shared memory first. B takes each major in turn."""
    found = {}
    for (m, n, k), b_is_transposed in itertools.product(SHAPES, [False, True]):
        a, b, out = (Layout.contiguous(DTYPES[dtype], s) for s in ((m, k), (k, n), (m, n)))
        b = b._replace(strides=(1, k)) if b_is_transposed else b
        made = lowered(a, b, out, tf32=dtype == "tf32")
        for candidate in planner.candidates(REGISTRY["triton"], made, arch, Options(split_k=1)):
            majors = found.setdefault(candidate.choice.tiling, {})
            majors[b_is_transposed] = planner.realise(candidate, arch)
    tilings = sorted(found, key=lambda tiling: -tiling.smem_bytes(DTYPES[dtype].itemsize))
    return [list(found[t].values())[i % len(found[t])] for i, t in enumerate(tilings)]


def inspect_targets():
    """Runs in a child, since Triton cannot compile in a process that interprets."""
    for arch, dtypes, which, instruction in TARGETS:
        for dtype in dtypes:
            for plan in plans(arch, dtype)[which]:
                files = REGISTRY["triton"].compile(plan.config, arch)
                by_suffix = {name.rpartition(".")[2]: data for name, data in files.items()}
                assembly = by_suffix["amdgcn" if arch.platform == "hip" else "ptx"].decode()
                yield {
                    "arch": arch.name,
                    "config": str(plan.config),
                    "is_for_arch": bool(re.search(rf"target.*{arch.name}", assembly)),
                    "multiplies": bool(re.search(instruction.format(dtype), assembly)),
                    "spare_smem": arch.smem_bytes - json.loads(by_suffix["json"])["shared"],
                }


def test_tilings_use_the_tensor_cores_and_fit_shared_memory():
    printed = output_of("""
        import json
        from tests.triton_kernels.test_targets import inspect_targets
        print(json.dumps(list(inspect_targets())))
    """)
    kernels = json.loads(printed.splitlines()[-1])
    assert {kernel["arch"] for kernel in kernels} == {arch.name for arch, *_ in TARGETS}
    faulty = [
        k for k in kernels if not (k["is_for_arch"] and k["multiplies"] and k["spare_smem"] >= 0)
    ]
    assert faulty == []


def inspect_fused():
    """What each GPU's planner picks for large fused and float32 calls, with their repacks."""
    sizes = 4096, 4096, 4096
    problems = [
        fused_problem(*sizes, Op.parse("gelu_slopes"), bias=True, residual=True),
        fused_problem(*sizes, Op(activation="silu", gated=True)),
        fused_problem(8192, 24, 28672, Op(row_sums="sumsq"), b_dtype=torch.float32),
        problem(*sizes, "nn", torch.float32),
        problem(*sizes, "tn", torch.float32, tf32=True),
    ]
    for name, some in ("sm_86", problems[:3]), ("sm_90", problems[3:]), ("sm_100", problems[2:4]):
        arch = ARCHS[name]
        for kernel in kernels_of(planner.make_plan(p, arch, Options("triton")) for p in some):
            for file, data in REGISTRY["triton"].compile(kernel.config, arch).items():
                if file.endswith(".json"):
                    used = json.loads(data)
                    fits_tmem = (used.get("tmem_size") or 0) <= TMEM_COLUMNS
                    yield str(kernel), used["shared"] <= arch.smem_bytes and fits_tmem


def test_fused_and_float32_kernels_compile_and_fit_on_chip():
    printed = output_of("""
        import json
        from tests.triton_kernels.test_targets import inspect_fused
        print(json.dumps(list(inspect_fused())))
    """)
    kernels = json.loads(printed.splitlines()[-1])
    assert all(any(word in name for name, _ in kernels) for word in ("bf16x3", "join", "round"))
    assert [name for name, fits in kernels if not fits] == []


def inspect_bytes_and_groups():
    """What the planner picks for large 8-bit and grouped calls, with their repacks."""
    n, e4m3, e5m2, int8 = 4096, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
    a, b = meta(n, n, dtype=e5m2), meta(n, n, dtype=e4m3, layout="t")
    experts, offs = meta(8, n, n, dtype=torch.bfloat16), meta(8, dtype=torch.int32)
    rows = scaled_request(a, b, meta(n, 1), meta(1, n))
    blocks = scaled_request(a, b, meta(n, 32), meta(32, 32))
    odd = scaled_request(a[1:, 1:], b.T[1:, 1:], meta(), meta(), fast_accum=True)
    integers = request_of(a.view(int8), b.view(int8), out_dtype=torch.int32)
    ragged_m = grouped_request(experts[0], experts, offs)
    ragged_k = grouped_request(a, b, offs, meta(8 * n), meta(8 * n))
    for arch, request, instruction in [
        (ARCHS["sm_80"], blocks, MMA_SYNC.format("f16")),
        (ARCHS["sm_80"], integers, r"mma\.sync\S+\.s32\.s8\.s8"),
        (ARCHS["sm_80"], ragged_m, MMA_SYNC.format("bf16")),
        (ARCHS["sm_89"], rows, r"mma\.sync\S+\.e5m2\.e4m3(?s:.*)(add|fma)(\.rn)?\.f32"),
        (ARCHS["sm_90"], odd, r"wgmma\S+\.e5m2\.e4m3"),
        (ARCHS["sm_86"], ragged_k, MMA_SYNC.format("f16")),
        (ARCHS["sm_100"], blocks, r"tcgen05\.mma\S+f8f6f4"),
        (MI300, blocks, r"v_mfma_f32\w+f16"),
    ]:
        for kernel in kernels_of([planner.make_plan(request.problem, arch, Options("triton"))]):
            files = REGISTRY["triton"].compile(kernel.config, arch)
            by_suffix = {name.rpartition(".")[2]: data for name, data in files.items()}
            assembly = by_suffix["amdgcn" if arch.platform == "hip" else "ptx"].decode()
            wanted = r"st\.global\.v4\.b32" if "copy" in str(kernel) else instruction
            fits = json.loads(by_suffix["json"])["shared"] <= arch.smem_bytes
            yield f"{arch.name} {kernel}", fits and bool(re.search(wanted, assembly))


def test_8_bit_and_grouped_kernels_use_the_tensor_cores_and_fit_shared_memory():
    printed = output_of("""
        import json
        from tests.triton_kernels.test_targets import inspect_bytes_and_groups
        print(json.dumps(list(inspect_bytes_and_groups())))
    """)
    kernels = json.loads(printed.splitlines()[-1])
    assert sum("words" in name for name, _ in kernels) == 2
    assert [name for name, is_sound in kernels if not is_sound] == []


def test_hoppers_wgmmas_overlap():
    output_of("""
        from hybrid.dispatch.problem.arch import ARCHS
        from hybrid.dispatch.backends.registry import REGISTRY
        from hybrid.dispatch.problem.options import Options
        from hybrid.dispatch.planning.planner import make_plan
        from tests.cute_kernels.binaries import overlaps_wgmmas
        from tests.dispatch.problems import problem

        for layout, k in ("nt", 8192), ("nn", 8200):
            plan = make_plan(problem(8192, 8192, k, layout), ARCHS["sm_90"], Options("triton"))
            files = REGISTRY["triton"].compile(plan.config, plan.arch)
            (cubin,) = (data for name, data in files.items() if name.endswith("gemm.cubin"))
            assert overlaps_wgmmas(cubin), plan.config
    """)


@pytest.mark.parametrize("out_strides", on_gpu_but([(1, 4096), (4096, 1), (4098, 1)], 0), ids=str)
def test_a_persistent_kernels_epilogue_fits_beside_its_stages(out_strides):
    matrix = Layout.contiguous(torch.bfloat16, (4096, 4096))
    bias, out = matrix._replace(strides=(0, 1)), matrix._replace(strides=out_strides)
    some = lowered(matrix, matrix, out, bias, scaled=True)
    offered = REGISTRY["triton"].candidates(some, ARCHS["sm_90"], Options())
    tilings = [choice.tiling for _, choice in offered if choice.tiling.persistent]
    assert len(tilings) == 2
    used = [json.loads(compiled(some, "sm_90", tiling)["json"])["shared"] for tiling in tilings]
    assert max(used) <= ARCHS["sm_90"].smem_bytes


def compiled(some, name, tiling):
    """One tiling's files, by their suffixes."""
    config, _ = REGISTRY["triton"].configure(some, ARCHS[name], Choice(tiling))
    files = REGISTRY["triton"].compile(config, ARCHS[name])
    return {file.rpartition(".")[2]: data for file, data in files.items()}


def inspect_shared_operands():
    """For Hopper's loops whose threads read A too: how many WGMMAs each step leaves running."""
    for some in [
        fused_problem(1024, 1024, 8192, Op(row_sums="sum")),
        fused_problem(8192, 24, 28672, Op(row_sums="sumsq"), b_dtype=torch.float32),
        problem(256, 256, 4096, "nt", torch.float32, tf32=True),
        problem(256, 256, 4096, "nt", torch.float32),  # its two rare loops too
    ]:
        tiling = Tiling(64, 64, 32, 4, 3, bf16x3=some.dtype == "float32")
        some = some.with_format(TF32) if some.is_mixed else some
        cubin = compiled(some, "sm_90", tiling)["cubin"]
        loops = [loop for loop in loops_of(cubin) if re.search(r"LDSM?\S* R\d", loop)]
        yield [re.findall(r"DEPBAR.LE gsb0, (\w+)", loop)[-1] for loop in loops if "GMMA" in loop]


def test_a_step_whose_threads_read_a_waits_for_its_wgmmas():
    """Triton would otherwise overwrite the operand, in registers or in shared memory."""
    printed = output_of("""
        import json
        from tests.triton_kernels.test_targets import inspect_shared_operands
        print(json.dumps(list(inspect_shared_operands())))
    """)
    assert [set(waits) for waits in json.loads(printed.splitlines()[-1])] == [{"0x0"}] * 4


@pytest.mark.parametrize(
    ("name", "sizes", "instruction"),
    [
        ("sm_80", (2048, 512, 500), "HMMA"),
        ("sm_90", (800_000, 54, 44), "HGMMA"),
        ("sm_90", (800_000, 54, 45), "HGMMA"),  # whose values come singly
        ("sm_100", (2048, 512, 512), "HMMA"),
    ],
)
def test_float32s_mainloop_is_pipelined_on_the_tensor_cores_and_does_not_spill(
    name, sizes, instruction
):
    some = problem(*sizes, dtype=torch.float32)
    _, choice = min(REGISTRY["triton"].estimates(some, ARCHS[name], Options()), key=lambda x: x[0])
    mainloop = next(loops_of(compiled(some, name, choice.tiling)["cubin"]))
    assert re.search(rf"{instruction}\S*BF16", mainloop)
    assert "LDGSTS" in mainloop
    assert not re.search("STL|LDL", mainloop)


@pytest.mark.parametrize("tiling", [Tiling(64, 64, 64, 4, 2), Tiling(32, 64, 64, 4, 2)], ids=str)
def test_no_tmem_is_held_while_waiting_for_another_kernel(tiling):
    files = compiled(problem(512, 512, 512), "sm_100", tiling)
    has_tmem, waits = b"tcgen05.alloc" in files["ptx"], b"griddepcontrol.wait" in files["ptx"]
    assert has_tmem == tiling.fills_warpgroups
    assert waits == json.loads(files["json"])["launch_pdl"] == (not has_tmem)


def test_the_epilogue_leaves_no_contraction_to_the_compiler():
    """ptxas may fuse only a multiplication and an addition that state no rounding."""
    matrix = Layout.contiguous(torch.bfloat16, (64, 64))
    some = lowered(*[matrix] * 4, scaled=True, residual=matrix, fusion=Op(activation="silu"))
    ptx = compiled(some, "sm_90", Tiling(16, 64, 64, 4, 2))["ptx"].decode()
    assert "mul.rn.f32" in ptx
    assert not re.search(r"\b(mul|add|sub)\.f32", ptx)
