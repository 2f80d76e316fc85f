"""Fingerprints of the code under test and of its inputs."""

import functools
import hashlib
import inspect
import os
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from gpunb import git
from gpunb.device.arrays import to_host
from gpunb.errors import InputError
from gpunb.inputs.text import as_path, existing_file
from gpunb.record.code_hash import (
    SOURCE_SUFFIXES,
    c_hash,
    file_hash,
    included_headers,
    measuring_files,
    python_hash,
)
from gpunb.record.jupyter import note_use


def parts_of(subject: Any) -> list[Any]:
    """Each module, function, class, kernel, path or plain label in it."""
    if isinstance(subject, list | tuple):
        return [each for part in subject for each in parts_of(part)]
    if isinstance(subject, functools.partial):
        return parts_of(subject.func)
    return [] if subject is None else [subject]


def describe_part(subject: Any, with_revision: bool = True) -> dict[str, Any]:
    if isinstance(subject, os.PathLike) or (isinstance(subject, str) and _is_path(subject)):
        path = as_path(subject).resolve()
        note_use("code", str(path))
        return _describe_path(
            path.name, path if path.is_dir() else existing_file(path), with_revision
        )
    if isinstance(subject, str):
        return _description(subject)
    if inspect.ismodule(subject) and getattr(subject, "__file__", None):
        file = Path(inspect.getfile(subject))
        note_use("package", subject.__name__)
        return _describe_path(
            subject.__name__, file.parent if file.stem == "__init__" else file, with_revision
        )
    name = getattr(subject, "__name__", None) or getattr(subject, "name", type(subject).__name__)
    try:
        # CuPy's kernels keep their source in `code`.
        source = getattr(subject, "code", None) or inspect.getsource(subject)
    except (OSError, TypeError):
        return _description(name)
    hash_of = c_hash if getattr(subject, "code", None) else python_hash
    return _description(name, hash_of(textwrap.dedent(source).encode())) | {"source": source}


def describe_input(name: str, data: Any) -> dict[str, Any]:
    """The checksum of a file or of an array."""
    if isinstance(data, str | os.PathLike):
        path = existing_file(data)
        note_use("file", str(path.resolve()))
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        return {"name": name, "bytes": path.stat().st_size, "sha256": digest.hexdigest()}
    array = np.ascontiguousarray(to_host(data))
    if array.dtype.hasobject:
        raise InputError(f"The input {name!r} must be a file's path or an array of numbers.")
    digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return {"name": name, "bytes": array.nbytes, "sha256": digest.hexdigest()}


def _description(name: str, source_hash: str | None = None) -> dict[str, Any]:
    return {"name": name, "source_hash": source_hash, "revision": None, "modified": None}


def _is_path(text: str) -> bool:
    """Otherwise it is a label."""
    try:
        return Path(text).suffix in SOURCE_SUFFIXES or as_path(text).exists()
    except (OSError, InputError):
        return False


def _describe_path(name: str, path: Path, with_revision: bool) -> dict[str, Any]:
    folder = path if path.is_dir() else path.parent
    digest = hashlib.sha256()
    files = measuring_files(_source_files(path)) if path.is_dir() else [path]
    named = [(os.path.relpath(file, folder), file) for file in files]
    for label, file in named + [(header.name, header) for header in included_headers(files)]:
        digest.update(os.fsencode(f"{label}\0{file_hash(file)}"))
    description = _description(name, digest.hexdigest())
    # An installed package can lie inside a repository that knows nothing of it.
    target = "." if path.is_dir() else path.name
    if with_revision and git.ask(folder, "ls-files", "--", target):
        description["revision"] = git.ask(folder, "rev-parse", "HEAD")
        description["modified"] = bool(git.ask(folder, "status", "--porcelain", "--", target))
    return description


def _source_files(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if Path(name).suffix in SOURCE_SUFFIXES]
    return sorted(files)
