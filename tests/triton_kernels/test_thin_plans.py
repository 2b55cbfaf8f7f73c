"""Which products the thin kernels take, and what they compile to."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.planner import make_plan
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.lowering import Layout
from hybrid.dispatch.problem.options import Options
from hybrid.triton_kernels.thin.grid import reciprocal
from tests.cute_kernels.binaries import cuobjdump, local_memory_bytes, loops_of
from tests.dispatch.problems import fused_problem, problem, seeded
from tests.support import output_of

BF16, FP32 = torch.bfloat16, torch.float32
HOPPER, AMPERE = ARCHS["sm_90"], ARCHS["sm_80"]
SMALLEST_SMEM = 48 * 1024


def plan(*arguments, arch=HOPPER, **keywords):
    return make_plan(problem(*arguments, **keywords), arch, Options())


@pytest.mark.parametrize(
    ("m", "n", "k", "layout", "dtype", "batch", "is_thin"),
    [
        (5000, 1, 7000, "nn", FP32, (), True),
        (5000, 1, 7001, "tn", FP32, (), True),
        (5000, 1, 7001, "nn", BF16, (), True),
        (1, 1, 96, "nn", BF16, (50_000,), True),
        (6, 3000, 2048, "nt", FP32, (), True),
        (300_000, 7, 3, "nn", BF16, (), True),
        (3000, 3000, 8, "nt", FP32, (), True),
        (300_000, 24, 75, "nt", BF16, (), True),
        (100, 10, 300_000, "tn", BF16, (), True),
        (24, 24, 24, "nn", BF16, (4000,), True),
        (24, 24, 24, "nn", FP32, (4000,), True),
        (1, 64, 501, "nn", BF16, (96,), True),
        (1, 128, 75, "nn", BF16, (96,), True),
        (300_000, 100, 45, "nt", BF16, (), True),
        (2048, 4096, 32, "nt", BF16, (), True),
        (300_000, 202, 48, "nt", BF16, (), True),
        (300_000, 81, 18, "nn", FP32, (), True),
        (300_000, 44, 39, "nn", FP32, (), True),
        (300_000, 21, 37, "nt", FP32, (), True),
        (136, 6, 50_000, "tn", FP32, (), True),
        # Aligned operands that fill the tensor cores' tiles: decoding, LoRA and attention.
        (1, 4096, 4096, "nt", BF16, (), False),
        (12, 4096, 4096, "nt", FP32, (), False),
        (8, 4096, 2048, "tn", BF16, (), False),
        (2048, 4096, 64, "nt", BF16, (), False),
        (2, 64, 501, "nn", BF16, (96,), False),
        (12, 4096, 4096, "nn", FP32, (), False),
        # Bound by arithmetic, or by the launch.
        (300_000, 24, 75, "nt", FP32, (), False),
        (300_000, 113, 35, "nt", FP32, (), False),
        (24, 24, 24, "nn", BF16, (8,), False),
        (30, 30, 12, "nt", BF16, (), False),
        (512, 512, 512, "nt", FP32, (), False),
    ],
)
def test_what_is_claimed_on_hopper(m, n, k, layout, dtype, batch, is_thin):
    chosen = plan(m, n, k, layout, dtype, batch)
    assert (chosen.kernel == "thin") == is_thin
    assert not (is_thin and chosen.repacks)


@pytest.mark.parametrize(("m", "n"), [(34, 39), (39, 34)])
def test_tiny_matrices_are_stored_along_their_rows(m, n):
    assert not plan(m, n, 7, "nt", FP32, (3000,)).choice.swapped


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("keys", [20, 61, 127])
def test_a_few_short_vector_products_wait_for_memory_once(dtype, keys):
    choice = plan(1, 64, keys, "nn", dtype, (48,)).choice
    assert choice.slices == 1
    assert keys <= choice.tiling.tile_k


def test_many_vector_products_take_few_layers():
    assert plan(1, 64, 250, "nn", BF16, (5000,)).choice.tiling.lanes == 8


def test_aligned_vectors_are_claimed_where_no_cute_kernel_runs():
    assert plan(1, 4096, 4096, arch=AMPERE).kernel == "thin"


@pytest.mark.parametrize(
    "options", [Options(batch_invariant=True), Options(split_k=2), Options(split_k_mode="serial")]
)
def test_options_that_the_kernels_cannot_honour(options):
    assert make_plan(problem(5000, 1, 7001), HOPPER, options).kernel != "thin"


def test_a_fused_call_is_claimed_if_it_has_one_output():
    fused = fused_problem(5000, 1, 7001, Op(activation="relu"))
    assert make_plan(fused, HOPPER, Options()).kernel == "thin"
    training = fused_problem(5000, 1, 7001, Op(activation="relu", saves_derivative=True))
    assert make_plan(training, HOPPER, Options()).kernel != "thin"


def test_a_long_k_is_split_unless_that_is_forbidden():
    long = problem(3, 3, 10**6, "tn", FP32)
    assert make_plan(long, HOPPER, Options()).choice.slices > 100
    whole = make_plan(long, HOPPER, Options(split_k=1))
    assert (whole.kernel, whole.workspace.bytes) == ("thin", 0)


def test_slices_fill_the_gpu_though_one_slice_ends_inside_a_block():
    choice = plan(75, 13, 600_000, "tn", FP32).choice
    tiling = choice.tiling
    tiles = -(-75 // tiling.tile_m) * -(-13 // tiling.tile_n)
    assert tiles % tiling.tiles_per_block
    assert tiles * choice.slices / tiling.tiles_per_block > 2 * HOPPER.sm_count


@pytest.mark.parametrize(
    ("of_length", "most"),
    [
        (lambda rows: problem(rows, 7, 67, "nt", FP32), 1),
        (lambda rows: problem(rows, 3, 3, "nn", FP32), 2),
        (lambda count: problem(1, 1, 64, "nn", BF16, (count,)), 1),
        (lambda keys: problem(1, keys, 128, "nt", FP32, (32,)), 1),
        (lambda keys: problem(1, 128, keys, "nn", FP32, (32,)), 3),
        (lambda rows: problem(7, 67, rows, "tn", FP32), 4),
    ],
)
def test_the_long_dimension_meets_few_kernels(of_length, most):
    lengths = [*range(16, 48), *(int(1.37**power) for power in range(13, 42))]
    assert len({make_plan(of_length(n), HOPPER, Options()).config for n in lengths}) <= most


@seeded
@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_reciprocals_divide_exactly(divisor, number):
    shift, multiplier = divmod(reciprocal(divisor), 2**32)
    last = 2**31 - 1
    for hard in number, last, last - last % divisor, last - last % divisor - 1:
        assert hard * multiplier >> shift == hard // divisor


# (product, the one kind of load that it must have, and of store)
COMPILED = [
    ((5000, 2, 7000, "nt", FP32), "LDG.E.128", "STG.E"),
    ((5000, 4, 7000, "tn", FP32), "LDG.E.128", "STG.E"),
    ((300_000, 9, 165, "nn", FP32), "LDG.E", "STG.E"),
    ((300_000, 8, 12, "nn", FP32), "LDG.E.128", "STG.E.128"),
    ((32, 32, 32, "nn", BF16, (4000,)), "LDG.E.128", "STG.E.128"),
    ((300_000, 21, 75, "nt", BF16), "LDG.E.U16", "STG.E.U16"),
]


def inspect_kernels():
    """Runs in a child, since Triton cannot compile in a process that interprets."""
    for turn, (product, load, store) in enumerate(COMPILED):
        arch, bare = (HOPPER, AMPERE)[turn % 2], problem(*product)
        bias = Layout.contiguous(bare.out.dtype, (bare.n,))
        biased = problem(*product, addend=bias) if store == "STG.E.128" else bare
        config = make_plan(biased, arch, Options(split_k=1)).config
        files = REGISTRY["thin"].compile(config, arch)
        by_suffix = {name.rpartition(".")[2]: data for name, data in files.items()}
        cubin, is_fma = by_suffix["cubin"], "fma" in str(config)
        sass = cuobjdump(cubin, "-sass").replace("LDGSTS.E.BYPASS", "LDG.E")
        checks = {
            "loads": set(re.findall(r"LDG\.\S+", sass)) == {load},
            "stores": set(re.findall(r"STG\.\S+", sass)) == {store},
            "spills": local_memory_bytes(cubin) == 0,
            "shared memory": json.loads(by_suffix["json"])["shared"] <= SMALLEST_SMEM,
            "tensor cores": is_fma != bool(re.search("HG?MMA", sass)),
            "loop": not is_fma or not any(re.search("BAR|SHFL|LDS", x) for x in loops_of(cubin)),
            "dependent launch": ("ACQBULK" in sass) == (arch is HOPPER),
        }
        yield from (f"{arch.name} {config}: {name}" for name, holds in checks.items() if not holds)


def test_loads_are_wide_and_loops_stay_in_registers():
    printed = output_of("""
        import json
        from tests.triton_kernels.test_thin_plans import inspect_kernels
        print(json.dumps(list(inspect_kernels())))
    """)
    assert json.loads(printed.splitlines()[-1]) == []
