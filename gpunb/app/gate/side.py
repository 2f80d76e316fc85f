"""One side of a gate: a copy of the project, and an environment in which Python finds it."""

import importlib.util
import os
import shlex
import site
import sys
import sysconfig
import venv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpunb.app.running.plan.case import Variant

_PROGRAMS = Path(sysconfig.get_path("scripts"))
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_SOURCE_FOLDERS = ("src", "python", ".")


@dataclass(frozen=True)
class Side:
    name: str
    tree: Path  # the user's
    folder: Path  # which holds the copy and the environment

    @property
    def copy(self) -> Path:
        return self.folder / "tree" / self.tree.name

    @property
    def environment(self) -> Path:
        return self.folder / "env"

    @property
    def current(self) -> Path:
        return self.copy / Path.cwd().relative_to(self.tree)

    def variant(self) -> Variant:
        search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        env = {
            "PYTHONPATH": os.pathsep.join(str(self._moved(Path(each))) for each in search_path),
            "VIRTUAL_ENV": str(self.environment),
            "GPUNB_SIDE": self.name,
        }
        return Variant(
            self.name, str(self.environment / "bin/python"), (*env.items(),), self.current
        )

    def make_environment(self) -> None:
        """It finds its own packages first, then the copy's, and last those of gpunb's environment.

        So `pip install` in a set-up command changes nothing of the user's.
        """
        venv.create(self.environment, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.environment}))
        borrowed = [
            *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE),
            *site.getsitepackages(),
        ]
        lines = [f"import sys; sys.path.append({str(root)!a})" for root in self.roots()]
        lines += [f"import site; site.addsitedir({folder!a})" for folder in borrowed]
        (packages / "zz-gpunb.pth").write_text("\n".join(lines))  # It is read last.
        # A script such as pytest names the Python that it was installed with.
        python = shlex.quote(str(self.environment / "bin/python"))
        for script in filter(_is_python_script, _PROGRAMS.glob("*")):
            if not (launcher := self.environment / "bin" / script.name).exists():
                launcher.write_text(f'#!/bin/sh\nexec {python} {shlex.quote(str(script))} "$@"\n')
                launcher.chmod(0o755)

    def roots(self) -> list[Path]:
        """The folders of the copy from which its packages are imported."""
        above = [
            each for each in (self.current, *self.current.parents) if each.is_relative_to(self.copy)
        ]
        projects = [each for each in above if any((each / n).exists() for n in _PROJECT_FILES)]
        usual = [each / name for each in (*projects, self.copy) for name in _SOURCE_FOLDERS]
        installed = (self._moved(root) for root in self._editable_roots() if self.is_users(root))
        found = dict.fromkeys([*installed, *usual])
        is_package = {root: (root / "__init__.py").exists() for root in found}
        return [root for root in found if root.is_dir() and not is_package[root]]

    def is_users(self, path: Path) -> bool:
        """Whether it is part of the project in the working tree, not of an environment there."""
        if not path.is_relative_to(self.tree) or path.is_relative_to(self.folder.parent):
            return False
        folders = (each for each in (path, *path.parents) if each.is_relative_to(self.tree))
        marks = (
            each / name
            for each in folders
            if each != self.tree
            for name in ("pyvenv.cfg", "conda-meta")
        )
        return "site-packages" not in path.parts and not any(mark.exists() for mark in marks)

    def word(self, word: str) -> str:
        """A word of the command, aimed at the copy if it was a path into the user's tree."""
        option, equals, text = word.rpartition("=") if word.startswith("-") else ("", "", word)
        path = Path(text)
        if path.is_absolute() and self.is_users(path):
            return f"{option}{equals}./{os.path.relpath(path)}"
        return word

    def program(self, word: str) -> str:
        """`.venv/bin/pytest` means this side's pytest, if that is gpunb's own environment."""
        folder = Path(word).parent.resolve()
        is_ours = "/" in word and folder in (
            _PROGRAMS.resolve(),
            Path(sys.executable).parent.resolve(),
        )
        return Path(word).name if is_ours else self.word(word)

    def _moved(self, path: Path) -> Path:
        whole = path.resolve()
        return self.copy / whole.relative_to(self.tree) if self.is_users(whole) else whole

    def _editable_roots(self) -> Iterator[Path]:
        """An editable install is on the path, or else has a finder of its own."""
        yield from (Path(entry).resolve() for entry in sys.path[1:] if entry)
        for marker in sorted(self.copy.glob("*/**/__init__.py")):
            name = marker.parent.name
            if name.isidentifier() and not marker.parent.with_name("__init__.py").exists():
                spec = None if name in sys.modules else importlib.util.find_spec(name)
                if spec and spec.origin:
                    yield Path(spec.origin).resolve().parents[1]


def _is_python_script(file: Path) -> bool:
    try:
        with file.open("rb") as content:
            lines = content.read(1000).split(b"\n")
    except OSError:
        return False
    # Where its Python has a long path, pip starts it through the shell.
    starter = lines[1] if lines[1:] and lines[1].startswith(b"'''exec'") else lines[0]
    return lines[0].startswith(b"#!") and b"python" in starter
