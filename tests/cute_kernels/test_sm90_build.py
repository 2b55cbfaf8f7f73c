"""The Hopper kernel without a GPU: what it compiles to, and what it refuses."""

import itertools
import re

import cutlass
import pytest
from cutlass import cute

from hybrid.cute_kernels.build import build
from hybrid.cute_kernels.sm90.config import Sm90Config, Tiling
from hybrid.cute_kernels.sm90.mainloop import Mainloop
from hybrid.cute_kernels.spec import ConfigError, EpilogueSpec, GemmSpec
from hybrid.cute_kernels.tma import ring_layout
from hybrid.dispatch.families.sm90 import MENU
from tests.cute_kernels.binaries import local_memory_bytes

PLAIN = GemmSpec("bfloat16", "bfloat16")
BIAS = EpilogueSpec(True, "bfloat16", addend_along_m=False, addend_unit_stride="col")
VARIANTS = [
    {},
    {"a_k_major": False, "b_k_major": False, "dtype": "float16", "out_dtype": "float16"},
    {"b_k_major": False, "out_dtype": "float32"},
    {"a_k_major": False, "epilogue": BIAS},
    {"tma_store": False},
    {"epilogue": EpilogueSpec(True, "bfloat16", addend_unit_stride="col")},
]


def configs(variants):
    """Every tiling and split of the menu, each with the next of the variants."""
    for entry in MENU:
        for split in dict.fromkeys(
            (None, *("serial" if s == "stream" else s for s in entry.splits))
        ):
            fields = {**vars(PLAIN), "out_n_major": not entry.swapped, "split": split}
            yield Sm90Config(GemmSpec(**fields | next(variants)), entry.tiling)


@pytest.mark.parametrize("config", list(configs(itertools.cycle(VARIANTS))), ids=str)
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


@pytest.mark.parametrize(
    ("spec", "tiling", "rule"),
    [
        ({}, Tiling(128, 256, stages=5), r"5 stages need \d+ bytes of shared memory"),
        ({}, Tiling(256, 192, 256), "bytes of shared memory"),
        ({}, Tiling(128, 128, stages=1), "at least 2 stages"),
        ({}, Tiling(256, 256), "256 accumulator registers"),
        ({}, Tiling(192, 256, consumers=3), "128 registers"),
        ({}, Tiling(96, 128), "tile_m must be a multiple of 128"),
        ({}, Tiling(384, 64), "TMA box of 256 rows, not 384"),
        ({}, Tiling(128, 100), "tile_n must be a multiple of 8 up to 256"),
        ({}, Tiling(128, 128, 48), "tile_k must be"),
        ({}, Tiling(128, 128, cluster_m=3), "not 3x1"),
        ({}, Tiling(128, 8, cluster_m=2), "8-row swizzle atoms"),
        ({}, Tiling(128, 128, consumers=3, pingpong=True), "ping-pong has 2"),
        ({}, Tiling(128, 64, ctas_per_sm=2), "exceed an SM's registers"),
        ({"split": "serial"}, Tiling(128, 128, pingpong=True), "equal K"),
        ({"split": "cluster"}, Tiling(128, 256, stages=2), "partial sums in the stages"),
        ({"dtype": "float32"}, Tiling(128, 128), "float16 or bfloat16, not float32"),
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
        Mainloop.create(config, None, composed, composed, 0)

    with pytest.raises(ConfigError, match=r"a: .* affine layout with the swizzle on the pointer"):
        cute.compile(trace, options="--gpu-arch sm_90a")
