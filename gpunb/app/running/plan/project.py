"""A folder of notebooks and parameters: laying one out, and finding things in it by name."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpunb.errors import InputError, suggest
from gpunb.files import bundled, write_atomically
from gpunb.inputs.names import spelled_as
from gpunb.inputs.text import as_path, existing_file

_CONTENTS = {"notebooks": "*.ipynb", "parameters": "**/*.yaml"}


@dataclass(frozen=True)
class Project:
    """Paths are taken from `base`. A name means the user's copy if there is one, or else ours."""

    base: Path = Path()

    def plans(self) -> dict[str, Path]:
        return self._named("parameters", "*.yaml")

    def notebooks(self) -> dict[str, Path]:
        return self._named("notebooks", "*.ipynb")

    def plan(self, name: str, origin: str) -> Path:
        return self._find(name, self.plans(), f"{origin}: no plan")

    def notebook(self, name: str, origin: str) -> Path:
        return self._find(name, self.notebooks(), f"{origin}: no notebook")

    def preset(self, name: str, notebook: Path) -> Path:
        presets = self._named(f"parameters/{notebook.stem}", "*.yaml")
        return self._find(name, presets, f"No preset of {notebook.stem}")

    def _named(self, folder: str, pattern: str) -> dict[str, Path]:
        root = self.base / ".." if self.base.resolve().name in _CONTENTS else self.base
        files = [*sorted(bundled(folder).glob(pattern)), *sorted((root / folder).glob(pattern))]
        return {file.stem: file for file in files}

    def _find(self, name: str, named: dict[str, Path], none_such: str) -> Path:
        if Path(name).suffix:
            return existing_file(self.base / as_path(name.replace("\\", "/")))
        if (name := spelled_as(name, named)) not in named:
            raise InputError(f"{none_such} is called {name!r}. {suggest(name, named)}")
        return named[name]


def lay_out(folder: Path) -> Iterator[tuple[Path, str]]:
    """Copies our notebooks and parameters, over nothing. Gives each file with its fate."""
    for part, pattern in _CONTENTS.items():
        for source in sorted(bundled(part).glob(pattern)):
            name = source.relative_to(bundled(part))
            target, content = folder / part / name, source.read_bytes()
            if name.parent.name.startswith("."):
                continue
            if not target.exists():
                write_atomically(target, content)
                yield target, "written"
            else:
                yield target, "same" if target.read_bytes() == content else "differs"
