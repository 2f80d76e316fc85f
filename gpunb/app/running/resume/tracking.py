"""What a case turned out to depend on: what its text showed, and what its kernel opened."""

import hashlib
import json
import os
import re
from collections import defaultdict
from pathlib import Path

from gpunb.app.running.plan.case import Case, Place
from gpunb.app.running.resume.dependencies import (
    MOST_FILES,
    Digests,
    digests_of,
    doubtful_folders,
    files_under,
    need_for,
    needs_of,
    package_of,
    package_paths,
    path_of,
)
from gpunb.inputs.notebooks import code_of
from gpunb.record.code_hash import SOURCE_SUFFIXES

_WRITES_FILE = re.compile(r"\s*%%(?:write)?file .*?(\S+)\n")
_COMPILED = re.compile(r"/__pycache__/(\w+)\.[\w.-]+\.pyc$")
_CHANGED = "changed while it ran"

Uses = dict[str, dict[str, int]]


class DependencyTracker:
    """Made just before the case runs."""

    def __init__(self, case: Case, place: Place) -> None:
        self._case, self._place = case, place
        self._before = digests_of(needs_of(case, place), case.variant, place)
        self._doubtful = {f"file:{word}" for word in doubtful_folders(case, place)}
        files = (need for need in self._before if not need.startswith("package:"))
        self._stamps = {need: self._stamp(need) for need in files}

    def source_hash(self) -> str:
        """Of the notebook's code, and of the code that it imports."""
        cells = code_of(self._case.declared.content)
        # A module that the notebook writes is there for every repeat but the first.
        own = {Path(name).name for cell in cells for name in _WRITES_FILE.findall(cell)}
        code = {
            need: digest
            for need, digest in self._before.items()
            if self._is_code(need) and _name_of(need) not in own
        }
        text = json.dumps([self._case.cell_hashes(), code], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def needs(self, uses: Uses) -> Digests:
        """`uses` has what the kernel opened, and what the run declared."""
        read = set(map(Path, uses["read"]))
        written = {Path(name) for name in uses["wrote"] if "/__pycache__/" not in name}
        declared = set(map(Path, uses["file"])) | {
            self._path(f"file:{f}") for f in self._case.files
        }

        subjects = set(map(Path, uses["code"]))

        def is_output(need: str) -> bool:
            if need not in self._stamps or self._path(need) in declared | subjects:
                return False
            if self._holds_any(need, written):
                return True
            # A subprocess or a compiled library may write unseen.
            was_read = self._is_code(need) or self._holds_any(need, read)
            return not was_read and self._stamp(need) != self._stamps[need]

        kept = {need: digest for need, digest in self._before.items() if not is_output(need)}
        inputs = self._inputs(uses["read"], written)
        more = {*inputs, *(need_for(path, self._place) for path in declared)}
        more |= {need_for(path, self._place, is_code=True) for path in subjects}
        seen = read | set(map(Path, uses["listed"]))
        for need in self._doubtful:
            if self._holds_any(need, seen) and not self._holds_any(need, written):
                more.add(need)
        more |= {f"package:{package_of(name)}" for name in uses["package"]}
        found = digests_of(more - kept.keys(), self._case.variant, self._place)
        found |= {need: _CHANGED for need, changed in inputs.items() if changed}
        return {n: digest for n, digest in found.items() if digest or n in self._doubtful} | kept

    def _inputs(self, read: dict[str, int], written: set[Path]) -> dict[str, bool]:
        """The user's own files and modules that it only read, and whether each changed since."""
        place = self._place
        names = [need.partition(":")[2] for need in self._before if need not in self._stamps]
        packages = package_paths([*names, "gpunb"], self._case.variant, place).values()
        known = [path for paths in packages for path in paths]
        known += [] if place.current.is_relative_to(place.results) else [place.results]
        inputs: dict[str, bool] = {}
        sources = {name: Path(_COMPILED.sub(r"/\1.py", name)) for name in read}
        imported = {path for name, path in sources.items() if str(path) != name}
        for name, stamp in read.items():
            path, is_module = sources[name], str(sources[name]) != name
            roots = [root for root in (place.current, place.beside) if path.is_relative_to(root)]
            is_visible = any("/." not in f"/{path.relative_to(root)}" for root in roots)
            is_theirs = (is_visible or is_module) and not any(map(path.is_relative_to, known))
            if is_theirs and path not in written and path.is_file() and len(inputs) < MOST_FILES:
                is_script = bool(self._case.command) and need_for(path, place, True) in self._before
                need = need_for(path, place, is_code=is_module or is_script or path in imported)
                inputs[need] = not is_module and path.stat().st_ctime_ns != stamp
        return inputs

    def _is_code(self, need: str) -> bool:
        name = _name_of(need)
        if need.startswith("code-") and Path(name).suffix in SOURCE_SUFFIXES:
            return True
        return need not in self._stamps or name.endswith(".py") or f"package:{name}" in self._before

    def _holds_any(self, need: str, files: set[Path]) -> bool:
        path = self._path(need)
        return any(file.is_relative_to(path) for file in files)

    def _path(self, need: str) -> Path:
        return Path(os.path.normpath(path_of(need, self._place)))

    def _stamp(self, need: str) -> list[tuple[Path, int]]:
        return [(f, f.stat().st_ctime_ns) for f in files_under(self._path(need), self._place)]


def _name_of(need: str) -> str:
    return Path(need.partition(":")[2]).name


def read_listing(listing: Path) -> Uses:
    """For each kind of use, the names, with when each file had last changed if that was noted."""
    uses: Uses = defaultdict(dict)
    for line in listing.read_text().split("\n")[:-1] if listing.exists() else []:
        kind, name, *changed = json.loads(line)
        uses[kind].setdefault(name, sum(changed))
    return uses
