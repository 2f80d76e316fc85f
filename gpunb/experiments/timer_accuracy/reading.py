"""How far each timer's readings lie from the reference, in microseconds."""

import pandas as pd

from gpunb.display import markdown_text

OURS = "gpunb"
TOLERANCE = 1.5  # µs
RELATIVE_TOLERANCE = 0.02


def spin_errors(spins: pd.DataFrame) -> pd.DataFrame:
    medians = spins.groupby(["timer", "duration"], sort=False)["median"].median().reset_index()
    true, read = medians["duration"] * 1e6, medians["median"] * 1e6
    columns = {"timer": medians["timer"], "true": true, "read": read, "error": read - true}
    return pd.DataFrame(columns).round(2)


def cupti_errors(readings: pd.DataFrame) -> pd.DataFrame:
    table = readings.pivot_table("median", ["work", "mode"], "timer", "median", sort=False) * 1e6
    table["error"] = table[OURS] - table["CUPTI"]
    table["allowed"] = (table["CUPTI"] * RELATIVE_TOLERANCE).clip(lower=TOLERANCE)
    return table.round(2).rename_axis(columns=None).reset_index()


def reading(spins: pd.DataFrame, readings: pd.DataFrame | None) -> str:
    worst = spin_errors(spins).groupby("timer", sort=False)["error"].agg(lambda e: e.abs().max())
    lines = [f"On {markdown_text(spins['device'].iloc[0])}, the largest error on a spin was:", ""]
    for timer, error in worst.items():
        verdict = "within" if error <= TOLERANCE else "outside"
        lines.append(f"- {timer}: **{error:.2f} µs**, {verdict} {TOLERANCE} µs")
    if readings is None:
        return "\n".join([*lines, "", "CUPTI was not consulted: it needs a GPU and PyTorch."])
    errors = cupti_errors(readings)
    agreed = (errors["error"].abs() <= errors["allowed"]).sum()
    closing = (
        f"`measure` agreed with CUPTI, to {TOLERANCE} µs or {RELATIVE_TOLERANCE:.0%}, in "
        f"**{agreed} of {len(errors)}** cases."
    )
    return "\n".join([*lines, "", closing])
