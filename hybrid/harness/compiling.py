"""Filling the disk cache on all cores. Compilers hold the GIL, so the workers are processes."""

import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..dispatch.arch import Arch
from ..dispatch.families.registry import FAMILIES
from ..dispatch.health import summary
from ..dispatch.plan import Plan
from ..dispatch.repairs import copy_config
from ..dispatch.stats import COMPILES

INTERPRET_VARIABLE = "TRITON_INTERPRET"
MAX_WORKERS = 32  # each holds torch and a compiler, which is about a gigabyte


class Kernel(NamedTuple):
    family: str
    config: Any
    arch: Arch

    def __str__(self) -> str:
        return f"{self.family} {self.config}"


class Compiled(NamedTuple):
    was_cached: bool
    ptx: list[bytes]  # a config may have several kernels, such as a GEMM and its reduction


def kernels_of(plans: Iterable[Plan]) -> list[Kernel]:
    """The distinct kernels that some plans launch, those of their repairs included."""
    kernels = []
    for plan in plans:
        if plan.arch is not None and plan.backend != "torch":
            kernels.append(Kernel(plan.kernel, plan.config, plan.arch))
            copies = filter(None, map(copy_config, plan.repairs))
            kernels += (Kernel("triton", config, plan.arch) for config in copies)
            kernels += kernels_of([plan.standby] if plan.standby else [])
    return list(dict.fromkeys(kernels))


def start_compiling(pool: Executor, plans: Iterable[Plan]) -> dict[Future[Compiled], Kernel]:
    return {pool.submit(_compile, kernel): kernel for kernel in kernels_of(plans)}


def compile_ahead(plans: Iterable[Plan]) -> None:
    """Spare later calls their compiles. One that fails here fails again there, with its cause."""
    with workers() as pool:
        wait(start_compiling(pool, plans))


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
    pool = fresh_processes(count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        os.environ.pop(INTERPRET_VARIABLE, None)
        if before is not None:
            os.environ[INTERPRET_VARIABLE] = before


def _compile(kernel: Kernel) -> Compiled:
    before = COMPILES.total
    try:
        files = FAMILIES[kernel.family].compile(kernel.config, kernel.arch)
    except Exception as error:
        # A compiler's exception may not survive pickling, and would take the pool with it.
        raise RuntimeError(summary(error)) from None
    ptx = [data for name, data in files.items() if name.endswith(".ptx")]
    return Compiled(COMPILES.total == before, ptx)
