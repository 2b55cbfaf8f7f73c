"""What a call does while its kernel compiles, and that its bits do not show it."""

import functools
import hashlib
import itertools
import json
import os
from types import SimpleNamespace

import pytest
import torch
import typer

import hybrid
from bench import cold_starts
from hybrid.cli import precompile
from hybrid.cli.check import GPU_CASES, Case
from hybrid.cli.harness import contest
from hybrid.cli.harness.compiling import compile_ahead
from hybrid.cli.harness.planning import precision_of, request_for
from hybrid.cli.harness.samples import Arguments
from hybrid.cli.harness.samples import operands as operands_of
from hybrid.dispatch import health
from hybrid.dispatch.compiler import pool, scheduler
from hybrid.dispatch.compiler.job import Job, Priority
from hybrid.dispatch.health import BackendWarning, BuildError
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.planning.shape import LAYOUTS, Shape
from hybrid.dispatch.problem.arch import ARCHS, INTERPRETER
from hybrid.dispatch.problem.options import Options, options_of_environment, using
from hybrid.dispatch.runtime import executor, head_start, interim, kernels, loading
from hybrid.dispatch.runtime.gemm import forget_plans
from hybrid.dispatch.runtime.stand_ins import general_kernels, stand_ins
from tests.dispatch.fake_kernels import Fake
from tests.emulator.switch import emulating
from tests.support import DEVICE, HAS_GPU, expect_calls, output_of
from tests.triton_kernels.tensor_cores import truncating_sums

