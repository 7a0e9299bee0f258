"""A save that fails or is interrupted leaves the old file whole, and nothing else."""

import errno
import os
import signal
import stat
import subprocess
import sys

import pytest

import gpuelm
from gpuelm.files import atomic
from tests.files.models import MODELS, assert_same_model

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions and signals")


@pytest.fixture(scope="module")
def model():
    return MODELS["regressor"]()


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def assert_alone(path, content):
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file(step, error, model, path, monkeypatch):
    path.write_bytes(b"old")
    monkeypatch.setattr(os, step, raising(error))
    with pytest.raises(type(error)):
        model.save(path)
    assert_alone(path, b"old")


def test_a_write_that_fails_halfway_leaves_the_old_file(path):
    def write(file):
        file.write(bytes(100_000))
        raise OSError(errno.ENOSPC, "full")

    path.write_bytes(b"old")
    with pytest.raises(OSError, match="full"):
        atomic.replace_file(str(path), write)
    assert_alone(path, b"old")


KILLED = """
import os, runpy, signal, sys

def write(file):
    file.write(bytes(100_000))
    os.kill(os.getpid(), signal.SIGKILL)

runpy.run_path(sys.argv[1])["replace_file"](sys.argv[2], write)
"""


def test_a_killed_save_leaves_the_old_file(path):
    path.write_bytes(b"old")
    ended = subprocess.run([sys.executable, "-c", KILLED, atomic.__file__, path])
    assert ended.returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    assert len(list(path.parent.glob(".gpuelm-*.tmp"))) == 1


def test_the_bytes_reach_the_disk_before_the_name_and_the_name_after(model, path, monkeypatch):
    flushed = []

    def fsync(descriptor):
        info = os.fstat(descriptor)
        flushed.append(("folder" if stat.S_ISDIR(info.st_mode) else info.st_size, path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    model.save(path)
    assert flushed[-2:] == [(path.stat().st_size, False), ("folder", True)]


def test_permissions_follow_the_umask_and_then_the_old_file(model, path):
    plain = path.with_name("plain")
    plain.touch()
    model.save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    model.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert sorted(path.parent.iterdir()) == [path, plain]


def test_a_link_is_followed(model, path):
    link = path.with_name("l" * 255)
    link.symlink_to(path)
    model.save(link)
    assert link.is_symlink()
    assert_same_model(gpuelm.load(path), model)


def test_only_a_file_is_replaced(model, path):
    with pytest.raises(IsADirectoryError):
        model.save(path.parent)
    with pytest.raises(FileNotFoundError, match=r"missing/model\.elm"):
        model.save(path.parent / "missing" / path.name)
    os.mkfifo(path)
    with pytest.raises(OSError, match="regular file"):
        model.save(path)
    assert list(path.parent.iterdir()) == [path]
