"""The Blackwell kernel's layouts, against those that the DSL's own helpers give NVIDIA's GEMMs.

These are only traced, which is quick enough for every tiling, type and layout.
"""

import itertools

import cutlass
import pytest
from cutlass import Float32, Int32, Int64, cute
from cutlass.utils import blackwell_helpers

from hybrid.cute_kernels.call import DTYPES, global_pointer
from hybrid.cute_kernels.load.tma import TmaMatrix, ring_layout
from hybrid.cute_kernels.sm100 import mma
from hybrid.cute_kernels.sm100.config import Sm100Config
from hybrid.cute_kernels.sm100.readout import Readout
from hybrid.cute_kernels.spec import FP8_TYPES, GemmSpec
from tests.cute_kernels.tilings import ALL_OF_BLACKWELL as TILINGS

each_tiling = pytest.mark.parametrize("tiling", TILINGS, ids=str)


class TracedError(Exception):
    """Ends a compilation once its checks have run."""


def trace(check, configs):
    def check_all():
        for config in configs:
            check(config)
        raise TracedError

    @cute.jit
    def entry():
        check_all()

    with pytest.raises(TracedError):
        cute.compile(entry, options="--gpu-arch sm_100a")


def by_mode(layout):
    return [str(cute.coalesce(cute.get(layout, [i]))) for i in range(cute.rank(layout))]


def check_operands(config):
    instruction, tile = mma.make_mma(config), config.worker_tile
    cluster = config.ctas, 1, 1, 1
    operands = [
        (config.a_ring, blackwell_helpers.make_smem_layout_a, cute.nvgpu.make_tiled_tma_atom_A),
        (config.b_ring, blackwell_helpers.make_smem_layout_b, cute.nvgpu.make_tiled_tma_atom_B),
    ]
    for ring, make_layout, make_atom in operands:
        dtype = DTYPES[ring.dtype]
        ours, theirs = ring_layout(ring), make_layout(instruction, tile, dtype, ring.depth)
        assert str(ours.inner) == str(theirs.inner), config
        assert by_mode(mma.by_instruction(config, ours.outer)) == by_mode(theirs.outer), config

        pitch = cute.assume(Int64(4096), divby=16)
        stride = (pitch, 1, pitch, pitch) if ring.row_major else (1, pitch, pitch, pitch)
        layout = cute.make_layout((Int32(4096).ir_value(),) * 4, stride=stride)
        matrix = cute.make_tensor(global_pointer(Int64(0), dtype, 16), layout)
        loaded = TmaMatrix.for_load(matrix, ring, cta_group=mma.cta_group(config))
        op = blackwell_helpers.cluster_shape_to_tma_atom_A(cluster[:3], instruction.thr_id)
        atom, _ = make_atom(op, matrix, theirs, tile, instruction, cluster)
        # An atom's type spells out its box, its bytes, its data format and its CTA group.
        assert str(loaded.atom.type) == str(atom.type), config
        assert "tma_gbasis" in str(atom.type)

    # The MMA expects of each CTA the rows that its TMA warp fetches, and gives it those of A.
    for rank in range(config.ctas):
        view, (m, n, k) = instruction.get_slice(rank), tile
        assert view.partition_A(cute.make_identity_tensor((m, k)))[0] == (rank * 128, 0)
        assert view.partition_B(cute.make_identity_tensor((n, k)))[0] == (rank * n // 2, 0)
        assert view.partition_C(cute.make_identity_tensor((m, n)))[0] == (rank * 128, 0)


@each_tiling
def test_operands_are_loaded_and_laid_out_as_in_nvidias_gemm(tiling):
    dtypes = "float16", "bfloat16", "tfloat32", *FP8_TYPES
    cases = itertools.product(dtypes, [True, False], [True, False])
    specs = [GemmSpec(dtype, "float32", *majors) for dtype, *majors in cases]
    trace(check_operands, [Sm100Config(spec, tiling) for spec in specs])


def check_gated_halves(config):
    """The MMA finds the gate's rows in the first half of its N, and the up's in the second."""
    ring, half = config.b_ring, config.tiling.tile_n // 2
    assert (ring.boxes.rows, ring.halves * config.ctas) == (half, 2)
    tiles, boxes = ring_layout(ring), ring_layout(ring.boxes)
    assert str(tiles.inner) == str(boxes.inner)
    for stage, box, row in itertools.product((0, ring.depth - 1), range(ring.halves), range(half)):
        loaded = boxes.outer((row, 8, stage * ring.halves + box))
        assert loaded == tiles.outer((box * half + row, 8, stage))


def test_a_gate_and_its_up_stack():
    gate = {"gated": "n"}
    cases = itertools.product(["bfloat16", "tfloat32"], [t for t in TILINGS if t.tile_n % 64 == 0])
    configs = [Sm100Config(GemmSpec(dtype, "float32", **gate), t) for dtype, t in cases]
    trace(check_gated_halves, configs)


def check_readout(config):
    """The epilogue and the staging copy take each register for the element that TMEM gave it."""
    base = cute.make_ptr(Float32, 0, cutlass.AddressSpace.tmem, assumed_align=16)
    acc, ring = mma.accumulators(config, base), config.out_ring
    assert by_mode(acc.layout)[-1] == f"2:{config.tiling.tile_n}"
    for thread in 0, 37, 127:
        readout = Readout.create(config, acc, thread)
        subtile = cute.make_identity_tensor((ring.rows, ring.cols))
        staged = readout.to_shared.get_slice(thread).partition_S(subtile)
        loaded = readout.to_shared.retile(cute.make_rmem_tensor(readout.places.shape, Float32))
        assert cute.product_each(loaded.shape) == cute.product_each(staged.shape)
        values = range(cute.size(staged))
        assert [readout.places[loaded.layout(i)] for i in values] == [staged[i] for i in values]


@each_tiling
def test_accumulators_reach_their_places(tiling):
    cases = itertools.product(["bfloat16", "float32"], [True, False])
    specs = [GemmSpec("bfloat16", dtype, out_n_major=n_major) for dtype, n_major in cases]
    trace(check_readout, [Sm100Config(spec, tiling) for spec in specs])
