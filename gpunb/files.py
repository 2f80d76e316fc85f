"""Where gpunb's own files are, and how it writes one."""

import contextlib
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

RUNS_VARIABLE = "GPUNB_RUNS"
# `gpunb run` describes the case here, as JSON: its name, repeat, variant, source hash and
# parameter names, and under "uses" a file in which to list what the run depends on.
CASE_VARIABLE = "GPUNB_CASE"

_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")
# Locks may not reach between the machines that share a folder, so there only time tells.
_ABANDONED_AFTER_SECONDS = 24 * 3600


def bundled(name: str) -> Path:
    """A folder or file of the project, such as "notebooks", in a wheel or in a checkout."""
    package = Path(__file__).parent
    in_wheel = package / "bundled" / name
    return in_wheel if in_wheel.exists() else package.parent / name


def runs_folder() -> Path:
    return _data_folder("runs", RUNS_VARIABLE)


def cache_folder() -> Path:
    """Where `gpunb data` puts datasets."""
    return _data_folder("cache", "GPUNB_CACHE")


def _data_folder(name: str, variable: str) -> Path:
    if os.environ.get(variable):
        return Path(os.environ[variable]).expanduser()
    # Jupyter starts a kernel in its notebook's folder.
    return Path("../data" if Path.cwd().name == "notebooks" else "data", name)


def file_stem(name: str) -> str:
    """`name` made safe as the start of a file's name."""
    return re.sub(r"[^A-Za-z0-9_.=-]+", "-", name).strip("-.")[:100] or "run"


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Readers see the whole new file or none of it, even after a power cut.

    A killed save leaves a hidden partial file, which the next save into that folder removes.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    with _locked_partial(path.parent) as (partial, file):
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def _locked_partial(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new empty file. Its lock, which ends with the process, tells others that it is in use."""
    while True:
        partial = folder / f"{_prefix_of_this_machine()}{secrets.token_hex(4)}.partial"
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(partial.open("xb"))
            cleanup.callback(partial.unlink, missing_ok=True)
            with contextlib.suppress(OSError, ImportError):  # Without locks, nobody removes it.
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
                # The duplicate keeps the lock from when the file is closed until it is renamed.
                cleanup.callback(os.close, os.dup(file.fileno()))
            if partial.exists():  # Another save may have removed it before it was locked.
                yield partial, file
                return


def _remove_abandoned(folder: Path) -> None:
    names: list[str] = []
    with contextlib.suppress(OSError):  # One may be allowed to write to a folder but not list it.
        names = os.listdir(folder)  # noqa: PTH208 (a Path for each name would cost far more)
    for name in filter(_PARTIAL.fullmatch, names):
        partial = folder / name
        with contextlib.suppress(OSError, ImportError):  # It is in use, gone, or not ours.
            import fcntl

            is_old = time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS
            if partial.is_file() and (is_old or name.startswith(_prefix_of_this_machine())):
                with partial.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    partial.unlink()


def _prefix_of_this_machine() -> str:
    return f".{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
