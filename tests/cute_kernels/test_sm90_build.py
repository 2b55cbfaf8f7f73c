"""The Hopper kernel without a GPU: what it compiles to, and what it refuses."""

import contextlib
import itertools
import re

import cutlass
import pytest
import torch
from cutlass import cute
from cutlass.cutlass_dsl import CuTeDSL

from hybrid.cli.harness.planning import request_for
from hybrid.cute_kernels.build import build
from hybrid.cute_kernels.load.tma import ring_layout
from hybrid.cute_kernels.sm90.config import Sm90Config
from hybrid.cute_kernels.sm90.mainloop import Mainloop
from hybrid.cute_kernels.sm90.tiling import Tiling
from hybrid.cute_kernels.sm90.wgmma import K_MAJOR_DESCRIPTOR
from hybrid.cute_kernels.spec import ConfigError, GemmSpec
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.planner import make_plan
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem import Matrix
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.lowering import Layout
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.plan import Choice
from tests.cute_kernels import tilings
from tests.cute_kernels.binaries import (
    local_memory_bytes,
    most_groups_in_flight,
    overlaps_wgmmas,
)
from tests.dispatch.problems import fused_problem, gathered_problem, problem, quantizing_problem

PLAIN = GemmSpec("bfloat16", "bfloat16")
HOPPER = REGISTRY["sm90"]
M, N, K = 1024, 2048, 2048
BF16, FP32, E4M3 = torch.bfloat16, torch.float32, "float8_e4m3fn"
VARIANTS = [
    problem(M, N, K),
    problem(M, N, K, "tn", torch.float16),
    problem(M, N, K, "nn", out=Matrix(FP32, M, N, N, 1)),
    problem(M, N, K, "tt", addend=Layout.contiguous(BF16, (N,))),
    problem(M, N - 1, K),
    problem(M, N, K, addend=Layout.contiguous(BF16, (M, N)), scaled=True),
    problem(M, N, 2 * K, out=Matrix(FP32, M, N, N, 1)),
]
GATE = {"epilogue": HOPPER.spec(fused_problem(M, N, K, Op.parse("swiglu"))).epilogue}
# What the planner picks for each of these is compiled too, and has this instruction.
FUSED = [
    (problem(4096, 50257, 768, "nt"), "m64n192k16"),
    (fused_problem(16384, 3072, 768, Op(activation="gelu"), bias=True), "ex2.approx"),
    (fused_problem(4096, 4096, 8192, Op.parse("gelu_tanh_slopes")), "rcp.approx"),
    (fused_problem(4096, 4096, 8192, Op(activation="silu", gated=True)), "ex2.approx"),
    (fused_problem(16, 8192, 4096, Op.parse("geglu_slopes"), bias=True), "m64n16k16"),
    (fused_problem(576, 576, 576, Op(activation="relu"), residual=True), "ld.global.u32"),
    (problem(768, 768, 65536, "tn", fusion=Op(row_sums="sum")), "ldmatrix.sync"),
    (fused_problem(8192, 24, 28672, Op(row_sums="sumsq"), b_dtype=FP32), "m64n72k16"),
    (problem(4096, 4096, 4096, "nn", FP32), "k16.f32.bf16.bf16"),
    (problem(4096, 4096, 4096, "tn", FP32, tf32=True), "k8.f32.tf32.tf32"),
    (quantizing_problem(4096, 28672, 4096), "cvt.rn.satfinite.e4m3x2"),
    (gathered_problem(8192, gated=True), "cp.async.cg.shared"),
    *(
        (request_for(Shape(m, 4096, 4096, batch, dtype, layout, op=op)).problem, instruction)
        for m, batch, dtype, layout, op, instruction in [
            (4096, 1, E4M3, "nt", "scaled_row_bias", "k32.f32.e4m3.e4m3"),
            (4096, 1, E4M3, "nt", "scaled_block", "cp.async.bulk.shared"),
            (64, 1, E4M3, "nt", "scaled_1x128_accumulate", "k32.f32.e4m3.e4m3"),
            (4096, 1, "int8", "nt", "", "s32.s8.s8"),
            (4096, 1, "bfloat16", "nt", "bias_residual", "ldmatrix.sync"),
            (8192, 8, "bfloat16", "nt", "grouped", "vote.sync.ballot"),
            (8192, 8, E4M3, "nt", "grouped_scaled_row", "k32.f32.e4m3.e4m3"),
            (8192, 8, E4M3, "nt", "grouped_scaled_block", "cp.async.ca.shared"),
            (4096, 8, "bfloat16", "tn", "grouped_k", "vote.sync.ballot"),
        ]
    ),
]


