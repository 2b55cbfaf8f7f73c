"""The disk cache: shared between processes, and never the cause of a failure."""

import multiprocessing
import os
import subprocess
import time

import pytest

import hybrid
from hybrid.dispatch.compiler import pool
from hybrid.dispatch.compiler.cache import Cache
from tests import support
from tests.dispatch.fake_kernels import Fake
from tests.dispatch.mock_gpus import dismiss_workers
from tests.emulator import host


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def builds_of(name):
    before = hybrid.stats().compiles
    assert pool.fetch(Fake.of(name, seconds=0.05))["kernel.cubin"] == name.encode() * 999
    return hybrid.stats().compiles - before


def test_each_key_is_built_once_in_a_private_folder(cache):
    assert [builds_of(key) for key in ("x", "y", "x", "y")] == [1, 1, 0, 0]
    assert (cache / "kernels").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"\xa5" * 4 + data[103:]],
    ids=["emptied", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache, damage):
    builds_of("x")
    dismiss_workers()  # until the scheduler has let go of the job, its files come from memory
    (entry,) = (cache / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [builds_of("x"), builds_of("x")] == [1, 0]


def test_a_cache_that_cannot_be_written_costs_each_process_one_compile(cache):
    cache.write_text("a file where the folder should be, which stops even root")
    assert [builds_of("x"), builds_of("x")] == [1, 0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_processes_on_a_cold_cache_build_once(cache):
    with multiprocessing.get_context("fork").Pool(8) as processes:
        assert sum(processes.map(builds_of, ["x"] * 8, chunksize=1)) == 1


def test_what_was_used_longest_ago_is_dropped_at_the_limit(cache, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_MB", "1")
    store = Cache.current()
    for age, name in zip((30, 20, 10), "abc", strict=True):
        store.write(name, {"code": os.urandom(300_000)})
        os.utime(store.folder / name, (0, time.time() - age))
    assert store.read("a")
    store.write("d", {"code": os.urandom(300_000)})
    assert sorted(os.listdir(store.folder)) == ["a", "c", "d"]


def test_only_abandoned_drafts_are_swept(cache):
    store = Cache.current()
    for name in ".abandoned", ".being-written":
        (store.folder / name).mkdir(parents=True)
    os.utime(store.folder / ".abandoned", (0, 0))
    store.write("a", {})
    assert sorted(os.listdir(store.folder)) == [".being-written", "a"]


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_MB", "1GB")
    with pytest.raises(ValueError, match="HYBRID_CACHE_MB must be a whole number, not '1GB'"):
        builds_of("x")


# A new process, since a DSL that has been imported puts its own runtime ahead of the stub.
LOAD_AND_LAUNCH = """
import ctypes, os, sys, torch, hybrid
from hybrid.cute_kernels import runtime
from hybrid.dispatch.backends.registry import REGISTRY
from tests.emulator import host

launches, runtime.open_object = [], None
on_launch = host.OnLaunch(lambda config, *_: launches.append(config.contents.stream))
hook = ctypes.c_void_p.in_dll(ctypes.CDLL(sys.argv[1], os.RTLD_GLOBAL), "on_launch")
hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value

a, b = (torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta") for _ in "ab")
kernel = REGISTRY["sm90"].bind(hybrid.explain(a, b, arch="sm_90"), 0)
print(launches)
kernel(77, 0, 0, (1024, 2048, 4096), ())
print(launches)
"""


@pytest.mark.skipif(support.HAS_GPU, reason="torch has loaded the real runtime")
def test_a_linked_kernel_loads_without_launching_and_then_launches(tmp_path):
    """The library that a worker has linked, with a stub in front of the CUDA runtime."""
    stub = str(tmp_path / "stub.so")
    subprocess.run(["cc", "-shared", "-fPIC", host.RUNTIME, "-o", stub], check=True)
    assert support.output_of(LOAD_AND_LAUNCH, stub).split() == ["[]", "[77]"]


COMPILE = """
import sys, torch, hybrid
from hybrid.dispatch.backends.registry import REGISTRY

for m in 4096, 4352:
    x = torch.empty(m, 4096, dtype=torch.half, device="meta")
    for backend in "cute", "triton":
        plan = hybrid.explain(x, x.T, arch="sm_90", backend=backend, batch_invariant=True)
        assert REGISTRY[plan.kernel].compile(plan.config, plan.arch)
assert "cutlass" not in sys.modules
print(hybrid.stats().compiles)
"""

RUN = """
import torch, hybrid

x = torch.randint(-2, 3, (512, 1001), device="cuda").half()
for backend in "cute" if {has_cute} else None, "triton":
    assert torch.equal(hybrid.matmul(x, x.T, backend=backend), (x.double() @ x.T.double()).half())
print(hybrid.stats().compiles)
"""


@pytest.mark.parametrize(
    "program",
    [COMPILE, pytest.param(RUN.format(has_cute=support.HAS_CUTE), marks=pytest.mark.gpu)],
    ids=["compile", "run"],
)
def test_a_second_process_compiles_nothing(cache, program):
    assert int(support.output_of(program)) >= 2
    assert int(support.output_of(program)) == 0
