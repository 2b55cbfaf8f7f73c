"""The thread that deals jobs to workers. It lives while there are any of either.

Callers only add to `jobs` and read what it writes there. They hold nothing while they wait, so an
exception may end their wait at any moment.
"""

import atexit
import os
import signal
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import cast

from . import host
from .cache import Cache
from .in_process import signals_deferred
from .job import Job, Priority
from .worker import Worker

TICK_S = 0.02
RESCAN_S = 0.5  # between looks at what other processes have stored
IDLE_LIMIT_S = 15.0
COMPILE_LIMIT_S = 300.0
CLAIM_LIMIT_S = 30.0  # after which another process's claim is ignored, as it may be stopped
JOBS_PER_WORKER = 64  # compilers grow with each
MOST_FAILURES = 3  # a crash can be chance, and a compiler reports a killed ptxas as an error
MOST_KILLS = 8

# Those under way, and those whose outcome the disk does not hold.
jobs: dict[tuple[Cache, str], Job] = {}


@dataclass(eq=False)
class _Seat:
    """A worker, and what it is doing."""

    worker: Worker
    slot: int | None  # of the host's. A process may have one worker without, for awaited jobs.
    job: Job | None = None
    served: int = 0
    since: float = field(default_factory=time.monotonic)


class Scheduler:
    def __init__(self) -> None:
        self.width: int | None = None  # a number of workers that overrides the host's slots
        self._seats: list[_Seat] = []
        self._lock = threading.RLock()  # held while the thread or a worker starts or ends
        self._is_running = self._is_closed = False
        self._scanned = 0.0

    def wake(self) -> None:
        """See to it that the jobs are served, or else stranded."""
        if self._is_running:
            return  # if the thread is just ending, it will look at the jobs once more
        with signals_deferred(), self._lock:
            if self._is_closed:
                self._strand_all()
            elif not self._is_running:
                self._is_running = True
                try:
                    threading.Thread(target=self._run, name="hybrid-compiler", daemon=True).start()
                except RuntimeError:  # at a limit on threads, or Python is shutting down
                    self._is_running = False
                    self._strand_all()

    def dismiss_idle(self) -> None:
        for seat in list(self._seats):
            if seat.job is None:
                seat.served = JOBS_PER_WORKER

    def close(self) -> None:
        """End the workers at once, whatever they are compiling."""
        with self._lock:
            self._is_closed = True
            for seat in list(self._seats):
                self._retire(seat)
            self._strand_all()

    def _run(self) -> None:
        # The user's program may have made a write to a dead worker fatal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            while self._has_work():
                self._deal()
                self._collect()
                self._expire()
        except Exception:
            if not self._is_closed:  # which pulls the connections from under this thread
                self.close()
                raise
        finally:
            if self._is_closed:
                self._is_running = False

    def _has_work(self) -> bool:
        with self._lock:
            if not (self._seats or self._queue()):
                self._is_running = False
                self._is_running = bool(self._queue())  # one may have come before `wake` could tell
            return self._is_running and not self._is_closed

    def _queue(self) -> list[Job]:
        taken = {seat.job for seat in self._seats}
        open_jobs = (job for job in list(jobs.values()) if not (job.is_done or job.is_stranded))
        queue = (job for job in open_jobs if job not in taken)
        return sorted(queue, key=lambda job: (job.priority, -job.demand))

    def _deal(self) -> None:
        if time.monotonic() - self._scanned > RESCAN_S:
            for job in self._queue():
                if job.look_in_cache():
                    forget_if_stored(job)
            self._scanned = time.monotonic()
        for job in self._queue():
            if not _claim(job):
                continue
            if job.look_in_cache():
                forget_if_stored(job)
            elif seat := self._seat_for(job):
                seat.job, seat.since = job, time.monotonic()
                seat.worker.send(job.kernel, job.cache)
                continue
            _release(job)
            if not (job.is_done or job.is_stranded):
                return  # those behind it have no better right to a worker

    def _seat_for(self, job: Job) -> _Seat | None:
        """An idle worker or a new one, if the job is entitled to either."""
        needs_slot = self.width is None and job.priority > Priority.AWAITED
        busy = sum(seat.job is not None for seat in self._seats)
        if job.priority == Priority.SPECULATIVE and 2 * busy >= host.slot_count():
            return None
        if self.width is not None and busy >= self.width:
            return None
        for seat in self._seats:
            if seat.job is None and seat.served < JOBS_PER_WORKER:
                if needs_slot and seat.slot is None:
                    seat.slot = self._free_slot()
                if not needs_slot or seat.slot is not None:
                    return seat
        slot = self._free_slot()
        has_spare = any(seat.slot is None for seat in self._seats)
        if slot is None and self.width is None and (needs_slot or has_spare):
            return None
        return self._hire(job, slot)

    def _free_slot(self) -> int | None:
        own = {seat.slot for seat in self._seats}
        others = (slot for slot in range(host.slot_count()) if slot not in own)
        return next(filter(host.slots().acquire, others), None)

    def _hire(self, job: Job, slot: int | None) -> _Seat | None:
        with self._lock:
            if self._is_closed:
                return None
            try:
                self._seats.append(_Seat(Worker(), slot))
            except OSError:
                if slot is not None:
                    host.slots().release(slot)
                job.is_stranded = not self._seats
                return None
            return self._seats[-1]

    def _collect(self) -> None:
        ready = wait([seat.worker.connection for seat in self._seats], TICK_S)
        for seat in [seat for seat in self._seats if seat.worker.connection in ready]:
            try:
                message = seat.worker.receive()
            except (EOFError, OSError):
                self._retire(seat, is_ending=True)
                continue
            if isinstance(message, str):
                self._retire(seat, message)  # the compiler may be in no state to go on
            elif message is not None:
                job = cast(Job, seat.job)
                seat.job, seat.served, seat.since = None, seat.served + 1, time.monotonic()
                job.succeed(message)
                forget_if_stored(job)
                _release(job)

    def _expire(self) -> None:
        for seat in list(self._seats):
            elapsed = time.monotonic() - seat.since
            if seat.job is None and (elapsed > IDLE_LIMIT_S or seat.served >= JOBS_PER_WORKER):
                self._retire(seat)
            elif elapsed > COMPILE_LIMIT_S:
                self._retire(seat, f"the compiler had not finished after {COMPILE_LIMIT_S:g} s")

    def _retire(self, seat: _Seat, failure: str | None = None, is_ending: bool = False) -> None:
        """End a worker. Its job goes back in the queue, unless it has had its chances."""
        with self._lock:
            self._seats.remove(seat)
            ending = seat.worker.stop(is_ending)
        if seat.slot is not None:
            host.slots().release(seat.slot)
        if (job := seat.job) is None:
            return
        _release(job)
        if failure is None and ending.was_killed:
            job.kills += 1
            job.is_stranded = job.kills >= MOST_KILLS
        elif seat.worker.has_started:
            job.failures += 1
            if job.failures >= MOST_FAILURES:
                job.outcome = failure or ending.description
        else:
            job.is_stranded = True

    def _strand_all(self) -> None:
        for job in self._queue():
            job.is_stranded = True

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        """A child has none of the workers. It starts its own, if it wants any of the jobs."""
        if not in_child:
            self._lock.release()
            return
        for seat in self._seats:
            seat.worker.disown()
        self._seats, self._lock, self._is_running = [], threading.RLock(), False


def forget_if_stored(job: Job) -> None:
    if (job.cache.folder / job.name).exists():
        jobs.pop((job.cache, job.name), None)


def _claim(job: Job) -> bool:
    """Whether it is this process's to compile."""
    if host.claims(job.cache).acquire(_claim_number(job)):
        job.contested_since = None
        return True
    job.contested_since = job.contested_since or time.monotonic()
    return time.monotonic() - job.contested_since > CLAIM_LIMIT_S


def _release(job: Job) -> None:
    host.claims(job.cache).release(_claim_number(job))


def _claim_number(job: Job) -> int:
    return int(job.name[:7], 16)  # some network file systems take only 32-bit offsets


SCHEDULER = Scheduler()
atexit.register(SCHEDULER.close)
os.register_at_fork(
    before=SCHEDULER.before_fork,
    after_in_parent=lambda: SCHEDULER.after_fork(in_child=False),
    after_in_child=lambda: SCHEDULER.after_fork(in_child=True),
)
