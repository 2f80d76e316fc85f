"""Makes an executed notebook fit to share: nothing personal in it, and a picture of each chart."""

import json
from pathlib import Path
from typing import Any

from gpunb import charts
from gpunb.errors import InputError
from gpunb.files import write_atomically
from gpunb.inputs.notebooks import Notebook, is_code, joined, outputs, read_notebook
from gpunb.privacy import scrub
from gpunb.record.format import MIME_TYPE
from gpunb.record.jupyter import cell_hash

_PORTABLE_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
# A record was cleaned before it was hashed, and pictures are not text.
_UNTOUCHED = (MIME_TYPE, "image/png", "image/jpeg", "image/gif", "application/pdf")


def anonymise(notebook: Notebook) -> None:
    metadata = notebook["metadata"]
    for key in ("input_path", "output_path", "environment_variables"):
        metadata.get("papermill", {}).pop(key, None)
    notebook["metadata"] = scrub(metadata) | {"kernelspec": _PORTABLE_KERNEL}
    for cell in notebook["cells"]:
        written = joined(cell["source"])
        cell["source"] = scrub(written)
        if cell["source"] != written and is_code(cell):
            marks = {"ran": hash_as_run(cell | {"source": written})}
            marks["cleaned"] = cell_hash(cell["source"])
            cell["metadata"] = cell.get("metadata", {}) | {"gpunb": marks}
    for output in outputs(notebook):
        for key in output.keys() & {"text", "evalue", "traceback"}:
            output[key] = scrub(output[key], words=True)
        data = output.get("data", {})
        for mime_type in data.keys() - _UNTOUCHED:
            data[mime_type] = scrub(data[mime_type], words=mime_type == "text/plain")


def hash_as_run(cell: dict[str, Any]) -> str:
    """The hash of its source before `anonymise`, unless it has been changed since."""
    present, marks = cell_hash(joined(cell["source"])), cell.get("metadata", {}).get("gpunb")
    is_cleaned = isinstance(marks, dict) and marks.get("cleaned") == present
    return str(marks.get("ran")) if is_cleaned else present


def bare_charts(notebook: Notebook) -> list[dict[str, Any]]:
    """The outputs that hold a chart without its picture."""
    return [
        output
        for output in outputs(notebook)
        if output.get("data", {}).keys() & {charts.VEGA_LITE, charts.PNG} == {charts.VEGA_LITE}
    ]


def add_pictures(path: Path, is_patient: bool = False) -> int:
    """Draw the charts that lack a picture. Returns how many; the file changes only if any.

    One that cannot be drawn is an error, raised once the others are saved. If `is_patient`,
    there is no time limit.
    """
    notebook = read_notebook(path)
    bare, faults = bare_charts(notebook), []
    for number, output in enumerate(bare, 1):
        try:
            charts.add_picture(output["data"], output.setdefault("metadata", {}), is_patient)
        except ValueError as error:
            faults.append(f"{path}: chart {number} cannot be drawn. {error}")
    if len(faults) < len(bare):
        save_notebook(notebook, path)
    if faults:
        raise InputError(faults[0])
    return len(bare)


def save_notebook(notebook: Notebook, path: Path) -> None:
    write_atomically(path, (json.dumps(notebook, indent=1, sort_keys=True) + "\n").encode())
