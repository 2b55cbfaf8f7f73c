"""Work in other processes, for the commands: filling the disk cache on all cores, and the rest."""

import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor

from ...dispatch.compiler import pool
from ...dispatch.compiler.job import Job, Priority
from ...dispatch.compiler.kernel import Kernel
from ...dispatch.problem.plan import Plan
from ...dispatch.runtime.kernels import kernels_of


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
