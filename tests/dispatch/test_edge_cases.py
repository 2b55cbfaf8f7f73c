"""Inputs that broke other GEMM libraries, through `hybrid.matmul`, on every back end."""

import gc
import itertools
import math

import pytest
import torch

import hybrid
from hybrid.dispatch.problem.workspace import WORKSPACE_LIMIT, Workspace
from hybrid.dispatch.runtime import copies, executor
from tests import support
from tests.hybrid.pytorch import planned
from tests.support import (
    DEVICE,
    HAS_CUTE,
    assert_accurate,
    assert_exact,
    assert_guards_intact,
    embedded,
    expect_calls,
    integers,
    normal,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
gpu = pytest.mark.gpu


@pytest.fixture(params=support.BACKENDS)
def backend(request):
    with hybrid.options(backend=request.param):
        yield request.param


def check(backend, a, b):
    reference = a.double() @ b.double()
    out = embedded(reference.shape or (1,), a.dtype).view(reference.shape)
    with expect_calls(backend):
        hybrid.matmul(a, b, out=out)
    assert_exact(out, reference)
    assert_guards_intact(out)


def ints(*shape, dtype=BF16, **layout):
    return integers(shape, dtype, **layout)


CASES = {
    "pitch of 130 bytes": lambda: (ints(64, 64, dtype=FP16, pad=1), ints(64, 64, dtype=FP16)),
    "ambiguous strides": lambda: (ints(32).as_strided((32, 1), (1, 1)), ints(1, 40)),
    "ambiguous strides of b": lambda: (ints(40, 32), ints(32).as_strided((32, 1), (1, 1))),
    "one row of a transposed matrix": lambda: (ints(8, 64, layout="t")[:1], ints(64, 40)),
    "one element": lambda: (ints(1, 1), ints(1, 1)),
    "dot product": lambda: (ints(203), ints(203)),
    "batch times vector": lambda: (ints(3, 17, 40), ints(40)),
    "vector times batch": lambda: (ints(40), ints(3, 40, 24)),
    "odd everything": lambda: (ints(67, 131), ints(131, 45)),
    "long odd rows": lambda: (ints(19, 1001), ints(1001, 523)),
    "no unit stride": lambda: (ints(64, 128)[::2, ::2], ints(128, 90)[::2, ::3]),
    "broadcast rows": lambda: (ints(1, 64).expand(48, 64), ints(64, 1).expand(64, 40)),
    "one value everywhere": lambda: (ints(1, 1).expand(33, 50), ints(50, 40)),
    "overlapping rows": lambda: (ints(1024).unfold(0, 80, 16), ints(80, 40)),
    "odd batch stride": lambda: (ints(3, 32 * 64 + 1)[:, 1:].view(3, 32, 64), ints(3, 64, 40)),
    "attention heads": lambda: (
        ints(2, 48, 3, 32).transpose(1, 2),
        ints(2, 40, 3, 32).permute(0, 2, 3, 1),
    ),
    "unaligned broadcast batches": lambda: (ints(3, 1, 9, 21), ints(2, 21, 13)),
    "three batch levels": lambda: (ints(2, 1, 3, 16, 24), ints(4, 1, 24, 8)),
    **{f"mixed majors, K = {k}": lambda k=k: (ints(128, k), ints(k, 128)) for k in (64, 128, 192)},
}


@pytest.mark.parametrize("case", CASES)
def test_awkward_operands(backend, case):
    check(backend, *CASES[case]())


def test_a_misaligned_pointer_after_an_aligned_call(backend):
    for a_offset, b_offset, out_offset in (0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1):
        a, b = ints(64, 64, offset=a_offset), ints(64, 64, offset=b_offset)
        out = hybrid.matmul(a, b, out=embedded((64, 64), BF16, offset=out_offset))
        assert_exact(out, a.double() @ b.double())
        assert_guards_intact(out)


def test_an_output_whose_batches_need_three_loops(backend):
    a, b = ints(2, 3, 2, 8, 16), ints(2, 3, 2, 16, 8)
    out = embedded((2, 3, 2, 8, 8), BF16).permute(2, 1, 0, 3, 4)
    assert [repack.operand for repack in hybrid.explain(a, b, out=out).repacks] == ["out"]
    assert_exact(hybrid.matmul(a, b, out=out), a.double() @ b.double())
    assert_guards_intact(out)


def test_non_finite_values_stay_in_their_rows_and_columns(backend):
    a, b = ints(70, 200), ints(200, 72)
    a[0, 0], a[69, 199], b[7, 71] = math.inf, math.nan, -math.inf
    check(backend, a, b)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_only_the_final_result_can_overflow(backend, mode):
    a = torch.full((16, 1024), 200.0, dtype=FP16, device=DEVICE)
    b = torch.cat([a.T[:512], -a.T[:512]])
    with hybrid.options(split_k=2, split_k_mode=mode):
        assert hybrid.explain(a, b).choice.slices == 2
        check(backend, a, b)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_dirty_workspace_changes_nothing(backend, mode, monkeypatch):
    size, k = (1024, 8192) if support.HAS_GPU else (48, 1024)
    a, b = ints(size, k), ints(k, size, layout="t")
    dirtied = []

    def dirty_empty(shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)
        if dtype == torch.uint8:
            dirtied.append(tensor.fill_(0xFF))
        return tensor

    with hybrid.options(split_k=8, split_k_mode=mode):
        plan = hybrid.explain(a, b)
        assert (plan.choice.split, plan.choice.slices) == (mode, 8)
        monkeypatch.setattr(executor, f"empty_strided_{DEVICE}", dirty_empty)
        with planned():
            check(backend, a, b)
    assert [buffer.numel() for buffer in dirtied] == [plan.workspace.bytes]


def test_only_a_workspaces_flags_are_zeroed():
    def ones(shape, _strides, dtype):
        return torch.ones(shape, dtype=dtype)

    assert Workspace(flags=32, partials=8).allocator(ones)().tolist() == [0] * 128 + [1] * 32
    assert Workspace(partials=8).allocator(ones)().tolist() == [1] * 32


@pytest.mark.parametrize(("layout", "k"), [("nt", 2048), ("nn", 2048), ("nt", 4096)])
def test_a_row_has_the_same_bits_whatever_m_is(backend, layout, k):
    ms, n = ((1, 12, 64, 129, 1000, 4096), 1024) if support.HAS_GPU else ((1, 70), 40)
    a, b = normal((ms[-1], k), BF16), normal((k, n), BF16, layout[1])
    with hybrid.options(batch_invariant=True):
        whole = hybrid.matmul(a, b, out_dtype=FP32)
        for m, start in itertools.product(ms[:-1], (0, 37)):
            rows = slice(start, start + m)
            assert torch.equal(hybrid.matmul(a[rows], b, out_dtype=FP32), whole[rows])


@gpu
def test_offsets_past_2_to_the_31(backend):
    a, b = ints(8209, 512, 1), ints(8209, 1, 512)
    with expect_calls(backend):
        result = hybrid.matmul(a, b)
    for part in slice(0, 4), slice(8188, 8209):
        assert_exact(result[part], a[part].double() @ b[part].double())


@gpu
def test_a_small_operand_with_far_offsets(backend):
    far = torch.empty(2**31 + 2**27, dtype=BF16, device=DEVICE)
    for pitch in 2**27, 2**27 + 1:
        a = far.as_strided((17, 64), (pitch, 1)).copy_(ints(17, 64))
        check(backend, a, ints(64, 40))
        check(backend, a.T, ints(17, 40))


@gpu
def test_more_batches_than_a_grid_dimension_holds(backend):
    check(backend, ints(70000, 16, 16), ints(70000, 16, 16))


@gpu
@pytest.mark.parametrize("out_dtype", [None, FP32], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    "shape", [(2048, 2048, 2048), (16, 4096, 4096), (1024, 1024, 32768)], ids=str
)
def test_as_accurate_as_torch(backend, shape, dtype, out_dtype):
    m, n, k = shape
    a, b = normal((m, k), dtype), normal((k, n), dtype, "t")
    torchs = torch.mm(a, b, out_dtype=out_dtype) if out_dtype else a @ b
    assert_accurate(hybrid.matmul(a, b, out_dtype=out_dtype), a, b, torchs)


@gpu
@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_streams_give_the_same_bits_as_a_serial_run(backend, mode):
    pairs = [(normal((1024, 8192), BF16), normal((8192, 1024), BF16, "t")) for _ in range(4)]
    with hybrid.options(split_k=8, split_k_mode=mode):
        expected = [hybrid.matmul(a, b) for a, b in pairs]
        torch.cuda.synchronize()
        results, streams = [], [torch.cuda.Stream() for _ in pairs]
        for stream, pair in itertools.islice(itertools.cycle(zip(streams, pairs, strict=True)), 80):
            with torch.cuda.stream(stream):
                results.append(hybrid.matmul(*pair))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, itertools.cycle(expected)))


