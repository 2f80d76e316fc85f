"""What is particular to a case that is a command: starting it, and making its notebook."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from gpunb.app.running.execution import supervisor
from gpunb.app.running.plan.case import Case, Place
from gpunb.app.running.plan.commands import PYTHON
from gpunb.errors import InputError
from gpunb.inputs.notebooks import Notebook
from gpunb.record.format import MIME_TYPE

_KEPT_BYTES = 2**20  # at each end of what it printed
_LAST_LINES = 30


def program_of(case: Case, place: Place) -> str:
    """Programs beside the case's Python come first, as if its environment had been activated."""
    name, variant = case.command[0], case.variant
    python = variant.python or sys.executable
    if name in (PYTHON, "python3"):
        return python
    folders = [str(Path(python).parent), (os.environ | variant.variables()).get("PATH", os.defpath)]
    path = str(place.current / name) if "/" in name else name
    if not (found := shutil.which(path, path=os.pathsep.join(folders))):
        raise InputError(f"{case.name}: there is no program {name!r}, or it is not executable.")
    is_ours = Path(found).parent == Path(sys.executable).parent != Path(python).parent
    if is_ours and sys.prefix != sys.base_prefix:  # All variants would measure the same packages.
        raise InputError(
            f"The variant {variant.name!r} has no {Path(name).name} of its own. Install it "
            f"there and give its bare name, or start the command with `{PYTHON} -m`."
        )
    return found


def prepare(case: Case, place: Place, scratch: Path, start: bytes) -> None:
    """Every Python that the command starts runs `start` first."""
    (hooks := scratch / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_bytes(start)
    env = case.variant.variables()
    search_path = filter(None, [str(hooks), (os.environ | env).get("PYTHONPATH")])
    env |= {"PYTHONPATH": os.pathsep.join(search_path), "PWD": str(place.current)}
    env["PYTHONUNBUFFERED"] = "1"  # A case that is killed keeps what it printed.
    if case.variant.hides_checkout:
        env["PYTHONSAFEPATH"] = "1"
    argv = [program_of(case, place), *case.command[1:]]
    (scratch / supervisor.COMMAND).write_text(json.dumps({"argv": argv, "env": env}))


def executed(case: Case, place: Place, scratch: Path, runs: Iterable[str]) -> Notebook:
    """Its cell holds what the command printed, and the record of each of its runs."""
    notebook = case.blank_notebook()
    outputs: list[dict] = [{"output_type": "stream", "name": "stdout", "text": printed(scratch)}]
    for run_id in runs:
        for file in (place.results / case.variant.name).glob(f"*-{run_id}.json"):
            data = {MIME_TYPE: file.read_text(), "text/plain": f"The record of run {run_id}."}
            outputs.append({"output_type": "display_data", "metadata": {}, "data": data})
    notebook["cells"][0].update(outputs=outputs, execution_count=1)
    return notebook


def printed(scratch: Path) -> str:
    with contextlib.suppress(FileNotFoundError), (scratch / supervisor.PRINTED).open("rb") as file:
        content = file.read(_KEPT_BYTES)
        if (excess := os.fstat(file.fileno()).st_size - 2 * _KEPT_BYTES) > 0:
            content += f"\n[{excess:,} bytes are left out.]\n".encode()
            file.seek(excess, os.SEEK_CUR)
        return (content + file.read()).decode(errors="replace")
    return ""


def last_lines(notebook: Notebook) -> list[str]:
    """Of what a command printed."""
    texts = (output.get("text", "") for output in notebook["cells"][0]["outputs"])
    return "".join(texts).strip().splitlines()[-_LAST_LINES:]
