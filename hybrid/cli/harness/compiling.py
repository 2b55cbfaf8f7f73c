"""Work in other processes, for the commands: filling the disk cache on all cores, and the rest."""

import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

from ...dispatch.compiler import pool
from ...dispatch.compiler.job import Job, Priority
from ...dispatch.compiler.kernel import Kernel
from ...dispatch.problem.plan import Plan
from ...dispatch.runtime.kernels import kernels_of

INTERPRET_VARIABLE = "TRITON_INTERPRET"
MAX_WORKERS = 32  # each holds torch and a compiler, which is about a gigabyte


def compile_all(kernels: Iterable[Kernel], width: int | None = None) -> Iterator[Job]:
    """Each kernel's job, in order, once it is done. By default there is a worker for each core."""
    with pool.using_all_cores(width):
        for job in [pool.start(kernel, Priority.AWAITED) for kernel in kernels]:
            pool.wait([job])
            yield job


def compile_ahead(plans: Iterable[Plan]) -> int:
    """Spare later calls their compiles, and count the kernels. A failure shows in its call."""
    return sum(1 for _ in compile_all(kernels_of(plans)))


def fresh_processes(count: int) -> Executor:
    """Not forked, as CUDA does not survive that."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


@contextmanager
def workers(count: int | None = None, interpret: bool = False) -> Iterator[Executor]:
    """Fresh processes in which Triton either compiles or interprets, as it cannot do both."""
    count = count or min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    before = os.environ.pop(INTERPRET_VARIABLE, None)
    if interpret:
        os.environ[INTERPRET_VARIABLE] = "1"
    processes = fresh_processes(count)
    try:
        yield processes
    finally:
        processes.shutdown(cancel_futures=True)
        os.environ.pop(INTERPRET_VARIABLE, None)
        if before is not None:
            os.environ[INTERPRET_VARIABLE] = before
