"""What a case depends on besides its notebook, and digests by which a change in that is seen.

A dependency, or "need" as a batch's marks call it, is written "file:PATH" (from the current folder,
or absolute), "beside:PATH" (from the notebook's folder) or "package:NAME". "code-file:" and
"code-beside:" are for source code, in which comments and docstrings do not count.
"""

import hashlib
import json
import os
import pkgutil
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpunb import experiments, git
from gpunb.app.running.plan.case import Case, Place, Variant
from gpunb.errors import InputError
from gpunb.inputs.notebooks import code_of
from gpunb.record.code_hash import SOURCE_SUFFIXES, file_hash, included_headers, measuring_files

MOST_FILES = 10_000
# Patterns rather than a parser, since cells hold magics.
_IMPORT = re.compile(r"(?m)(?:^|[;:])[ \t]*(?:from +(\w+)[\w.]* +import|import +([\w., ]+))")
_QUOTED = re.compile(r"""(?=["']([^"'\n]{1,255})["'])""")
_COMMAND = re.compile(r"(?m)^[ \t]*[!%]+(.*)")
_NAMES_PATH = re.compile(r"(?i)dir(?!ect(?!or))|folder|path|(?<!pro)file|root")
# A variable in a call that opens things, in a shell command, or at the start of a path.
_USED_AS_PATH = (
    r"(?m)(?:\b(?:read|scan)_\w+|Path|\w*Folder|\w*_(?:disk|folder|directory)|\.(?:dataset|join)|"
    r"\bopen|\.run|Popen|system)\([^()\n]*\bNAME\b|![^\n]*[${]NAME\b|\{NAME\}/"
)
_NO_PART_IN_RESULTS = sys.stdlib_module_names | {"IPython"}

Digests = dict[str, str | None]  # by need; None for one that is absent

_CODE_SUFFIXES = SOURCE_SUFFIXES | {".so", ".ptx", ".cubin"}
_EXPERIMENTS = [module.name for module in pkgutil.iter_modules(experiments.__path__)]
_LOCATE = """
import importlib.util, json, sys
specs = [importlib.util.find_spec(name) for name in sys.argv[1:]]
print(json.dumps([s and list(s.submodule_search_locations or [s.origin]) for s in specs]))
"""


def needs_of(case: Case, place: Place) -> set[str]:
    """Files that its plan, its parameters or its code name, and the modules that it imports."""
    doubtful = doubtful_folders(case, place)
    named = (text for text in _texts(case.values) if _is_input(text, place, folders=True))
    named = (text for text in named if text not in doubtful)
    needs = {f"file:{text}" for text in (*case.files, *named)}
    pending = [(source, place.current) for source in code_of(case.declared.content)]
    if case.command:
        needs |= (arguments := _needs_of_command(case.command, place))
        scripts = (path_of(need, place) for need in arguments if need.endswith(".py"))
        pending = [(file.read_text(errors="replace"), file.parent) for file in scripts]
        if "-m" in case.command[:-1]:
            pending += [(f"import {case.command[case.command.index('-m') + 1]}", place.current)]
    while pending:
        source, folder = pending.pop()
        commands = " ".join(_COMMAND.findall(source)).split()
        for text in _QUOTED.findall(source) + commands:
            if _is_input(text, place, folders=False):
                needs.add(f"file:{text}")
            elif folder != place.current and _is_input(str(folder / text), place, folders=False):
                needs.add(need_for(folder / text, place))  # such as a kernel beside its module
        needs |= {f"package:{name}" for name in _experiments_named(source)}
        for name in _imported(source) - _NO_PART_IN_RESULTS:
            if f"package:{name}" not in needs:
                needs.add(f"package:{name}")
                for module in _local_modules(name, place):
                    needs.add(need_for(module, place, is_code=True))
                    code = (file for file in files_under(module, place) if file.suffix == ".py")
                    pending += [(file.read_text(errors="replace"), file.parent) for file in code]
    return needs


def _needs_of_command(words: list[str], place: Place) -> set[str]:
    """The files and folders among its words, as in `tests/test_a.py::test_b` and `--data=c`.

    A command that names no Python file, such as `make bench`, may run any source that git tracks.
    """
    needs = set()
    for text in (re.sub(r"^--?[\w-]+=|::.*", "", word) for word in words):
        if _is_input(text, place, folders=True):
            path = Path(os.path.normpath(path_of(f"file:{text}", place)))
            scripts = [file for file in files_under(path, place) if file.suffix == ".py"]
            needs.add(need_for(path, place, is_code=bool(scripts)))
            needs |= {need_for(file, place, is_code=True) for file in scripts}
    if not any(need.endswith(".py") for need in needs):
        tracked = (git.ask(place.current, "ls-files", "-z") or "").split("\0")
        sources = [place.current / name for name in tracked if Path(name).suffix in SOURCE_SUFFIXES]
        needs |= {need_for(file, place, True) for file in sources[:MOST_FILES] if file.is_file()}
    return needs


def doubtful_folders(case: Case, place: Place) -> set[str]:
    """Plain words among its parameters, such as "auto", that may name a folder by chance.

    One is an input only if the case turns out to look inside. That cannot be seen of a compiled
    library or a subprocess, so a parameter that is named or used like a path is not in doubt.
    """
    words = {text for text in _texts(case.values) if "/" not in text and text[:1] != "~"}
    words = {w for w in words if _is_input(w, place, True) and not _is_input(w, place, False)}
    code = "\n".join(code_of(case.declared.content))
    for name, value in case.values.items() if words else ():
        if _NAMES_PATH.search(name) or re.search(_USED_AS_PATH.replace("NAME", name), code):
            words -= set(_texts(value)).difference(case.declared.choices.get(name, ()))
    return words