def configs():
    """Each sampled tiling and split, with the next variant that it can be picked for."""
    variants = itertools.cycle(VARIANTS)
    for tiling, swapped, splits in tilings.PLAIN:
        for split in splits if "cluster" in splits else (None, *splits):
            choice = Choice(tiling, swapped, split, 2 if split else 1)
            yield next(filter(None, (config_without_spills(v, choice) for v in variants)))


def config_without_spills(variant, choice):
    with contextlib.suppress(ConfigError):
        config = HOPPER.configure(variant, ARCHS["sm_90"], choice)[0]
        return None if config.spills else config


@pytest.mark.parametrize("config", list(configs()), ids=str)
def test_compiles_to_wgmma_and_tma_without_spills(config):
    built = build(config, "sm_90a")
    tiling, ptx = config.tiling, built.ptx
    assert f"wgmma.mma_async.sync.aligned.m64n{tiling.tile_n}k16" in ptx
    assert re.search(r"cp\.async\.bulk\.tensor\.\dd\.shared", ptx)
    assert ("multicast::cluster" in ptx) == (tiling.cluster_ctas > 1)
    stores_by_tma = config.spec.tma_store or config.spec.split == "parallel"
    assert bool(re.search(r"cp\.async\.bulk\.tensor\.\dd\.global", ptx)) == stores_by_tma
    assert ("stmatrix" in ptx) == (config.spec.stored_dtype != "float32")
    assert "griddepcontrol.wait" in ptx
    assert local_memory_bytes(built.cubin) == 0
    assert overlaps_wgmmas(built.cubin)


@pytest.mark.parametrize(("fused", "instruction"), FUSED, ids=str)
def test_the_other_kernels_compile_without_spills(fused, instruction):
    built = build(make_plan(fused, ARCHS["sm_90"], Options()).config, "sm_90a")
    assert instruction in built.ptx
    assert local_memory_bytes(built.cubin) == 0
    assert overlaps_wgmmas(built.cubin)


@pytest.mark.parametrize("tile_n", [192, 256])
def test_the_last_tiles_epilogue_has_the_use_of_the_held_registers(tile_n):
    fused = fused_problem(M, N, K, Op(activation="gelu"), bias=True, residual=True)
    config = Sm90Config(HOPPER.spec(fused), Tiling(128, tile_n))
    assert config.held_subtiles
    assert local_memory_bytes(build(config, "sm_90a").cubin) == 0


def test_no_register_of_a_is_written_while_its_wgmma_may_run():
    chosen = make_plan(problem(4096, 4096, 4096, "nn", FP32, tf32=True), ARCHS["sm_90"], Options())
    assert not chosen.repacks
    cubin = build(chosen.config, "sm_90a").cubin
    assert local_memory_bytes(cubin) == 0
    assert most_groups_in_flight(cubin) == 4


def test_tf32_describes_its_tiles_as_the_dsl_describes_16_bit_ones():
    ptx = build(Sm90Config(PLAIN, Tiling(64, 64, consumers=1)), "sm_90a").ptx
    assert str(K_MAJOR_DESCRIPTOR) in ptx