def chained(call, x, times):
    """In a graph, where nothing lies between one call's kernels and the next's."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(times):
            x = call(x)
    graph.replay()
    return x


@gpu
def test_each_call_sees_the_one_before(backend):
    """Dependent launch lets a kernel start early, but not read or write early."""
    x, shift = ints(16, 4096), torch.eye(4096, dtype=BF16, device=DEVICE).roll(1, 1)
    assert torch.equal(chained(lambda y: hybrid.matmul(y, shift), x, 200), x.roll(200, 1))


@gpu
def test_a_second_repack_sees_the_call_before(backend):
    """It runs beside the first repack, and does not itself wait before it reads."""
    shift, x = torch.eye(2049, dtype=BF16, device=DEVICE).roll(1, 0), ints(2049, 2051)
    assert [repack.operand for repack in hybrid.explain(shift, x).repacks] == ["a", "b"]
    assert torch.equal(chained(lambda y: hybrid.matmul(shift, y), x, 100), x.roll(100, 0))


@gpu
def test_a_first_call_inside_a_graph_capture(backend, tmp_path):
    support.output_of(
        """
        import torch, hybrid
        a, b = (torch.zeros(s, device="cuda", dtype=torch.half) for s in ((100, 1001), (1001, 64)))
        graph = torch.cuda.CUDAGraph()
        with hybrid.options(split_k=4, split_k_mode="serial"), torch.cuda.graph(graph):
            result = hybrid.matmul(a, b)
        for _ in range(3):
            a.random_(-2, 3), b.random_(-2, 3)
            graph.replay()
            assert torch.equal(result, (a.double() @ b.double()).half())
        """,
        HYBRID_BACKEND=backend,
        HYBRID_CACHE_DIR=tmp_path,
    )


@gpu
@pytest.mark.parametrize(
    "shape",
    [(4096, 4096, 4096), (8192, 6144, 4096), (256, 256, 65536), (2048, 1001, 1003)],
    ids=str,
)
def test_a_call_allocates_only_what_its_plan_lists(backend, shape):
    m, n, k = shape
    a, b = normal((m, k), BF16), normal((k, n), BF16, "t")
    plan = hybrid.explain(a, b)
    gc.collect()  # or an earlier test's tensors might be freed during the call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = hybrid.matmul(a, b)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes
    assert extra == plan.workspace.bytes + sum(repack.bytes for repack in plan.repacks)
    assert plan.workspace.bytes <= WORKSPACE_LIMIT
    assert extra == 0 or m < 4096


@gpu
def test_without_memory_for_a_repack_the_copy_free_kernel_runs(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("no memory for the copy")

    a, b = ints(2048, 2049), ints(2049, 2047)
    if not (HAS_CUTE or hybrid.explain(a, b).repacks):
        pytest.skip("this GPU's tensor cores are too slow to gain from a copy")
    monkeypatch.setattr(copies, "allocate", refuse)
    check("triton", a, b)
    with hybrid.options(batch_invariant=True), pytest.raises(torch.OutOfMemoryError):
        hybrid.matmul(a, b)
