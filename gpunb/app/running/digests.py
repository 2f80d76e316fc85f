"""Fingerprints of what a case needs, by which --resume knows that nothing has changed."""

import functools
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from gpunb.app.running.case import Place, Variant
from gpunb.app.running.execution import variables_of
from gpunb.app.running.needs import MOST_FILES, files_under, path_of
from gpunb.errors import InputError
from gpunb.record.provenance import SOURCE_SUFFIXES

Digests = dict[str, str | None]  # by need; None for one that is absent

_CODE_SUFFIXES = SOURCE_SUFFIXES | {".so", ".ptx", ".cubin"}
_LOCATE = """
import importlib.util, json, sys
specs = [importlib.util.find_spec(name) for name in sys.argv[1:]]
print(json.dumps([s and list(s.submodule_search_locations or [s.origin]) for s in specs]))
"""


def digests_of(needs: Iterable[str], variant: Variant, place: Place) -> Digests:
    needs = sorted(needs)
    names = [need.removeprefix("package:") for need in needs if need.startswith("package:")]
    found: Digests = {
        f"package:{name}": _combined(package_digest(path, place) for path in paths)
        for name, paths in package_paths(names, variant, place).items()
    }
    for need in set(needs) - set(found):
        path = path_of(need, place)
        found[need] = _files_digest(path, files_under(path, place))
    return found


def package_paths(names: list[str], variant: Variant, place: Place) -> dict[str, list[Path]]:
    packages = locate(names, variant)
    if "gpunb" in names and not variant.name and (place.current / "gpunb/__init__.py").is_file():
        packages["gpunb"] = [place.current / "gpunb"]  # as the kernel will find it
    return packages


def locate(packages: list[str], variant: Variant) -> dict[str, list[Path]]:
    """Where the variant's Python would find each, the current folder aside. None is imported."""
    if not packages:
        return {}
    python = variant.python or sys.executable
    script = "import sys; sys.path[:] = filter(None, sys.path)" + _LOCATE
    try:
        command = [python, "-c", script, *packages]
        env = os.environ | variables_of(variant)
        done = subprocess.run(command, env=env, capture_output=True, timeout=60)
        answers = json.loads(done.stdout.splitlines()[-1])
    except (OSError, IndexError, ValueError, subprocess.TimeoutExpired):
        raise InputError(
            f"The variant {variant.name!r} names {python}, which is no working Python. "
            "Give the path of an environment, or of its bin/python."
        ) from None
    return {
        name: [Path(path) for path in paths or () if path]
        for name, paths in zip(packages, answers, strict=True)
    }


def package_digest(path: Path, place: Place) -> str | None:
    """Of its code. It is the same wherever the package lies."""
    files = [file for file in files_under(path, place) if file.suffix in _CODE_SUFFIXES]
    if (size := sum(file.stat().st_size for file in files)) > 2**24:
        return _combined([str(len(files)), str(size), _listed_digest(path)])
    return _files_digest(path, files)


def _listed_digest(package: Path) -> str | None:
    """A large library is known by the hashes that its installer listed, rather than read."""
    start = f"{package.name}/"
    listed = sorted(
        line
        for listing in package.parent.glob("*.dist-info/RECORD")
        for line in listing.read_text(errors="replace").splitlines()
        if line.startswith(start) and "sha256=" in line and ".pyc," not in line
    )
    if listed:
        return _combined(listed)
    files = sorted(file for file in package.rglob("*") if file.suffix in _CODE_SUFFIXES)
    return _combined(map(_file_digest, files or [package]))


def _files_digest(root: Path, files: list[Path]) -> str | None:
    if len(files) > MOST_FILES:
        return "too many files to follow"
    return _combined(f"{file.relative_to(root)} {_file_digest(file)}" for file in files)


def _combined(parts: Iterable[str | None]) -> str | None:
    text = "\n".join(filter(None, parts))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32] if text else None


def _file_digest(file: Path) -> str | None:
    try:
        status = file.stat()
        return _content_digest(file, status.st_ino, status.st_size, status.st_ctime_ns)
    except OSError:
        return None


@functools.lru_cache(maxsize=2**16)
def _content_digest(file: Path, *state: int) -> str:
    """A dataset is read once for a whole plan, unless its `state` changes."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