def path_of(need: str, place: Place) -> Path:
    kind, _, name = need.partition(":")
    return (place.beside if kind.endswith("beside") else place.current) / os.path.expanduser(name)  # noqa: PTH111


def travels(need: str) -> bool:
    """Whether it is sent along with the case. The rest must be where the case runs."""
    return not need.removeprefix("code-").startswith(("package:", "file:/", "file:~"))


def files_under(path: Path, place: Place) -> list[Path]:
    """The file itself, or the visible files of a folder, up to one past the limit."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files: list[Path] = []
    for parent, folders, names in os.walk(path):
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith((".", "__pycache__"))
            and Path(parent, name).resolve() != place.results
        ]
        shown = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        files += filter(Path.is_file, shown)
        if len(files) > MOST_FILES:
            break
    return files[: MOST_FILES + 1]


def _is_input(text: str, place: Place, folders: bool) -> bool:
    try:
        path = path_of(f"file:{text}", place).resolve()
        if path.is_relative_to("/proc") or path.is_relative_to("/sys"):
            return False
        # "", "." and "/" are folders too, but hardly meant as data.
        is_ours = place.current.is_relative_to(path) or path == place.results or text == "~"
        return path.is_file() or (folders and path.is_dir() and not is_ours)
    except (OSError, ValueError, RuntimeError):  # Most text is no path.
        return False


def need_for(path: Path, place: Place, is_code: bool = False) -> str:
    prefix = "code-" * is_code
    for kind, folder in (("beside", place.beside), ("file", place.current)):
        if path.is_relative_to(folder):
            return f"{prefix}{kind}:{path.relative_to(folder)}"
    return f"{prefix}file:{path}"


def package_of(module: str) -> str:
    """What is followed for a module: its top package, or its own one of gpunb's experiments."""
    return ".".join(module.split(".")[: 3 if module.startswith("gpunb.experiments.") else 1])


def _experiments_named(source: str) -> list[str]:
    """In doubt, one too many. The kernel also lists those that it imports."""
    words = set(re.findall(r"\w+", source)) if "experiments" in source else set()
    return [f"gpunb.experiments.{name}" for name in words.intersection(_EXPERIMENTS)]


def _imported(source: str) -> set[str]:
    lists = (first or several for first, several in _IMPORT.findall(source))
    return {word for names in lists for word in re.findall(r"(?:^|,) *(\w+)", names)}


def _local_modules(name: str, place: Place) -> Iterable[Path]:
    if name == "gpunb":  # Even in its checkout it counts as installed, and does not travel.
        return
    for folder in {place.current, place.beside}:
        yield from (file for file in folder.glob(f"{name}.*") if file.suffix in (".py", ".so"))
        if any((folder / name).glob("*.py")) or any((folder / name).glob("*/*.py")):
            yield folder / name


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def digests_of(needs: Iterable[str], variant: Variant, place: Place) -> Digests:
    needs = sorted(needs)
    names = [need.removeprefix("package:") for need in needs if need.startswith("package:")]
    found: Digests = {
        f"package:{name}": _combined(package_digest(name, path, place) for path in paths)
        for name, paths in package_paths(names, variant, place).items()
    }
    for need in set(needs) - set(found):
        path = path_of(need, place)
        found[need] = _digest(path, files_under(path, place), as_code=need.startswith("code-"))
    return found


def package_paths(names: list[str], variant: Variant, place: Place) -> dict[str, list[Path]]:
    tops = locate(sorted({name.partition(".")[0] for name in names}), variant)
    if "gpunb" in tops and not variant.name and (place.current / "gpunb/__init__.py").is_file():
        tops["gpunb"] = [place.current / "gpunb"]  # as the kernel will find it
    return {
        name: [path.joinpath(*name.split(".")[1:]) for path in tops[name.partition(".")[0]]]
        for name in names
    }


def locate(packages: list[str], variant: Variant) -> dict[str, list[Path]]:
    """Where the variant's Python would find each, the current folder aside. None is imported."""
    if not packages:
        return {}
    python = variant.python or sys.executable
    script = "import sys; sys.path[:] = filter(None, sys.path)" + _LOCATE
    try:
        command = [python, "-c", script, *packages]
        env = os.environ | variant.variables()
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


def package_digest(name: str, path: Path, place: Place) -> str | None:
    """Of its code, wherever it lies. "gpunb" leaves out the experiments, which go by their own."""
    files = [file for file in files_under(path, place) if file.suffix in _CODE_SUFFIXES]
    if name == "gpunb":
        files = [file for file in files if not file.is_relative_to(path / "experiments")]
    if (size := sum(file.stat().st_size for file in files)) > 2**24:
        return _combined([str(len(files)), str(size), _listed_digest(path)])
    # Nobody edits an installed library's comments, and parsing it would take seconds.
    return _digest(path, files, as_code=name.startswith("gpunb") or "-packages/" not in str(path))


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


def _digest(root: Path, files: list[Path], as_code: bool) -> str | None:
    if len(files) > MOST_FILES:
        return "too many files to follow"
    files = measuring_files(files) if as_code and root.is_dir() else files
    lines = [f"{file.relative_to(root)} {_file_digest(file, as_code)}" for file in files]
    headers = included_headers(files) if as_code else []
    return _combined(lines + [_file_digest(header, as_code) for header in headers])


def _combined(parts: Iterable[str | None]) -> str | None:
    text = "\n".join(filter(None, parts))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32] if text else None


def _file_digest(file: Path, as_code: bool = False) -> str | None:
    try:
        return file_hash(file, as_code)
    except OSError:
        return None