no_gpu = pytest.mark.skipif(HAS_GPU, reason="its kernels are interpreted")


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Nothing is planned, loaded or dropped yet."""
    for module, name in (health, "_failures"), (health, "_mentioned"), (interim, "_relatives"):
        monkeypatch.setattr(module, name, {})
    monkeypatch.setattr(loading, "_loaded", set())
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def fake_kernels(monkeypatch, new_process):
    """CPU tensors are planned for the interpreter, whose kernels must then seem to compile."""

    def in_triton(configs, _arch):
        return (Fake.of(hashlib.sha256(repr(config).encode()).hexdigest()) for config in configs)

    monkeypatch.setattr(kernels, "_in_triton", in_triton)
    monkeypatch.setattr(Request, "arch", lambda _: INTERPRETER)


@pytest.fixture
def compiler(monkeypatch, tmp_path, fake_kernels):
    """In place of the workers. A job ends when it is awaited, or when the test says so."""
    jobs, launched, bind = {}, [], executor.bind

    def finish(priority=Priority.SPECULATIVE, outcome=None):
        for job in jobs.values():
            if job.priority <= priority and not job.is_done:
                job.outcome = outcome or {}

    def bind_and_report(plan, *arguments):
        execute = bind(plan, *arguments)
        return lambda *given: launched.append(plan) or execute(*given)

    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pool, "jobs", jobs)
    monkeypatch.setattr(scheduler.SCHEDULER, "wake", lambda: finish(Priority.AWAITED))
    monkeypatch.setattr(executor, "bind", bind_and_report)
    return SimpleNamespace(finish=finish, launched=launched, jobs=jobs)


def operands(m=40, n=72, k=136):
    return torch.randn(m, k, device=DEVICE).half(), torch.randn(n, k, device=DEVICE).half().T


def growth(field, before):
    return getattr(hybrid.stats(), field) - getattr(before, field)


@no_gpu
def test_a_general_kernel_runs_until_the_fastest_is_ready(compiler, monkeypatch):
    (a, b), before = operands(), hybrid.stats()
    with hybrid.options(compile="auto", split_k=2), truncating_sums(), expect_calls("triton", 4):
        plan, results = hybrid.explain(a, b), [hybrid.matmul(a, b), hybrid.matmul(a, b)]
        compiler.finish()
        results.append(hybrid.matmul(a, b))
        monkeypatch.setattr(interim, "_are_done", None)  # a warm call no longer asks
        results.append(hybrid.matmul(a, b))
    assert compiler.launched == [stand_ins(plan)[1]] * 2 + [plan] * 2
    assert all(torch.equal(result, results[0]) for result in results)
    assert growth("stand_in_calls", before) == 2


@no_gpu
def test_only_the_first_number_of_tokens_waits(compiler):
    with hybrid.options(compile="auto"):
        hybrid.matmul(*operands(m=1))
        before = hybrid.stats()
        for m in 5, 17, 100:
            hybrid.matmul(*operands(m))
    assert growth("compile_wait_s", before) == 0
    assert growth("stand_in_calls", before) > 0


@no_gpu
@pytest.mark.parametrize("mode", ["auto", "background"])
def test_a_capture_waits_for_the_fastest_kernel_even_after_a_stand_in(compiler, monkeypatch, mode):
    a, b = operands()
    with hybrid.options(compile=mode):
        plan = hybrid.explain(a, b)
        hybrid.matmul(a, b)
        assert plan not in compiler.launched
        monkeypatch.setattr(interim, "is_capturing", lambda _: True)
        hybrid.matmul(a, b)
    assert compiler.launched[-1] == plan


@no_gpu
def test_wait_compiles_nothing_but_the_plans_kernel(compiler):
    a, b = operands()
    with hybrid.options(compile="wait"):
        hybrid.matmul(a, b)
        assert compiler.launched == [hybrid.explain(a, b)]
    assert len(compiler.jobs) == 1


@no_gpu
@pytest.mark.parametrize(
    "call",
    [
        hybrid.matmul,
        lambda a, b: hybrid.matmul(a, b, out=a.new_empty(len(a), b.shape[1])),
        lambda a, b: hybrid.linear(a, b.T, activation="relu"),
    ],
    ids=["plain", "out", "fused"],
)
def test_in_the_background_torch_runs_until_a_kernel_of_ours_can(compiler, call):
    (a, b), before, results = operands(), hybrid.stats(), []
    with hybrid.options(compile="background"):
        for backend, then in ("torch", Priority.GENERAL), ("triton", Priority.FASTEST):
            with expect_calls(backend):
                results.append(call(a, b))
            compiler.finish(then)
        results.append(call(a, b))
    assert (growth("compile_wait_s", before), growth("stand_in_calls", before)) == (0, 2)
    torch.testing.assert_close(results[:2], results[1:], atol=0.02, rtol=0.002)


@no_gpu
@pytest.mark.parametrize(
    "option", [{"backend": "triton"}, {"batch_invariant": True}, {"split_k": 2}], ids=str
)
def test_options_that_rule_torch_out_wait_even_in_the_background(compiler, option):
    with hybrid.options(compile="background", **option), expect_calls("triton"):
        hybrid.matmul(*operands())


@no_gpu
def test_a_failure_in_the_background_drops_the_back_end_unless_it_is_forced(compiler):
    a, b = operands()
    with hybrid.options(compile="auto"):
        hybrid.matmul(a, b), hybrid.matmul(a, b, backend="triton")
        compiler.finish(outcome="RuntimeError: ptxas failed\nat length")
        with pytest.raises(BuildError, match="ptxas failed"):
            hybrid.matmul(a, b, backend="triton")
        with pytest.warns(BackendWarning, match=r"ptxas failed\)"), expect_calls("torch", 2):
            hybrid.matmul(a, b), hybrid.matmul(a, b)


@no_gpu
def test_a_general_kernel_that_fails_only_costs_a_wait(compiler):
    a, b = operands()
    with hybrid.options(compile="background"):
        hybrid.matmul(a, b)
    compiler.finish(Priority.GENERAL, "RuntimeError: ptxas failed")
    with hybrid.options(compile="auto"):
        hybrid.matmul(a, b)
        assert compiler.launched == [hybrid.explain(a, b)]


def test_torch_stands_in_for_a_copy_but_not_for_a_conversion():
    with using(Options(arch="sm_90")):
        unaligned = request_for(Shape(4096, 4096, 4099)).plan()
        in_parts = request_for(Shape(4096, 4096, 4096, dtype="float32")).plan()
    assert {kernel.backend for kernel in kernels.kernels_of([unaligned])} == {"cute", "triton"}
    assert {kernel.backend for kernel in kernels.kernels_of(stand_ins(unaligned))} == {"cute"}
    assert all(plan.repacks == in_parts.repacks != () for plan in stand_ins(in_parts))


def test_one_general_kernel_serves_an_outer_product_of_any_length():
    """As a rotary embedding makes, with the tokens as its columns."""
    with using(Options(arch="sm_90")):
        shapes = (Shape(32, tokens, 1, dtype="float32") for tokens in (1, 5, 32, 40, 4096))
        generals = [stand_ins(request_for(shape).plan())[-1] for shape in shapes]
    assert len(kernels.kernels_of(generals)) == 1


def test_one_general_kernel_serves_an_adapters_product_with_any_number_of_tokens():
    with using(Options(arch="sm_90")):
        plans = [request_for(Shape(m, 4096, 16, layout="nt")).plan() for m in (200, 999, 9000)]
    assert {plan.kernel for plan in plans} == {"thin"}
    assert len({stand_ins(plan)[-1].config for plan in plans}) == 1 < len({x.config for x in plans})


def test_a_stand_in_adds_the_products_of_parts_in_its_plans_order():
    with using(Options(arch="sm_90", backend="cute")):
        shapes = (Shape(m, 4096, 4096, dtype="float32") for m in (8, 333, 4096))
        plans = [request_for(shape).plan() for shape in shapes]
    swaps = [plan.choice.swapped for plan in plans]
    assert set(swaps) == {False, True}
    assert [stand_ins(plan)[-1].choice.swapped for plan in plans] == swaps


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
def test_a_first_call_starts_what_any_number_of_tokens_would_wait_for(arch, layout):
    def request(tokens, n, k):
        return request_for(
            Shape(*(n, k, tokens) if layout == "tn" else (tokens, n, k), layout=layout)
        )

    with using(Options(arch=arch)):
        for weight in (6144, 4096), (4096, 14336), (16, 2048):
            started = general_kernels([request(1, *weight).problem], ARCHS[arch], Options())
            later = [stand_ins(request(m, *weight).plan())[-1] for m in range(1, 2048, 13)]
            assert set(kernels.kernels_of(later)) <= set(started)


def test_the_head_start_queues_general_kernels_for_the_gpu_that_nvml_reports(tmp_path):
    (tmp_path / "nvml.c").write_text(
        """
        int nvmlInit_v2(void) { return 0; }
        int nvmlShutdown(void) { return 0; }
        int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, 0; }
        int nvmlDeviceGetHandleByIndex_v2(unsigned i, long *gpu) { return *gpu = i + 1L << 32, 0; }
        int nvmlDeviceGetCudaComputeCapability(long gpu, int *major, int *minor) {
          return *major = gpu == 1L << 32 ? 9 : 7, *minor = *major == 9 ? 0 : 5, 0;
        }
        """
    )
    assert os.system(f"cc -shared -fPIC {tmp_path}/nvml.c -o {tmp_path}/libnvidia-ml.so.1") == 0
    code = """
        import json, sys, threading, torch, hybrid
        from hybrid.dispatch.compiler import scheduler

        scheduler.SCHEDULER.wake = lambda: None
        torch.version.cuda = torch.version.cuda or "13.0"
        hybrid.enable()
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            thread.join()
        assert not torch.cuda.is_initialized() and not {"cutlass", "tvm_ffi"} & set(sys.modules)
        print(json.dumps([str(job.kernel) for job in scheduler.jobs.values()]))
    """
    variables = dict.fromkeys(("HYBRID_COMPILE", "CUDA_VISIBLE_DEVICES"))
    libraries = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    printed = output_of(code, HYBRID_CACHE_DIR=tmp_path, LD_LIBRARY_PATH=libraries, **variables)
    with using(Options(arch="sm_90")):
        needed = [
            stand_ins(request_for(Shape(m, 14336, 4096, layout="nt")).plan())[-1] for m in (1, 900)
        ]
    assert set(map(str, kernels.kernels_of(needed))) <= set(json.loads(printed))


@pytest.mark.parametrize(
    "variable", ["HYBRID_COMPILE=wait", "HYBRID_BACKEND=torch", "HYBRID_SM_COUNT=many"]
)
def test_there_is_no_head_start_where_no_general_kernel_would_run(monkeypatch, variable):
    monkeypatch.setenv("HYBRID_COMPILE", "auto")
    monkeypatch.setenv(*variable.split("="))
    monkeypatch.setattr(head_start, "installed_arch", lambda: ARCHS["sm_90"])
    monkeypatch.setattr(pool, "start", lambda *_: pytest.fail("a kernel was started"))
    head_start._start_kernels()


def test_precompile_without_a_file_covers_every_dtype_and_layout(monkeypatch):
    started = []
    monkeypatch.setattr(precompile, "compile_all", lambda listed, _: started.extend(listed) or [])
    monkeypatch.setattr(precompile, "common_shapes", lambda _: [])
    with pytest.raises(typer.Exit):  # as nothing was built
        precompile.precompile(arch="sm_90")
    dtypes = "bfloat16", "float16", "float32", "tf32", "int8"
    shapes = [Shape(1200, 5120, 2560, 1, *kind) for kind in itertools.product(dtypes, LAYOUTS)]
    with using(Options(arch="sm_90")):
        needed = [stand_ins(request_for(shape).plan())[-1] for shape in shapes]
    assert set(kernels.kernels_of(needed)) <= set(started)


def test_a_bad_mode_is_named(monkeypatch):
    monkeypatch.setenv("HYBRID_COMPILE", "later")
    with pytest.raises(ValueError, match="HYBRID_COMPILE must be one of 'auto', 'wait', 'backg"):
        options_of_environment()


@no_gpu
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("COLD_STARTS", "3"))))
def test_a_cold_start_survives_threads_signals_and_killed_workers(monkeypatch, fake_kernels, seed):
    def multiply(a, b):
        assert torch.equal(hybrid.matmul(a, b), torch.mm(a, b))

    # The interpreter is not thread-safe.
    monkeypatch.setattr(executor, "bind", lambda *_: lambda tensors, *_: [torch.mm(*tensors)])
    monkeypatch.setattr(executor, "binder", lambda *_: executor.bind)
    calls = [functools.partial(multiply, *operands(m)) for m in (1, 8, 512)]
    assert cold_starts.cold_start(calls, seed, compile_s=0.2) is None


def plan_of(case):
    with using(case.options):
        return request_for(
            case.shape, torch.device(DEVICE, 0) if HAS_GPU else torch.device(DEVICE)
        ).plan()


def assert_cold_bits_are_warm_bits(case, monkeypatch):
    """The plan's own kernels are held back for one call, so that its last stand-in must run."""
    plan, start = plan_of(case), pool.start
    general = kernels.kernels_of(stand_ins(plan)[-1:])
    own = (kernel for kernel in kernels.kernels_of([plan]) if kernel not in general)
    if not (held := {kernel: Job(kernel, None, "", Priority.FASTEST) for kernel in own}):
        pytest.skip("a cold call waits for the plan's own kernel")
    monkeypatch.setattr(
        pool, "start", lambda kernel, *rest: held.get(kernel) or start(kernel, *rest)
    )
    monkeypatch.setattr(interim, "_start_relatives", lambda *_: [])
    given, results = Arguments(*operands_of(case.shape, DEVICE)), []
    for is_cold in True, False:
        before = hybrid.stats()
        residual = None if given.residual is None else given.residual.clone()  # it may be `out`
        with using(case.options), precision_of(case.shape), expect_calls(plan.backend):
            results.append(contest._dispatch(case.shape, given._replace(residual=residual)))
        assert growth("stand_in_calls", before) == is_cold
        while held:
            kernel, job = held.popitem()
            job.outcome = pool.fetch(kernel)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


