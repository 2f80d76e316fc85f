"""The live trials of an earlier run on a real GPU, for machines that have none."""

import pandas as pd

from gpunb.display import markdown_text
from gpunb.files import bundled
from gpunb.record import load_runs

_RECORD = "data/reference/h100/comparison_quality.json.gz"


def recorded_trials() -> tuple[pd.DataFrame, str]:
    """The trials, and a banner in Markdown that says where they came from."""
    runs = load_runs(bundled(_RECORD))
    (record,) = runs.records
    origin = f"{record['device']['name']} on {record['started'][:10]}, run {record['run_id']}"
    banner = f"> **Recorded on {markdown_text(origin)}.** These were not measured here."
    return runs.table("trials").assign(source="recorded"), banner
