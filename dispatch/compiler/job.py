"""One kernel on its way from a request to its files."""

from dataclasses import dataclass
from enum import IntEnum

from ..health import BuildError
from ..stats import COMPILES
from .cache import Cache, Files
from .kernel import Kernel

BINARIES = ".cubin", ".hsaco"


class Priority(IntEnum):
    """The lowest goes first."""

    AWAITED = 0
    GENERAL = 1  # a call would wait for it
    FASTEST = 2  # a stand-in runs meanwhile
    SPECULATIVE = 3  # no call has shown a need for it


@dataclass(eq=False)
class Job:
    """Threads share it without a lock, so each change is one assignment."""

    kernel: Kernel
    cache: Cache
    name: str  # of its entry
    priority: Priority
    outcome: Files | str | None = None  # text tells of a failure
    was_cached: bool = True
    is_stranded: bool = False  # no worker can build it, so whoever waits for it must
    demand: int = 0  # the calls that it would have served
    failures: int = 0
    kills: int = 0
    contested_since: float | None = None  # when another process was first seen compiling it

    @property
    def is_done(self) -> bool:
        return self.outcome is not None

    @property
    def has_failed(self) -> bool:
        return isinstance(self.outcome, str)

    def files(self) -> Files:
        """Of a job that is done. Raises `BuildError` if it has failed."""
        if isinstance(self.outcome, str):
            raise BuildError(self.kernel.backend, self.outcome)
        assert self.outcome is not None
        return self.outcome

    def succeed(self, files: Files) -> None:
        for name in files:
            if name.endswith(BINARIES):
                COMPILES.add()
        self.was_cached = False
        self.outcome = files

    def look_in_cache(self) -> bool:
        """Whether it is done, now that the disk has been asked."""
        if (files := self.cache.read(self.name)) is not None:
            self.outcome = files
        return self.is_done