SMALL_CASES = (
    Case(Shape(24, 72, 520, layout="nt", bias=True), Options(split_k=3)),
    Case(Shape(40, 48, 67, layout="nt", op="swiglu")),
    Case(Shape(72, 48, 144, batch=3, dtype="float8_e4m3fn", layout="nt", op="grouped_scaled_row")),
)


def on(backend, case):
    return case._replace(options=case.options._replace(backend=backend))


@no_gpu
@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: str(case.shape))
def test_cold_bits_are_warm_bits_in_the_interpreter(compiler, monkeypatch, case):
    with truncating_sums():
        assert_cold_bits_are_warm_bits(on("triton", case), monkeypatch)


@no_gpu
def test_cold_bits_are_warm_bits_in_the_emulator(new_process, monkeypatch):
    with emulating("sm_90"):
        assert_cold_bits_are_warm_bits(on("cute", SMALL_CASES[0]), monkeypatch)


# Each kind of call, and then layers whose sizes bring out the splits, swaps and clusters.
LAYERS = [
    Case(Shape(m, n, k, dtype=dtype, layout="nt", op=op))
    for m, n, k in ((1, 4096, 4096), (48, 1536, 8192), (333, 4096, 4096), (2047, 6144, 4096))
    for dtype, op in [
        *(("bfloat16", op) for op in ("", "bias_gelu_residual", "swiglu", "reduce_sumsq")),
        *(("float8_e4m3fn", op) for op in ("scaled_row", "scaled_block", "scaled_tensor_fast")),
        *((dtype, "") for dtype in ("float32", "tf32", "int8")),
    ]
]
COLD_CASES = [
    *(on(backend, case) for case in GPU_CASES for backend in (None, "triton")),
    *LAYERS,
    Case(Shape(1000, 1000, 4096, layout="nt", op="symmetric")),
    *(Case(Shape(m, 2048, k, layout="nt", bias=True)) for m, k in ((777, 8), (4000, 32))),
    Case(Shape(24, 24, 56, batch=1000)),
    Case(Shape(512, 16, 65536, layout="tn", out_dtype="float32")),
    Case(Shape(333, 4096, 4096, layout="nt"), Options(batch_invariant=True)),
]


