"""Compiled kernels on disk. The cache is disposable: any fault in it is only a miss."""

import contextlib
import functools
import hashlib
import io
import os
import shutil
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ..files import write_atomically

Files = dict[str, bytes]

DIGEST_BYTES = 32
LIMIT_VARIABLE = "HYBRID_CACHE_MB"
DEFAULT_LIMIT_MB = 512
ABANDONED_S = 3600  # a draft this old has lost its writer


class Cache(NamedTuple):
    """One file for each entry, whose modification time is that of its last use."""

    folder: Path
    limit_bytes: int

    @staticmethod
    def current() -> "Cache":
        megabytes = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_LIMIT_MB)
        if not megabytes.isdecimal():
            raise ValueError(f"{LIMIT_VARIABLE} must be a whole number, not {megabytes!r}")
        return Cache(cache_dir().absolute() / "kernels", int(megabytes) * 2**20)

    def read(self, name: str) -> Files | None:
        try:
            data = (self.folder / name).read_bytes()
        except OSError:
            return None
        digest, packed = data[:DIGEST_BYTES], data[DIGEST_BYTES:]
        if hashlib.sha256(packed).digest() != digest:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder / name)
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            return {member: archive.read(member) for member in archive.namelist()}

    def write(self, name: str, files: Files) -> None:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, data in files.items():
                archive.writestr(member, data)
        packed = buffer.getvalue()
        with contextlib.suppress(OSError):
            self.create()
            write_atomically(self.folder / name, hashlib.sha256(packed).digest() + packed)
            self._trim()

    def create(self) -> None:
        # Entries are executable code, so nobody else may write to their folder.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _trim(self) -> None:
        """Keep the entries that were used last, up to the limit."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process trims too
                status = path.stat()
                if not path.name.startswith("."):
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif time.time() - status.st_mtime > ABANDONED_S:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        room = self.limit_bytes
        for _, size, path in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)


def cache_dir() -> Path:
    chosen = os.environ.get("HYBRID_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("hybrid-gemm")


@functools.cache
def source_hash(package: str) -> str:
    """A digest of one kernel package's source, so that an edit or an upgrade recompiles."""
    root = Path(__file__).parents[2] / package
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()
