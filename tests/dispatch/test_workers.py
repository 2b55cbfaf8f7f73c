"""Compile workers: what they may not do to their parent, and what it does when they fail."""

import ctypes
import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hybrid
from bench.cold_starts import children, survivors
from hybrid.dispatch import health
from hybrid.dispatch.compiler import host, pool, scheduler
from hybrid.dispatch.compiler.in_process import sheltered
from hybrid.dispatch.compiler.job import Priority
from hybrid.dispatch.health import BuildError
from tests.dispatch.fake_kernels import Fake
from tests.dispatch.mock_gpus import dismiss_workers
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def own_host(tmp_path, monkeypatch):
    """An empty cache, and two slots that no other test competes for."""
    dismiss_workers()
    slots = host.Locks(tmp_path / "slots")
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(host, "slots", lambda: slots)
    monkeypatch.setattr(host, "slot_count", lambda: 2)
    yield
    dismiss_workers()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def facts_of(kernel):
    return json.loads(pool.fetch(kernel)["facts"])


def test_a_worker_has_no_torch_and_no_gpu_and_serves_again():
    first, second = facts_of(Fake.of("x")), facts_of(Fake.of("y"))
    assert first["pid"] == second["pid"] != os.getpid()
    assert first["devices"] == ""
    assert not {"torch", "hybrid.functional", "pytest"} & set(first["modules"])


def test_an_idle_worker_leaves(monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_LIMIT_S", 0.05)
    assert not survivors({facts_of(Fake.of("x"))["pid"]})


def test_an_awaited_kernel_passes_those_in_the_background(tmp_path):
    kernels = [Fake.of(name, tmp_path, gated=True) for name in "abcd"]
    jobs = [pool.start(kernel, Priority.FASTEST) for kernel in kernels]
    jobs[3].demand = 5
    until(lambda: sum(len(kernel.attempts()) for kernel in kernels) == 2)
    assert pool.fetch(Fake.of("urgent"))
    assert sum(len(kernel.attempts()) for kernel in kernels) == 2  # one in each slot
    next(kernel for kernel in kernels if kernel.attempts()).release()
    until(lambda: sum(len(kernel.attempts()) for kernel in kernels) == 3)
    assert kernels[3].attempts()  # which more calls have asked for
    for kernel in kernels:
        kernel.release()
    pool.wait(jobs)


def test_ranks_share_the_hosts_slots_and_the_work(tmp_path):
    kernels = [Fake.of(name, tmp_path, gated=True) for name in "abcd"]
    started = FORK.Barrier(9)

    def rank():
        jobs = [pool.start(kernel, Priority.FASTEST) for kernel in kernels]
        started.wait()
        until(lambda: all(job.is_done for job in jobs))

    ranks = [FORK.Process(target=rank, daemon=True) for _ in range(8)]
    for process in ranks:
        process.start()
    started.wait()
    until(lambda: sum(len(kernel.attempts()) for kernel in kernels) >= 2)
    assert sum(len(children(process.pid)) for process in ranks) == 2
    for kernel in kernels:
        kernel.release()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 8
    assert [len(kernel.attempts()) for kernel in kernels] == [1] * 4


def test_a_fork_compiles_for_itself_and_leaves_its_parents_workers_alone(tmp_path):
    slow = Fake.of("slow", tmp_path, gated=True)
    job = pool.start(slow, Priority.FASTEST)
    until(slow.attempts)
    child = FORK.Process(target=pool.fetch, args=(Fake.of("own", tmp_path),), daemon=True)
    child.start()
    child.join()
    slow.release()
    pool.wait([job])
    assert child.exitcode == 0
    assert len(slow.attempts()) == 1
    assert Fake.of("own", tmp_path).attempts() not in ([child.pid], slow.attempts())


@pytest.mark.parametrize("mishaps", [("SIGKILL", "SIGTERM", "SIGKILL"), ("SIGSEGV", "error")])
def test_a_worker_that_dies_is_replaced(tmp_path, mishaps):
    kernel = Fake.of("x", tmp_path, mishaps=mishaps)
    assert facts_of(kernel)["pid"] != os.getpid()
    assert len(set(kernel.attempts())) == len(mishaps) + 1


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("error", "^ValueError: no such tile\n"),
        ("SIGABRT", r"ended \(Aborted; last words\)"),
        ("exit", r"ended \(exit status 3; last words\)"),
    ],
)
def test_a_compiler_that_keeps_failing_is_reported(tmp_path, monkeypatch, mishap, message):
    monkeypatch.setattr(scheduler, "MOST_FAILURES", 2)
    kernel = Fake.of("x", tmp_path, mishaps=(mishap,) * 9)
    for _ in range(2):
        with pytest.raises(BuildError, match=message):
            pool.fetch(kernel)
    assert len(kernel.attempts()) == 2


