"""What can be shown of the Blackwell kernel without running it: see docs/internals/blackwell.md."""

import functools
import itertools
import re

import cutlass
import pytest
import torch
from cutlass import cute

from hybrid.cute_kernels.build import build
from hybrid.cute_kernels.sm100.config import HolderConfig, Sm100Config, Tiling
from hybrid.cute_kernels.spec import FP4, BlockScales, ConfigError, GemmSpec, Microscales
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.planner import make_plan
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.bf16x3 import PRODUCTS
from hybrid.dispatch.problem.lowering import Layout
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.self_check.sample import SAMPLE
from tests.cute_kernels.binaries import local_memory_bytes
from tests.cute_kernels.ptx import Kernel, tmem_faults
from tests.dispatch.problems import fused_problem, meta, problem
from tests.support import UNFUSED, grouped_request, scaled_request

BACKEND = REGISTRY["sm100"]
BF16, FP32 = torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8 = "float8_e4m3fn", "bfloat16"
HALF = "float16", "float16"
SM_SHARED_BYTES, RESERVED_PER_CTA = 228 * 1024, 1024

TYPES = [
    ("bfloat16", "bfloat16"),
    ("tfloat32", "float32"),
    ("float16", "float16"),
    ("bfloat16", "float32"),
    ("float16", "float16"),
]


def epilogue_of(fusion=UNFUSED, addend=None, **more):
    """`addend` is its dtype and shape."""
    made = problem(64, 128, 64, fusion=fusion, addend=addend and Layout.contiguous(*addend), **more)
    return BACKEND.spec(made).epilogue


EPILOGUES = [
    epilogue_of(),
    epilogue_of(addend=(FP32, (64, 128)), scaled=True),
    epilogue_of(addend=(BF16, (128,))),
]


