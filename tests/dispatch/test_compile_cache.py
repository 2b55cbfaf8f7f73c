"""The disk cache: shared between processes, and never the cause of a failure."""

import multiprocessing
import time

import pytest

import hybrid
from hybrid.dispatch.compiler import cache as compile_cache
from tests import support

FILES = {"kernel.o": bytes(range(256)) * 9}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def builds_of(key):
    before = hybrid.stats().compiles
    assert compile_cache.fetch(key, lambda: time.sleep(0.05) or FILES) == FILES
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
    (entry,) = (path for path in (cache / "kernels").iterdir() if not path.suffix)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [builds_of("x"), builds_of("x")] == [1, 0]


def test_a_cache_that_cannot_be_written_only_costs_compiles(cache):
    cache.write_text("a file where the folder should be, which stops even root")
    assert [builds_of("x"), builds_of("x")] == [1, 1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_processes_on_a_cold_cache_build_once(cache):
    with multiprocessing.get_context("fork").Pool(8) as pool:
        assert sum(pool.map(builds_of, ["x"] * 8, chunksize=1)) == 1


COMPILE = """
import torch, hybrid
from hybrid.dispatch.families.registry import FAMILIES

for m in 4096, 4352:
    x = torch.empty(m, 4096, dtype=torch.half, device="meta")
    for backend in "cute", "triton":
        plan = hybrid.explain(x, x.T, arch="sm_90", backend=backend, batch_invariant=True)
        assert FAMILIES[plan.kernel].compile(plan.config, plan.arch)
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