def test_a_compiler_that_hangs_is_ended(tmp_path, monkeypatch):
    kernel = Fake.of("x", tmp_path, gated=True)
    monkeypatch.setattr(scheduler, "MOST_FAILURES", 1)
    job = pool.start(kernel, Priority.AWAITED)
    until(kernel.attempts)
    monkeypatch.setattr(scheduler, "COMPILE_LIMIT_S", 0.0)
    pool.wait([job])
    with pytest.raises(BuildError, match="had not finished"):
        job.files()
    assert not survivors(set(kernel.attempts()))


@pytest.mark.parametrize("executable", ["/no/such/python", "/bin/false", None])
def test_without_workers_threads_compile_here_in_turn(tmp_path, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    kernels, began = [Fake.of(name, tmp_path, seconds=0.05) for name in "abc"], time.monotonic()
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(pool.fetch, kernels * 2))
    assert time.monotonic() - began >= 0.15
    assert [kernel.attempts() for kernel in kernels] == [[os.getpid()]] * 3


@pytest.fixture
def raising_handler():
    def install(exception):
        def handler(*_):
            raise exception

        signal.signal(signal.SIGUSR1, handler)
        return handler

    before = signal.getsignal(signal.SIGUSR1)
    yield install
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("exception", [KeyboardInterrupt, TimeoutError])
def test_a_handlers_exception_ends_the_wait_but_not_the_compile(
    tmp_path, raising_handler, exception
):
    kernel = Fake.of("x", tmp_path, gated=True)
    raising_handler(exception)
    threading.Thread(
        target=lambda: until(kernel.attempts) or os.kill(os.getpid(), signal.SIGUSR1)
    ).start()
    with pytest.raises(exception):
        pool.fetch(kernel)
    kernel.release()
    assert pool.fetch(kernel)
    assert len(kernel.attempts()) == 1


def test_a_handler_runs_after_a_load_and_its_exception_stays_its_own(raising_handler):
    def action():
        buffer = ctypes.create_string_buffer(256)
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, buffer)
        return buffer.raw[:8], buffer.raw[136:140]  # the C handler and the flags

    def load():
        with sheltered("cute"):
            signal.raise_signal(signal.SIGUSR1)
            steps.append("finished")

    handler, steps = raising_handler(TimeoutError), []
    signal.siginterrupt(signal.SIGUSR1, False)
    before = action()
    with pytest.raises(TimeoutError):
        load()
    assert steps == ["finished"]
    assert (signal.getsignal(signal.SIGUSR1), action()) == (handler, before)


def test_a_long_wait_is_counted_and_explained_once(monkeypatch, caplog):
    monkeypatch.setattr(health, "_mentioned", {})
    monkeypatch.setattr(pool, "SILENT_S", 0.01)
    before = hybrid.stats()
    with caplog.at_level(logging.WARNING, "hybrid"):
        for name in "first", "second":
            pool.fetch(Fake.of(name, seconds=0.1))
    (message,) = caplog.messages
    assert "waiting for a kernel to compile (triton Script(name='first'" in message
    assert hybrid.stats().compiles - before.compiles == 2
    assert hybrid.stats().compile_wait_s - before.compile_wait_s >= 0.2


# It has no `if __name__ == "__main__"`, and spares itself the import of torch as a worker does.
SCRIPT = """
    import os, sys, time, types
    print("imported", flush=True)
    sys.modules["hybrid"] = types.ModuleType("hybrid")
    sys.modules["hybrid"].__path__ = [sys.argv[1]]
    from hybrid.dispatch.compiler import job, pool
    from tests.dispatch.fake_kernels import Fake

    pool.start(Fake.of("x", sys.argv[2], gated=True, has_child=True), job.Priority.AWAITED)
    ending = input()
    if "fork" in ending and os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    if "kill" in ending:
        os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("ending", ["return", "kill", "fork, then kill"])
def test_workers_end_with_their_parent_and_never_hold_it_up(tmp_path, ending):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", ROOT / "hybrid", tmp_path],
        env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "tmp")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as parent:
        until(Fake.of("x", tmp_path).attempts)
        (worker,) = children(parent.pid)
        (its_child,) = children(worker)
        print(ending, file=parent.stdin, flush=True)
        parent.wait(10)
        assert not survivors({worker, its_child})
        if ending == "return":
            assert parent.communicate()[0] == "imported\n"
            assert not list(tmp_path.glob("tmp/hybrid-compiler-*"))