def sample_configs():
    """Every tiling with each of its splits. The other choices go round with different periods."""
    forms = [(entry, split) for entry in SAMPLE for split in (None, *entry.splits)]
    for i, (entry, split) in enumerate(forms):
        spec = GemmSpec(
            *TYPES[i % 5],
            a_k_major=i % 4 < 2,
            b_k_major=i % 2 == 0,
            out_n_major=not entry.swapped and i % 7 != 3,
            tma_store=split != "parallel" and i % 7 not in (2, 5),
            epilogue=EPILOGUES[i // 2 % 3],
            split=split,
        )
        yield Sm100Config(spec, entry.tiling)


def planned(problem, **options):
    return make_plan(problem, ARCHS["sm_100"], Options(**options))


def config_of(tile, out_dtype="bfloat16", **spec):
    return Sm100Config(GemmSpec("bfloat16", out_dtype, **spec), Tiling(*tile))


AFFINE = {"addend": (FP32, (128,)), "scaled": True}
GELU = Op(activation="gelu", saves_derivative=True)
FULLEST = epilogue_of(GELU, residual=Layout.contiguous(FP32, (64, 128)), **AFFINE)
GATE = epilogue_of(Op(activation="silu", gated=True, saves_derivative=True), **AFFINE)
PARTS = {"out_dtype": "float32", "products": PRODUCTS, "promote_every": 192}
HC_PRENORM = fused_problem(8192, 24, 28672, Op(row_sums="sumsq"), b_dtype=FP32)
# Promoted sums beside an addend, a derivative, a residual and a direct store.
ODD_BIAS, ODD_RESIDUAL = (Layout.contiguous(FP32, shape) for shape in ((4099,), (4096, 4099)))
ODD = problem(4096, 4099, 4096, dtype=FP32, fusion=GELU, addend=ODD_BIAS, residual=ODD_RESIDUAL)
# Each kind in each of its forms. The promoted ones are those that need the most registers.
FUSED_CONFIGS = [
    config_of((256, 256), epilogue=FULLEST),
    config_of((128, 256), epilogue=GATE, gated="n"),
    config_of((256, 128), epilogue=GATE, gated="n", split="serial", **PARTS),
    config_of((128, 128), epilogue=FULLEST, **PARTS),
    config_of((128, 256), row_sums="sum", a_k_major=False, b_k_major=False),
    config_of(
        (128, 96), "float32", row_sums="sum", promote_every=1024, tma_store=False, split="serial"
    ),
    planned(ODD, backend="cute").config,
    planned(HC_PRENORM).config,
]


def scaled(m, n, k, dtypes=(E4M3, E4M3), layout="nt", scales=None, **keywords):
    """By default, with row scales."""
    a = meta(m, k, dtype=dtypes[0], layout=layout[0])
    b = meta(k, n, dtype=dtypes[1], layout=layout[1])
    scale_a, scale_b = (meta(*shape) for shape in scales or ((m, 1), (1, n)))
    return scaled_request(a, b, scale_a, scale_b, **keywords).problem


def accumulating(n, **keywords):
    """A weight gradient, whose sums are promoted beside two scales, a bias and the old `out`."""
    return scaled(512, n, 8192, bias=meta(n), out=meta(512, n), accumulate=True, **keywords)


# Each mix of types, each major and each split.
FP8_CONFIGS = [
    planned(call, backend="cute", **options).config
    for call, options in [
        (scaled(4096, 4096, 4096, bias=meta(4096, dtype=BF16)), {}),
        (accumulating(4096, dtypes=(E5M2, E4M3), layout="tn"), {}),
        (accumulating(4099, dtypes=(E4M3, E5M2)), {"split_k": 2, "split_k_mode": "serial"}),
        (
            scaled(16, 4096, 8192, (E5M2, E5M2), "tt", ((), (1, 4096)), out_dtype=torch.float16),
            {"split_k": 4, "split_k_mode": "parallel"},
        ),
    ]
]
LINES = {"promote_every": 128, "block_scales": BlockScales(1, 1)}
# The scales of 1x128 blocks on both sides need the most registers.
GROUPED_AND_SCALED = [
    config_of((256, 256), ragged="k", a_k_major=False),
    Sm100Config(GemmSpec(*FP8, epilogue=FULLEST, **LINES), Tiling(256, 128)),
    Sm100Config(GemmSpec(*FP8, epilogue=GATE, gated="n", ragged="m", **LINES), Tiling(128, 128)),
    Sm100Config(
        GemmSpec("int8", "float32", epilogue=FULLEST, promote_every=2**16), Tiling(128, 128)
    ),
]
MX, NV = Microscales("float8_e8m0fnu", 32), Microscales("float8_e4m3fn", 16)
MICROSCALED = [
    Sm100Config(
        GemmSpec(FP4, "bfloat16", epilogue=GATE, gated="n", microscales=NV), Tiling(256, 256)
    ),
    Sm100Config(
        GemmSpec(FP4, "float32", epilogue=FULLEST, promote_every=1024, microscales=MX),
        Tiling(128, 128),
    ),
]
CONFIGS = [*sample_configs(), *FUSED_CONFIGS, *FP8_CONFIGS, *GROUPED_AND_SCALED, *MICROSCALED]
each_config = pytest.mark.parametrize("config", CONFIGS, ids=str)


@functools.cache
def compiled(config):
    arch = ARCHS["sm_103" if config in CONFIGS[1::3] and config.spec.dtype != "int8" else "sm_100"]
    files = BACKEND.compile(config, arch)
    assert f".target {arch.name}a" in files["kernel.ptx"].decode()
    return Kernel(files["kernel.ptx"].decode()), files["kernel.cubin"]


@each_config
def test_compiled_kernel(config):
    """One test, so that parallel workers do not each compile the kernel."""
    kernel, cubin = compiled(config)
    assert local_memory_bytes(cubin) == 0
    assert tmem_faults(kernel) == set()
    assert_fits(kernel, config)
    assert_barriers_match_roles(kernel, config)
    (assert_scaled_mmas if config.spec.microscales else assert_instruction_descriptors)(
        kernel, config
    )
    assert_protocol(kernel, config)


def assert_fits(kernel, config):
    (alloc,), (dealloc,) = kernel.find("tcgen05.alloc"), kernel.find("tcgen05.dealloc")
    columns = kernel.constant(alloc.operands[1])
    assert columns == kernel.constant(dealloc.operands[1])
    assert columns in (32, 64, 128, 256, 512)
    assert columns >= 2 * config.tiling.tile_n
    assert columns >= config.first_scale_column + 4 * len(kernel.find("tcgen05.cp"))

    # The base's mailbox is allocated last, so it ends the shared memory that the launch asks for.
    _, mailbox = kernel.resolve(alloc.operands[0])
    assert mailbox + 4 == config.smem_bytes
    free = SM_SHARED_BYTES - RESERVED_PER_CTA - config.smem_bytes
    assert 2 * RESERVED_PER_CTA <= free < config.smem_bytes  # the holder fits, a twin does not


def assert_barriers_match_roles(kernel, config):
    ctas, (tile_m, tile_n, _) = config.tiling.tile_m // 128, config.worker_tile
    epilogue_warps = 4  # one for each quarter of TMEM's lanes
    scale_warps, handshakes = int(bool(config.scale_rings)), int(config.has_handshake)
    reducer_warps = kernel.threads // 32 - epilogue_warps - scale_warps - 2  # the TMA and MMA warps
    assert reducer_warps == (4 if config.spec.row_sums else 0)
    inits = sorted(
        (kernel.resolve(i.operands[0]), i.operands[1]) for i in kernel.find("mbarrier.init")
    )
    stage_full, stage_empty = [1] * config.stages, [1 + reducer_warps] * config.stages
    acc_full, acc_empty = [1] * config.acc_stages, [epilogue_warps * ctas] * config.acc_stages
    counts = [kernel.constant(count) for _, count in inits]
    scales = ([32] * 8 + [epilogue_warps] * 8) * scale_warps
    assert counts == scales + stage_full + stage_empty + acc_full + acc_empty + [1] * handshakes

    # Each MMA reads 32 bytes of K from every row of A and of B, whichever CTA loaded the row.
    (expect,) = kernel.find("mbarrier.arrive.expect_tx")
    read = len(kernel.find("tcgen05.mma")) * 32 * (tile_m + tile_n)
    read += len(kernel.find("tcgen05.cp")) * 512 * ctas  # a copy reads a tile of scales in each CTA
    assert kernel.constant(expect.operands[-1]) == read

    # A plain arrival frees an accumulator, a reducer's stage or a step's scales, or shakes hands.
    arrivals = [i for i in kernel.find("mbarrier.arrive") if i is not expect]
    frees = config.spec.halves if config.shared_subtiles else 1  # after a gate's load, or an up's
    if config.spec.split == "serial" and not config.spec.promote_every:
        frees *= 2  # in the last slice's loop, or in the other slices'
    assert len(arrivals) == frees + bool(reducer_warps) + scale_warps + 2 * handshakes
    if reducer_warps:
        (_, first_stage_empty), _ = inits[config.stages]
        assert kernel.resolve(arrivals[0].operands[1])[1] == first_stage_empty
    assert bool(kernel.find("ldmatrix")) == bool(reducer_warps)

    # Barrier 0 has no count, and so takes every warp of the block.
    named = {tuple(map(kernel.constant, i.operands)) for i in kernel.find("bar.sync")}
    assert named - {(0,)} == {(1, 32 * epilogue_warps)}
    groups = {g for i in kernel.instructions for g in re.findall(r"cta_group::(\d)", i.opcode)}
    assert groups == {str(ctas)}
    assert all(("multicast" in i.opcode) == (ctas == 2) for i in kernel.find("tcgen05.commit"))


def assert_instruction_descriptors(kernel, config):
    """The bit fields are those of the PTX manual's table for these four kinds."""
    spec, tiling = config.spec, config.tiling
    types = {
        "float16": ("f16", 0),
        "bfloat16": ("f16", 1),
        "tfloat32": ("tf32", 2),
        "float8_e4m3fn": ("f8f6f4", 0),
        "float8_e5m2": ("f8f6f4", 1),
        "int8": ("i8", 1),
    }
    (kind, a_type), (_, b_type) = types[spec.dtype], types[spec.b_dtype]
    assert all(f".kind::{kind}" in mma.opcode for mma in kernel.find("tcgen05.mma"))
    fields = {
        3: kind == "i8",  # saturation
        4: 2 if kind == "i8" else 1,  # int32 or float32 accumulators
        7: a_type,
        10: b_type,
        15: not spec.a_k_major,
        16: not spec.b_k_major,
        17: tiling.tile_n >> 3,
        24: tiling.tile_m >> 4,
    }
    descriptors = {kernel.constant(mma.operands[3]) for mma in kernel.find("tcgen05.mma")}
    assert descriptors == {sum(value << bit for bit, value in fields.items())}


def assert_scaled_mmas(kernel, config):
    """These descriptors depend on the scales' addresses, so only the emulator reads their bits."""
    form = r"mxf4nvf4.block_scale.(block16|scale_vec::4X)"
    form = form if config.spec.microscales == NV else r"mxf4(nvf4)?.block_scale"
    assert all(re.search(form, mma.opcode) for mma in kernel.find("tcgen05.mma"))


STEPS = {
    "mbarrier.init": "init",
    "fence.mbarrier_init": "publish",
    "griddepcontrol.wait": "predecessor",
    "tcgen05.fence::before_thread_sync": "before",
    "tcgen05.fence::after_thread_sync": "after",
    "barrier.cluster.wait": "cluster",
    "bar.sync": "bar",
    "tcgen05.alloc": "alloc",
    "tcgen05.relinquish": "relinquish",
    "tcgen05.dealloc": "dealloc",
    "mbarrier.try_wait": "wait",
    "mbarrier.arrive.expect_tx": "expect",
    "mbarrier.arrive": "arrive",
    "cp.async.bulk.tensor.4d.shared": "tma",
    "cp.async.bulk.tensor.5d.shared": "tma",
    "ldmatrix": "read",
    "cp.async.ca": "copy",
    "cp.async.mbarrier.arrive.noinc": "landed",
    "fence.proxy.async": "proxy",
    "tcgen05.cp": "scales",
    "tcgen05.mma": "mma",
    "tcgen05.commit": "commit",
    "tcgen05.ld": "ld",
    "tcgen05.wait::ld": "loaded",
}


def assert_protocol(kernel, config):
    """Each role's steps appear in the order of the table in docs/internals/blackwell.md."""
    names = (
        next((step for opcode, step in STEPS.items() if i.opcode.startswith(opcode)), None)
        for i in kernel.instructions
    )
    steps = " ".join(step for step, _ in itertools.groupby(filter(None, names)))
    meet = "before cluster after" if config.ctas == 2 else "before bar after"
    peer_is_running = f"{meet} " if config.ctas == 2 else ""
    assert steps.startswith(f"init publish predecessor {peer_is_running}alloc relinquish {meet}")
    assert "wait expect tma wait" in steps
    if config.has_handshake:  # the leader's MMA warp, and then its peer's
        assert "wait arrive proxy wait after mma commit" in steps
        assert "wait proxy arrive" in steps
    else:
        assert f"wait after {'scales ' * bool(config.spec.microscales)}mma commit" in steps
    assert not config.scale_rings or "wait copy landed" in steps
    loads = 1 if config.spec.promote_every else config.spec.halves  # a gate's, and then its up's
    loads = 1 if config.shared_subtiles else loads
    assert f"wait after {'ld loaded ' * loads}before arrive" in steps
    assert not config.spec.row_sums or "wait read proxy arrive" in steps
    assert steps.endswith(f"{meet} dealloc")
    assert len(kernel.find("tcgen05.commit")) == 2


def test_hc_prenorm_reads_a_once():
    plan = planned(HC_PRENORM)
    assert plan.config in CONFIGS
    assert plan.config.spec.row_sums == "sumsq"
    assert plan.config.spec.promote_every
    assert (plan.config.tiling.tile_n, plan.problem.n) == (96, 72)
    assert "a" not in {repack.operand for repack in plan.repacks}


@pytest.mark.parametrize("out_dtype", [BF16, FP32], ids=["plain", "promoted"])
@pytest.mark.parametrize(
    "fusion",
    [{}, {"activation": "gelu"}, {"activation": "silu", "gated": True}, {"row_sums": "sum"}],
    ids=str,
)
def test_batch_invariant_mode_has_one_tiling(fusion, out_dtype):
    problems = [fused_problem(m, 512, 8192, Op(**fusion)) for m in (1, 100, 8192)]
    problems = [p.with_matrices({"out": p.out._replace(dtype=out_dtype)}) for p in problems]
    plans = [planned(p, batch_invariant=True) for p in problems]
    ((backend, choice),) = {(plan.backend, plan.choice) for plan in plans}
    assert (backend, choice.slices) == ("cute", 1)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_fp8_of_either_major_needs_no_copy(layout):
    plan = planned(scaled(4096, 4096, 4096, (E5M2, E4M3), layout))
    assert (plan.kernel, plan.repacks) == ("sm100", ())


@pytest.mark.parametrize(
    ("k", "keywords", "run"),
    [
        (32768, {}, None),
        (2048, {"out_dtype": FP32}, None),
        (4096, {"out_dtype": FP32}, 1024),
        (4096, {"out_dtype": FP32, "fast_accum": True}, None),
    ],
)
def test_fp8_is_promoted_as_16_bit_operands_are(k, keywords, run):
    plan = planned(scaled(4096, 4096, k, **keywords))
    assert (plan.kernel, plan.config.spec.promote_every) == ("sm100", run)


EXPERTS = meta(512, 512, dtype=BF16), meta(4, 512, 512, dtype=BF16), meta(4, dtype=torch.int32)
INT8 = scaled(512, 512, 512, (torch.int8, torch.int8), "tn")


@pytest.mark.parametrize(
    "call",
    [scaled(512, 512, 512, scales=((512, 4), (4, 4))), INT8, grouped_request(*EXPERTS).problem],
    ids=["block scales", "int8", "groups"],
)
def test_it_takes_these_without_a_copy(call):
    plan = planned(call)
    assert (plan.kernel, plan.repacks) == ("sm100", ())


def test_triton_takes_int8_on_sm_103():
    plan = make_plan(INT8, ARCHS["sm_103"], Options())
    assert (plan.backend, plan.rejected["sm100"]) == (
        "triton",
        "a and b: tcgen05 has no int8 on sm_103",
    )


def test_triton_takes_int32_sums_that_could_saturate():
    long = problem(512, 512, 2**17, dtype=torch.int8)
    plan = planned(long.with_matrices({"out": long.out._replace(dtype=torch.int32)}))
    assert plan.backend == "triton"
    assert "could saturate" in plan.rejected["sm100"]


def test_the_holder_uses_its_base():
    kernel, cubin = compiled(HolderConfig(blocks=148))
    assert kernel.find("tcgen05.st")
    assert kernel.find("tcgen05.ld")
    assert tmem_faults(kernel) == set()
    assert local_memory_bytes(cubin) == 0


def test_a_constant_base_is_caught(monkeypatch):
    def base_zero(dtype, alignment, **_):
        return cute.make_ptr(dtype, 0, cutlass.AddressSpace.tmem, assumed_align=alignment)

    monkeypatch.setattr(cute.arch, "retrieve_tmem_ptr", base_zero)
    kernel = Kernel(build(CONFIGS[0], "sm_100a").ptx)
    assert tmem_faults(kernel) == {"tcgen05.mma", "tcgen05.ld", "tcgen05.dealloc"}


@pytest.mark.parametrize(
    ("opcode", "address"),
    [
        ("tcgen05.mma", r"(tcgen05\.mma\S*\s+\[)%r\d+"),
        ("tcgen05.ld", r"(tcgen05\.ld[^\[]*\[)%r\d+"),
        ("tcgen05.dealloc", r"(tcgen05\.dealloc\S*\s+)%r\d+"),
    ],
)
def test_one_stray_address_is_caught(opcode, address):
    ptx = BACKEND.compile(CONFIGS[0], ARCHS["sm_100"])["kernel.ptx"].decode()
    assert tmem_faults(Kernel(re.sub(address, r"\1%r1", ptx, count=1))) == {opcode}


@pytest.mark.parametrize(
    ("spec", "tiling", "message"),
    [
        (GemmSpec("float32", "float32"), Tiling(128, 128), "or tfloat32, not float32"),
        (GemmSpec(*HALF, ragged="m", row_sums="sum"), Tiling(128, 128), "no schedule for groups"),
        (GemmSpec(*HALF, **LINES), Tiling(128, 128), "one step of FP8, and not of float16"),
        (GemmSpec(FP4, "bfloat16"), Tiling(128, 128), "FP4 needs microscales"),
        (GemmSpec(*HALF, microscales=MX), Tiling(128, 128), "float16 has no microscales"),
        (GemmSpec(*FP8, microscales=MX), Tiling(128, 96), "a multiple of 64, not 96"),
        (GemmSpec(*FP8, microscales=MX, ragged="k"), Tiling(128, 128), "within a block of scales"),
        (GemmSpec(*FP8, microscales=MX, gated="n"), Tiling(128, 128), "tile_n = 256, not 128"),
        (GemmSpec(*HALF), Tiling(64, 128), "tile_m must be 128 or 256.*not 64"),
        (GemmSpec(*HALF), Tiling(128, 512), "half of TMEM.*not 512"),
        (GemmSpec(*HALF), Tiling(256, 96), "multiple of 64.*not 96"),
        (GemmSpec(*HALF, split="cluster"), Tiling(128, 128), "not cluster"),
        (GemmSpec(*HALF, epilogue=GATE, gated="m"), Tiling(128, 128), "A cannot be gated"),
        (GemmSpec(*HALF, epilogue=GATE, gated="n"), Tiling(128, 96), "whole subtiles.* = 96"),
        (GemmSpec(*HALF, row_sums="sum"), Tiling(256, 128), "row sums need a tile of one CTA"),
        (GemmSpec(*HALF, promote_every=1024), Tiling(128, 256), "hold 128 columns.* = 256"),
        (GemmSpec(*HALF, promote_every=1024, row_sums="sum"), Tiling(128, 128), "hold 96 col"),
    ],
)
def test_an_illegal_config_raises(spec, tiling, message):
    with pytest.raises(ConfigError, match=message):
        Sm100Config(spec, tiling)
