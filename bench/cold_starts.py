"""Cold starts under abuse: eight threads, random signals, killed workers and killed programs.

    python -m bench.cold_starts --count 200

On a GPU the threads multiply and check their results. Without one they compile the same calls'
kernels for Hopper, and compare the cubins with those of an undisturbed compile.
"""

import contextlib
import functools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import typer

import hybrid
from hybrid.cli.common import note, run_alone
from hybrid.dispatch import health
from hybrid.dispatch.compiler import pool
from hybrid.dispatch.compiler.kernel import Kernel
from hybrid.dispatch.problem.options import COMPILE_MODES
from hybrid.dispatch.runtime.kernels import kernels_of

Call = Callable[[], None]  # raises if its result is wrong

THREADS = 8
CALLS = (8, None), (512, None), (200, "triton")  # M, and the back end
N = K = 1024
KILLED_SHARE = 0.1  # of the programs, which are killed part of the way
LIMIT_S = 300.0
LINGER_LIMIT_S = 2.0


class Alarm(TimeoutError):
    """An OSError, as the usual handler raises, and so the likeliest to be caught by mistake."""


SIGNALS = {signal.SIGINT: KeyboardInterrupt, signal.SIGALRM: Alarm}


class Interrupter:
    """Handlers that raise only during a call, and count how often they did."""

    def __init__(self) -> None:
        self.is_armed, self.raised, self.caught = False, 0, 0
        for number in SIGNALS:
            signal.signal(number, self._handle)
        sys.unraisablehook = self._count  # Python itself drops what a finaliser raises

    def _handle(self, number: int, _frame: object) -> None:
        if self.is_armed:
            self.is_armed, self.raised = False, self.raised + 1
            raise SIGNALS[signal.Signals(number)]

    def _count(self, _unraisable: Any) -> None:
        self.caught += 1

    def persist(self, call: Call) -> None:
        while True:
            try:
                self.is_armed = True
                call()
                self.is_armed = False
                return
            except tuple(SIGNALS.values()):
                self.caught += 1


def program(calls: Sequence[Call], seed: int, cache: str) -> None:
    """The user's process. Its main thread is one of the eight."""
    os.environ.update(HYBRID_CACHE_DIR=cache, TMPDIR=cache)
    tempfile.tempdir = None
    torch.set_num_threads(1)  # after a fork, OpenMP would wait for the parent's threads
    sys.stderr = open(Path(cache, "log"), "w", buffering=1)  # noqa: SIM115
    warnings.simplefilter("error", health.BackendWarning)
    interrupter, draw = Interrupter(), random.Random(seed)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def make(order: Sequence[Call], mode: str, attempt: Callable[[Call], None]) -> None:
        with hybrid.options(compile=mode):
            for call in order:
                attempt(call)

    own, *others = (
        (draw.sample(calls, len(calls)) * 2, draw.choice(COMPILE_MODES)) for _ in range(THREADS)
    )
    with ThreadPoolExecutor(THREADS - 1) as threads:
        futures = [threads.submit(make, *work, lambda call: call()) for work in others]
        make(*own, interrupter.persist)
        for future in futures:
            future.result()
    make(calls, "wait", interrupter.persist)
    assert interrupter.raised == interrupter.caught, "a handler's exception was swallowed"


def cold_start(calls: Sequence[Call], seed: int, compile_s: float) -> str | None:
    """Run one program on an empty cache, and say what went wrong. `compile_s` sets the pace."""
    draw, seen = random.Random(seed), set[int]()
    kill_times = sorted(draw.uniform(0, 2 * compile_s) for _ in range(draw.randint(1, 3)))
    end_time = draw.uniform(0, compile_s) if draw.random() < KILLED_SHARE else LIMIT_S
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        process = multiprocessing.get_context("fork").Process(
            target=program, args=(calls, seed, cache)
        )
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until it has its handlers
        process.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        began, pid = time.monotonic(), process.pid or 0
        while process.is_alive() and (elapsed := time.monotonic() - began) < end_time:
            workers = children(pid)
            seen.update(workers, *map(children, workers))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, draw.choice(list(SIGNALS)))
                if workers and kill_times and elapsed > kill_times[0]:
                    del kill_times[0]
                    os.kill(draw.choice(workers), draw.choice([signal.SIGKILL, signal.SIGTERM]))
            process.join(draw.uniform(0, compile_s / 20))
        was_cut_short = process.is_alive()
        process.kill()
        process.join()
        if left := survivors(seen):
            return f"processes {left} were left behind"
        if was_cut_short:
            return "it hung" if end_time == LIMIT_S else None
        if process.exitcode:
            return f"exit status {process.exitcode}\n{Path(cache, 'log').read_text()}"
    return None


def children(pid: int) -> list[int]:
    return [other for other, parent in _parents().items() if parent == pid]


def survivors(pids: set[int]) -> set[int]:
    """Those that still run after a moment."""
    deadline = time.monotonic() + LINGER_LIMIT_S
    while (pids := pids & _parents().keys()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return pids


def _parents() -> dict[int, int]:
    """Of each process that has not ended."""
    found = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            state, parent, *_ = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
            if state != "Z":
                found[int(pid)] = int(parent)
    return found


def multiply(m: int, backend: str | None) -> None:
    a, w = (torch.randint(-1, 2, (rows, K), device="cuda").half() for rows in (m, N))
    assert torch.equal(hybrid.matmul(a, w.T, backend=backend), (a.float() @ w.T.float()).half())


def cubins(kernel: Kernel) -> list[bytes]:
    return [data for name, data in pool.fetch(kernel).items() if name.endswith(".cubin")]


def compile_only(kernel: Kernel, expected: list[bytes]) -> None:
    assert cubins(kernel) == expected, f"{kernel} came out differently"


def real_calls() -> list[Call]:
    if torch.cuda.device_count():  # which leaves CUDA alone, so that forks can use it
        return [functools.partial(multiply, *call) for call in CALLS]
    w = torch.empty(N, K, dtype=torch.half, device="meta")
    plans = [hybrid.explain(w.new_empty(m, K), w.T, arch="sm_90", backend=b) for m, b in CALLS]
    # A cached cubin will not do, as it names the path and the date of the file that it came from.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, HYBRID_CACHE_DIR=cache),
    ):
        return [functools.partial(compile_only, x, cubins(x)) for x in kernels_of(plans)]


def main(
    count: Annotated[int, typer.Option(min=1)] = 200,
    seed: Annotated[int, typer.Option(help="Of the first start.")] = 0,
    compile_s: Annotated[float, typer.Option(help="About how long a first compile takes.")] = 3.0,
) -> None:
    """Exits with 1 after an abort, a hang, a wrong result, a lost back end or a process left."""
    calls, faults = real_calls(), 0
    for number in range(seed, seed + count):
        began, fault = time.monotonic(), cold_start(calls, number, compile_s)
        faults += fault is not None
        note(f"start {number}: {fault or 'ok'} ({time.monotonic() - began:.1f} s)")
    typer.echo(f"{faults} of {count} cold starts failed.")
    raise typer.Exit(1 if faults else 0)


if __name__ == "__main__":
    run_alone(main)
