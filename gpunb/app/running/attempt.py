"""One try at a case, on the machine that has the card."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpunb.app.running import cards
from gpunb.app.running.case import Attempt, Case, Place
from gpunb.app.running.execution import USES, Chore, Tick, execute
from gpunb.app.running.hindsight import Watch
from gpunb.errors import InputError
from gpunb.inputs.notebooks import Notebook, code_of
from gpunb.privacy import scrub
from gpunb.record.reading import Reader


def attempt(
    case: Case,
    place: Place,
    scratch: Path,
    gpu: str | None,
    tick: Tick,
    waiting: Tick,
    unset: Sequence[str] = (),
    meanwhile: Chore = lambda: None,
) -> Attempt:
    """`waiting` takes the place of `tick` while another run has the card.

    `unset` names environment variables that the case is not to inherit.
    """
    with cards.holding(cards.card_for(case, gpu), bool(gpu), waiting) as env:
        watch = Watch(case, place)
        variables = dict.fromkeys(unset) | env
        result = execute(case, place, scratch, tick, variables, watch.source_hash(), meanwhile)
    error = result.error or _record_error(result.notebook)
    needs = {} if error else watch.needs(scratch / USES)
    return replace(result, error=scrub(error, words=True), needs=needs)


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
