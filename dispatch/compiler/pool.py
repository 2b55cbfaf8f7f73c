"""Asking for kernels to be compiled, and waiting for them."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..health import is_first_mention
from ..stats import COMPILE_WAITS_S
from . import host
from .cache import Cache, Files
from .in_process import sheltered, signals_deferred
from .job import Job, Priority
from .kernel import Kernel, report_of
from .scheduler import SCHEDULER, forget_if_stored, jobs

POLL_S = 0.005  # a lock or a condition could be left held by a signal handler's exception
SILENT_S = 1.0


@signals_deferred()  # a handler's TimeoutError would pass for a fault of the disk
def start(kernel: Kernel, priority: Priority) -> Job:
    """The kernel's job, which is done at once if the disk cache has it."""
    cache = Cache.current()
    try:
        name = kernel.entry_name()
    except (ImportError, OSError) as error:
        return Job(kernel, cache, "", priority, report_of(error))
    job = jobs.get((cache, name)) or Job(kernel, cache, name, priority)
    if not (job.is_done or job.look_in_cache()):
        job = jobs.setdefault((cache, name), job)
        job.priority = min(job.priority, priority)
        SCHEDULER.wake()
    return job


def wait(awaited: Sequence[Job], unless: Callable[[], bool] = bool) -> None:
    """Return when all are done, or as soon as `unless()`. They go ahead of other jobs."""
    began = time.monotonic()
    if all(job.is_done for job in awaited):
        return
    try:
        while (pending := [job for job in awaited if not job.is_done]) and not unless():
            for job in pending:  # each time, as another thread may have given up on it
                job.priority = Priority.AWAITED
            stranded = next((job for job in pending if job.is_stranded), None)
            if stranded or time.monotonic() - began > SILENT_S:
                _announce(stranded or pending[0])
            if stranded:
                _build_here(stranded)
            else:
                SCHEDULER.wake()  # which a fork has put to sleep
                time.sleep(POLL_S)
    finally:
        for job in awaited:
            job.priority = Priority.GENERAL
        COMPILE_WAITS_S.append(time.monotonic() - began)


def fetch(kernel: Kernel) -> Files:
    """A kernel's files, from the disk cache or else after a wait. Raises `BuildError`."""
    job = start(kernel, Priority.AWAITED)
    wait([job])
    return job.files()


@contextmanager
def using_all_cores(count: int | None = None) -> Iterator[None]:
    """For a program that does nothing else meanwhile, and so needs no word about its waits."""
    SCHEDULER.width = count or host.capacity(cores=1, memory=1 / 2)
    try:
        yield
    finally:
        SCHEDULER.width = None
        SCHEDULER.dismiss_idle()


def _build_here(job: Job) -> None:
    with sheltered(job.kernel.backend):
        if job.is_done or job.look_in_cache():
            return
        try:
            job.succeed(job.kernel.build_into(job.cache))
        except Exception as error:
            job.outcome = report_of(error)
        forget_if_stored(job)


def _announce(job: Job) -> None:
    # Not a warning, which the user's filters could turn into an exception.
    if SCHEDULER.width is None and is_first_mention("compile wait"):
        where = " in this process, as no worker could" if job.is_stranded else ""
        logging.getLogger("hybrid").warning(
            f"hybrid is waiting for a kernel to compile{where} ({job.kernel}). Kernels are kept in "
            f"{job.cache.folder.parent}, and `hybrid precompile` builds them ahead of time."
        )
