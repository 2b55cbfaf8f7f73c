"""Locking and replacing the files that processes share, such as the tuning file."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybrid.dispatch.files import locked, write_atomically


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("0")
    return tmp_path / "file"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_its_links_but_not_its_date(path, tmp_path, mode):
    path.chmod(mode)
    os.utime(path, (0, 0))
    (link := tmp_path / "link").symlink_to(path)
    write_atomically(link, b"new")
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == ("new", mode, True)
    assert path.stat().st_mtime > 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_root_leaves_a_file_with_its_owner(path):
    os.chown(path, 1234, 5678)
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_only_a_regular_file_that_may_be_written_is_replaced(path, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        write_atomically(tmp_path / "pipe", b"new")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to anything
    with pytest.raises(PermissionError):
        write_atomically(path, b"new")
    assert path.read_text() == "0"


def test_the_lock_excludes_by_any_name_and_leaves_nothing(path, tmp_path):
    def count(name):
        with locked(name):
            write_atomically(name, b"%d" % (int(name.read_text()) + 1))

    (link := tmp_path / "link").symlink_to(path)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count, [path, link] * 30))
    assert path.read_text() == "60"
    assert set(tmp_path.iterdir()) == {path, link}
