"""Where gpunb's own files are, and how it writes one."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

RUNS_VARIABLE = "GPUNB_RUNS"
# `gpunb run` describes the case here, as JSON: its name, repeat, variant, source hash and
# parameter names, and under "uses" a file in which to list what the run depends on.
CASE_VARIABLE = "GPUNB_CASE"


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
    """Readers see the whole new file or none of it, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
