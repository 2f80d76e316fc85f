"""Makes an executed notebook fit to share: nothing personal in it, and a picture of each chart."""

import json
import re
from pathlib import Path
from typing import Any

from gpunb import charts
from gpunb.display import byte_size
from gpunb.errors import InputError
from gpunb.files import write_atomically
from gpunb.inputs.notebooks import (
    MOST_BYTES,
    Notebook,
    code_of,
    is_code,
    joined,
    outputs,
    read_notebook,
)
from gpunb.privacy import restore, scrub, scrub_code
from gpunb.record.format import MIME_TYPE
from gpunb.record.jupyter import cell_hash

_PORTABLE_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
# A record was cleaned before it was hashed, and pictures are not text.
_UNTOUCHED = (MIME_TYPE, "image/png", "image/jpeg", "image/gif", "application/pdf")
_KEPT_CHARACTERS = 100_000  # at each end of what a cell printed


def anonymise(notebook: Notebook) -> None:
    metadata = notebook["metadata"]
    for key in ("input_path", "output_path", "environment_variables"):
        metadata.get("papermill", {}).pop(key, None)
    notebook["metadata"] = scrub(metadata) | {"kernelspec": _PORTABLE_KERNEL}
    for cell in notebook["cells"]:
        written = joined(cell["source"])
        cell["source"] = scrub_code(written) if is_code(cell) else scrub(written)
        if cell["source"] != written and is_code(cell):
            marks = {"ran": hash_as_run(cell | {"source": written})}
            marks["cleaned"] = cell_hash(cell["source"])
            cell["metadata"] = cell.get("metadata", {}) | {"gpunb": marks}
    for output in outputs(notebook):
        if "text" in output:
            output["text"] = scrub(output["text"], words=True)
        for key in output.keys() & {"evalue", "traceback"}:
            output[key] = scrub_error(output[key], notebook)
        data = output.get("data", {})
        for mime_type in data.keys() - _UNTOUCHED:
            data[mime_type] = scrub(data[mime_type], words=mime_type == "text/plain")


def scrub_error(error: Any, notebook: Notebook) -> Any:
    """An error quotes the code, so a name that the code has as a word of its own stays."""
    return scrub(error, words=True, sparing=" ".join(map(scrub_code, code_of(notebook))))


def restore_code(notebook: Notebook) -> None:
    """Put this machine's paths and names into the cells that `anonymise` took some from."""
    for cell in filter(is_code, notebook["cells"]):
        cleaned, ran = joined(cell["source"]), hash_as_run(cell)
        if ran != cell_hash(cleaned):
            # The cell may also have had a ~ of its own. The hash tells, on the machine that ran it.
            homes = (r"(?<![\w.])~(?=/)", r"""(?<![\w.])~(?=[/"'\s]|$)""", "(?!)")
            forms = [re.sub(home, lambda _: str(Path.home()), restore(cleaned)) for home in homes]
            cell["source"] = next((form for form in forms if cell_hash(form) == ran), forms[0])
            del cell["metadata"]["gpunb"]


def hash_as_run(cell: dict[str, Any]) -> str:
    """The hash of its source before `anonymise`, unless it has been changed since."""
    present, marks = cell_hash(joined(cell["source"])), cell.get("metadata", {}).get("gpunb")
    is_cleaned = isinstance(marks, dict) and marks.get("cleaned") == present
    return str(marks.get("ran")) if is_cleaned else present


def shorten_output(notebook: Notebook) -> None:
    """If it is too large to be loaded again, leave out the middle of what its cells printed."""
    room = MOST_BYTES * 7 // 8  # The rest is for pictures.
    if _size_of(notebook) <= room:
        return
    for cell in notebook["cells"]:
        streams = [out for out in cell.get("outputs", ()) if out["output_type"] == "stream"]
        text = "".join(joined(stream["text"]) for stream in streams)
        if (excess := len(text) - 2 * _KEPT_CHARACTERS) > 0:
            note = f"\n[{excess:,} characters are left out, so that this notebook can be loaded.]\n"
            kept = streams[0] | {"text": text[:_KEPT_CHARACTERS] + note + text[-_KEPT_CHARACTERS:]}
            cell["outputs"] = [kept, *(o for o in cell["outputs"] if o["output_type"] != "stream")]
    if (size := _size_of(notebook)) > MOST_BYTES:
        raise InputError(
            f"The executed notebook has {byte_size(size)} of output, and a notebook may hold "
            f"{byte_size(MOST_BYTES)}. Display or record less."
        )


def _size_of(notebook: Notebook) -> int:
    """At least that of its file, where lines are indented by up to seven spaces."""
    return len(json.dumps(notebook, separators=(",\n" + " " * 7, ": ")))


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
