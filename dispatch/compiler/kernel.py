"""The unit of compiling: one config, for one target."""

import hashlib
import traceback
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from ..health import summary
from .cache import Cache, Files


@dataclass(frozen=True)
class Kernel(ABC):
    """It is pickled to a worker. Only `build` and `load` may import a compiler."""

    backend: ClassVar[str]
    config: Any
    target: Any

    @abstractmethod
    def toolchain(self) -> tuple[object, ...]:
        """All else that the compiled files depend on. Raises ImportError without the compiler."""

    @abstractmethod
    def build(self) -> Files:
        """Run the compiler in this process."""

    @abstractmethod
    def load(self, device: int) -> object:
        """Load the code on a device, which is current. Raises `BuildError` if that fails."""

    def entry_name(self) -> str:
        key = self.toolchain(), self.target, self.config
        return hashlib.sha256(repr(key).encode()).hexdigest()

    def build_into(self, cache: Cache) -> Files:
        name, files = self.entry_name(), self.build()
        cache.write(name, files)
        return files

    def __str__(self) -> str:
        return f"{self.backend} {self.config}"


def package_folder(name: str) -> Path:
    """Where a package is installed, without importing it."""
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return Path(spec.origin).parent


def report_of(error: Exception) -> str:
    """An exception as text, with its summary first. A compiler's own may not survive pickling."""
    return f"{summary(error)}\n\n{''.join(traceback.format_exception(error))}"
