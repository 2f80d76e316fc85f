"""Saving a file whole, beside saves that were killed or are still going on."""

import fcntl
import os
import signal
import subprocess
import sys

from gpunb import files

KILLED_SAVE = """
import os, pathlib, runpy, signal, sys
with runpy.run_path(sys.argv[1])["atomic_file"](pathlib.Path(sys.argv[2])) as file:
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    files.write_atomically(tmp_path / "a", b"old")
    killed = subprocess.run([sys.executable, "-c", KILLED_SAVE, files.__file__, tmp_path / "a"])
    assert killed.returncode == -signal.SIGKILL
    assert sorted(contents_of(tmp_path).values()) == [b"half", b"old"]
    files.write_atomically(tmp_path / "b", b"new")
    assert contents_of(tmp_path) == {"a": b"old", "b": b"new"}


def test_a_save_in_progress_is_left_alone(tmp_path):
    with files.atomic_file(tmp_path / "a") as file:
        file.write(b"slow")
        files.write_atomically(tmp_path / "a", b"quick")
    assert contents_of(tmp_path) == {"a": b"slow"}


def test_a_save_starts_again_if_its_file_is_removed_before_the_lock(tmp_path, monkeypatch):
    def lock_late(*arguments):
        monkeypatch.undo()
        files.write_atomically(tmp_path / "b", b"quick")
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", lock_late)
    files.write_atomically(tmp_path / "a", b"slow")
    assert contents_of(tmp_path) == {"a": b"slow", "b": b"quick"}


def test_another_machines_file_goes_only_once_it_is_old(tmp_path):
    recent, old, users = ".0123456789abcdef.partial", ".fedcba9876543210.partial", "mine.partial"
    for name in (recent, old, users):
        (tmp_path / name).touch()
    for name in (old, users):
        os.utime(tmp_path / name, (0, 0))
    files.write_atomically(tmp_path / "a", b"")
    assert set(contents_of(tmp_path)) == {"a", recent, users}


def test_saves_work_where_there_are_no_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with files.atomic_file(tmp_path / "a"):
        files.write_atomically(tmp_path / "b", b"")
    assert set(contents_of(tmp_path)) == {"a", "b"}
