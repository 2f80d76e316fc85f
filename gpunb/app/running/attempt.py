"""One try at a case, on the machine that has the card."""

from dataclasses import replace
from pathlib import Path

from gpunb.app.running import cards
from gpunb.app.running.case import Attempt, Case, Place
from gpunb.app.running.digests import Digests, digests_of
from gpunb.app.running.execution import USES, Tick, execute
from gpunb.app.running.needs import needs_noted_in, needs_of, path_of
from gpunb.app.sharing import anonymise
from gpunb.errors import InputError
from gpunb.inputs.notebooks import Notebook, code_of
from gpunb.privacy import scrub
from gpunb.record.reading import Reader


def attempt(
    case: Case, place: Place, scratch: Path, gpu: str | None, tick: Tick, waiting: Tick
) -> Attempt:
    """`waiting` takes the place of `tick` while another run has the card."""
    with cards.holding(cards.card_for(case, gpu), bool(gpu), waiting) as env:
        before = digests_of(needs_of(case, place), case.variant, place)
        result = execute(case, place, scratch, env, tick)
    error = result.error or _record_error(result.notebook)
    anonymise(result.notebook)
    needs = {} if error else _needs_in_hindsight(case, place, before, scratch / USES)
    return replace(result, error=scrub(error, words=True), needs=scrub(needs))


def _record_error(notebook: Notebook) -> str | None:
    try:
        records = Reader().in_notebook(notebook, "the notebook")
    except InputError as error:
        return str(error)
    if any(record["status"] != "complete" for record in records):
        return "A check failed."
    if not records and any("start_run(" in source for source in code_of(notebook)):
        return "The notebook left no record. End it with run.finish()."
    return None


def _needs_in_hindsight(case: Case, place: Place, before: Digests, uses: Path) -> Digests:
    """A data file that changed meanwhile was an output, unless the case declared it an input."""
    noted = needs_noted_in(uses, place)
    files = {need for need in before if not need.startswith("package:")}
    after = digests_of(files | (noted - before.keys()), case.variant, place)
    declared = {path_of(need, place) for need in [*noted, *(f"file:{f}" for f in case.files)]}

    def is_output(need: str) -> bool:
        path = path_of(need, place)
        is_code = path.suffix == ".py" or f"package:{path.name}" in before
        return after[need] != before[need] and path not in declared and not is_code

    kept = {need: before[need] for need in before if need not in files or not is_output(need)}
    return {need: after[need] for need in noted - before.keys() if after[need]} | kept