@pytest.fixture(scope="module")
def compiled_side_by_side():
    plans = [plan for plan in map(plan_of, COLD_CASES) if plan.backend != "torch"]
    compile_ahead([*plans, *(stand_ins(plan)[-1] for plan in plans)])


@pytest.mark.gpu
@pytest.mark.parametrize("case", COLD_CASES, ids=lambda x: f"{x.shape} {x.options.backend}")
def test_cold_bits_are_warm_bits(compiled_side_by_side, new_process, monkeypatch, case):
    if plan_of(case).backend == "torch":
        pytest.skip("no kernel of ours runs it on this GPU")
    assert_cold_bits_are_warm_bits(case, monkeypatch)


TRAINING = """
    import hashlib, torch, hybrid

    torch.manual_seed(0)
    hybrid.enable()
    layers = torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1001, bias=False)
    model, digest = torch.nn.Sequential(*layers).cuda().bfloat16(), hashlib.sha256()
    for tokens in 1, 37, 300, 2047:
        out = model(torch.randn(tokens, 1024, device="cuda", dtype=torch.bfloat16))
        for x in out, *torch.autograd.grad(out, list(model.parameters()), torch.randn_like(out)):
            digest.update(x.detach().float().cpu().numpy().tobytes())
    assert not hybrid.stats().calls["torch"]
    print(digest.hexdigest(), hybrid.stats().stand_in_calls > 0)
"""


@pytest.mark.gpu
def test_training_on_an_empty_cache_gives_the_bits_of_the_fastest_kernels(tmp_path):
    cold, warm = (
        output_of(TRAINING, HYBRID_CACHE_DIR=tmp_path, HYBRID_COMPILE=mode).split()
        for mode in ("auto", "wait")
    )
    assert (cold, warm) == ([warm[0], "True"], [cold[0], "False"])


@pytest.mark.gpu
def test_a_capture_on_an_empty_cache_takes_no_stand_in(tmp_path):
    code = """
        import torch, hybrid

        a, b = (torch.randint(-1, 2, s, device="cuda").half() for s in ((100, 1024), (1024, 512)))
        hybrid.matmul(a, b)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = hybrid.matmul(a, b)
        graph.replay()
        assert torch.equal(result, (a.double() @ b.double()).half())
        print(hybrid.stats().stand_in_calls, hybrid.stats().calls["torch"])
    """
    assert output_of(code, HYBRID_CACHE_DIR=tmp_path, HYBRID_COMPILE="background") == "1 1\n"
