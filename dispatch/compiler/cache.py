"""Compiled kernels on disk. The cache is disposable: any fault in it is only a miss."""

import contextlib
import functools
import hashlib
import io
import os
import zipfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from ..files import locked, write_atomically
from ..stats import COMPILES

Files = dict[str, bytes]

DIGEST_BYTES = 32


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


def fetch(key: object, build: Callable[[], Files]) -> Files:
    """The files stored under `repr(key)`. Of processes that miss together, only one builds."""
    path = cache_dir() / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()
    if (files := _read(path)) is not None:
        return files
    with locked(path):
        if (files := _read(path)) is None:
            files = build()
            COMPILES.add()
            with contextlib.suppress(OSError):
                write_atomically(path, _pack(files))
    return files


def _pack(files: Files) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return hashlib.sha256(buffer.getvalue()).digest() + buffer.getvalue()


def _read(path: Path) -> Files | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    digest, packed = data[:DIGEST_BYTES], data[DIGEST_BYTES:]
    if hashlib.sha256(packed).digest() != digest:
        return None
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
