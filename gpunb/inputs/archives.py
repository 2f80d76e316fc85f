"""Our own .npz files: plain arrays, and a JSON header that names the format and its version."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.errors import InputError
from gpunb.files import atomic_file
from gpunb.inputs.arrays import read_arrays
from gpunb.inputs.text import PathLike, as_path, parse_json


@dataclass(frozen=True)
class ArchiveFormat:
    name: str
    version: int  # the newest; each earlier one is read too
    noun: str  # what messages call one, such as "model"
    title: str  # the same in full

    def write(self, path: PathLike, header: dict[str, Any], arrays: dict[str, Any]) -> Path:
        """`header` may name an earlier "version", so that earlier releases can read the file."""
        file = as_path(path)
        if file.is_dir():
            raise InputError(f"{file} is a folder. Name a file, such as {self.noun}.npz.")
        text = json.dumps({"format": self.name, "version": self.version} | header, sort_keys=True)
        with atomic_file(file) as output:
            np.savez(output, **arrays, header=np.frombuffer(text.encode(), np.uint8))
        return file

    def read(self, path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays = read_arrays(path, f"It is no whole {self.noun} from `save`.")
        text = arrays["header"].tobytes().decode(errors="replace") if "header" in arrays else "{}"
        header = parse_json(text, str(path))
        if not isinstance(header, dict) or header.get("format") != self.name:
            raise InputError(f"{path} is no {self.title}. Give a file that `save` wrote.")
        self.require_known_version(header, path)
        return header, arrays

    def require_known_version(self, header: dict[str, Any], source: PathLike) -> None:
        if header.get("version") not in range(1, self.version + 1):
            raise InputError(
                f"The {self.noun} in {source} has format {header.get('version')!r}, and this gpunb "
                f"reads {self.version}. Upgrade gpunb."
            )

    def damaged(self, path: PathLike, cause: Exception) -> InputError:
        return InputError(f"{path} is a damaged {self.noun} ({cause}). Copy or save it again.")


def require(holds: Any, what: str) -> None:
    """For the checks of an archive's contents."""
    if not holds:
        raise ValueError(f"wrong {what}")
