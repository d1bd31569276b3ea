import os
import sys

import pytest

from greenroom.files import atomic_write

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / "file [1]").write_text("old")
    return path


def write(path, **options):
    with atomic_write(path, **options) as partial:
        partial.write_text("new")


def test_the_file_changes_only_at_the_end_and_leftovers_go(path):
    path.with_name(f"{path.name}.0123abcd.partial").touch()
    with atomic_write(path) as partial:
        partial.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), list(path.parent.iterdir())) == ("new", [path])


def test_a_failed_sync_keeps_the_old_file_and_leaves_nothing(path, monkeypatch):
    def refuse(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="No space"):
        write(path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


@posix
@pytest.mark.parametrize(("private", "mode"), [(False, 0o640), (True, 0o600)])
def test_a_link_is_followed_and_permissions_never_widen(path, private, mode):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    write(link, private=private)
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, "new", mode)


@posix
def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(PermissionError):
        write(pipe)
    assert pipe.is_fifo()