@pytest.mark.parametrize(
    ("spec", "tiling", "rule"),
    [
        ({}, Tiling(128, 256, stages=5), r"5 stages need \d+ bytes of shared memory"),
        ({}, Tiling(256, 192, 256), "bytes of shared memory"),
        ({}, Tiling(128, 128, stages=1), "at least 2 stages"),
        ({}, Tiling(128, 128, staging=1), "at least 2 staging buffers"),
        ({}, Tiling(256, 256), "256 accumulator registers"),
        ({}, Tiling(192, 256, consumers=3), "128 registers"),
        ({}, Tiling(96, 128), "tile_m must be a multiple of 128"),
        ({}, Tiling(384, 64), "TMA box of 256 rows, not 384"),
        ({}, Tiling(128, 100), "tile_n must be a multiple of 8 up to 256"),
        ({}, Tiling(128, 128, 48), "tile_k must be"),
        ({}, Tiling(128, 128, cluster_m=3), "not 3x1"),
        ({}, Tiling(128, 8, cluster_m=2), "8-row swizzle atoms"),
        ({}, Tiling(128, 128, consumers=3, pingpong=True), "ping-pong has 2"),
        ({"promote_every": 1024}, Tiling(128, 256), "128 accumulator registers"),
        ({"promote_every": 1024}, Tiling(64, 64, pingpong=True), "does not promote"),
        ({"split": "serial"}, Tiling(128, 128, pingpong=True), "whole tiles"),
        ({"split": "cluster"}, Tiling(128, 256, stages=2), "partial sums in the stages"),
        ({"dtype": "float32"}, Tiling(128, 128), "bfloat16 or tfloat32, not float32"),
        ({"dtype": "tfloat32", "b_k_major": False}, Tiling(128, 128), "B must be K-major"),
        ({"dtype": "int8", "a_k_major": False}, Tiling(128, 128), "A must be K-major"),
        ({"dtype": "tfloat32"}, Tiling(64, 64, 128, consumers=1), "one swizzle row"),
        ({"dtype": "tfloat32", "row_sums": "sum"}, Tiling(128, 128), "16-bit values of A"),
        ({"row_sums": "sum"}, Tiling(128, 128, pingpong=True), "does not reduce"),
        (GATE | {"gated": "n", "b_k_major": False}, Tiling(128, 128), "must be K-major"),
        (GATE | {"gated": "n", "split": "parallel"}, Tiling(128, 128), "does not pair"),
        (GATE | {"gated": "n"}, Tiling(128, 48, cluster_m=2), "each half of a gated B"),
        (GATE | {"gated": "m"}, Tiling(128, 64), "a slab of gate and a slab of up"),
    ],
)
def test_an_impossible_config_names_its_rule(spec, tiling, rule):
    with pytest.raises(ConfigError, match=rule):
        Sm90Config(GemmSpec(**vars(PLAIN) | spec), tiling)


def test_a_composed_swizzle_layout_never_reaches_wgmma():
    config = Sm90Config(PLAIN, Tiling(128, 128))

    @cute.jit
    def trace():
        pointer = cute.make_ptr(cutlass.BFloat16, 0, cutlass.AddressSpace.smem, assumed_align=1024)
        composed = cute.make_tensor(pointer, ring_layout(config.a_ring))
        Mainloop.create(config, None, composed, composed)

    with pytest.raises(ConfigError, match=r"a: .* affine layout with the swizzle on the pointer"):
        cute.compile(trace, options="--gpu-arch sm_90a")


def test_compiling_ignores_the_programs_arguments(monkeypatch, capfd):
    monkeypatch.setattr("sys.argv", ["train.py", "-h", "768", "-d", "data"])
    monkeypatch.setattr(CuTeDSL, "_runtime_can_run_compiled", lambda *_: True)  # as beside a GPU
    assert "wgmma" in build(Sm90Config(PLAIN, Tiling(64, 8, consumers=1)), "sm_90a").ptx
    assert capfd.readouterr() == ("", "")
