"""Statistics and verdicts, worked out from the stored samples of one run."""

import numpy as np
import pandas as pd

from gpunb.experiments.retrieval.benchmark import OURS
from gpunb.experiments.retrieval.realtime.workload import Point

LOOP = [*Point._fields, "contender"]
MOST_MISSES = 0.01
PERCENTILES = (50, 90, 99, 99.9)

_LEAST_BEYOND = 5
_MEASURES = {"gpu": "GPU", "latency": "wall", "lateness": "lateness", "insert": "insertions"}
_QUALITY = {
    "recall": "recall",
    "precision": "precision",
    "hit": "text and audio found",
    "neighbours": "neighbours",
    "all_modalities": "every modality reached",
    "oldest_weight": "oldest weight",
}


def percentile(samples: pd.Series, p: float) -> float:
    """NaN unless five samples lie beyond it. A median needs only one sample."""
    values = samples.dropna()
    is_supported = round(len(values) * (100 - p), 6) >= 100 * _LEAST_BEYOND
    return float(np.percentile(values, p)) if is_supported or (p == 50 and len(values)) else np.nan


def ours_are_exact(answers: pd.DataFrame) -> bool:
    return bool((answers.loc[answers["contender"] == OURS, "exact"] == 1).all())


def footprint_table(footprints: pd.DataFrame) -> pd.DataFrame:
    parts = footprints.set_index(["n", "fits"]) / 2**20
    return parts.assign(total=parts.sum(axis=1)).round(1).reset_index("fits")


def verdicts(queries: pd.DataFrame, answers: pd.DataFrame) -> pd.DataFrame:
    """A row for each loop, in seconds. A query misses if its frame's lateness puts it over too."""
    missed = queries.assign(missed=queries["lateness"] + queries["latency"] > queries["budget"])
    table = missed.groupby(LOOP, sort=False).agg(
        budget=("budget", "first"),
        queries=("latency", "size"),
        p50=("latency", "median"),
        p99=("latency", lambda latency: percentile(latency, 99)),
        misses=("missed", "sum"),
    )
    table["worst_frame"] = _frame_times(queries, LOOP).groupby(LOOP).max()
    table = table.join(answers.set_index(LOOP)["exact"])
    table["passed"] = (table["misses"] <= MOST_MISSES * table["queries"]) & (table["exact"] == 1)
    return table.reset_index()


def verdict_table(queries: pd.DataFrame, answers: pd.DataFrame) -> pd.DataFrame:
    table = verdicts(queries, answers)
    shown = table[_varying(table)].assign(
        **{f"{name} (µs)": _microseconds(table[name]) for name in ("budget", "p50", "p99")},
        queries=table["queries"],
        misses=table["misses"],
        **{"worst frame (µs)": _microseconds(table["worst_frame"])},
        exact=table["exact"].round(3),
        verdict=np.where(table["passed"], "PASS", "FAIL"),
    )
    return shown.reset_index(drop=True)


def quality_table(answers: pd.DataFrame) -> pd.DataFrame:
    measured = answers[list(_QUALITY)].dropna(axis=1, how="all").round(3).rename(columns=_QUALITY)
    return answers[_varying(answers)].join(measured)


def timing_table(queries: pd.DataFrame) -> pd.DataFrame:
    """Microseconds. Jitter is the standard deviation."""
    rows, keys = [], _varying(queries)
    for key, loop in queries.groupby(keys, sort=False):
        samples = {name: loop[column].dropna() for column, name in _MEASURES.items()}
        samples["lateness"] = loop.groupby("frame")["lateness"].first()
        samples["frame"] = _frame_times(loop, [])
        for name, values in samples.items():
            if len(values):
                found = [percentile(values, p) for p in PERCENTILES]
                rows.append((*key, name, *found, values.max(), values.std()))
    columns = [*keys, "time (µs)", *(f"p{p:g}" for p in PERCENTILES), "max", "jitter"]
    return _microseconds(pd.DataFrame(rows, columns=columns).set_index([*keys, "time (µs)"]))


def growth_table(memory: pd.DataFrame) -> pd.DataFrame:
    """Over the second half of each loop, by when every buffer has been touched, and over it all."""
    ours = memory[memory["contender"] == OURS]
    places = {"host_bytes": "host", "gpu_bytes": "GPU"}
    used = [column for column in places if ours[column].any()]
    loops = ours.groupby(_varying(ours), sort=False)[used]
    whole, half = (
        loops.agg(lambda sizes, share=share: sizes.iloc[-1] - sizes.iloc[int(len(sizes) * share)])
        for share in (0, 0.5)
    )
    parts = {"growth (KiB)": whole, "in the second half": half}
    return pd.concat(parts, axis=1).rename(columns=places) // 1024


def speed_table(back_to_back: pd.DataFrame) -> pd.DataFrame:
    medians = back_to_back.pivot_table("median", ["operation", "n"], "contender", sort=False)
    table = _microseconds(medians).add_suffix(" p50 (µs)")
    for peer in medians.columns.drop(OURS):
        table[f"{peer} ÷ {OURS}"] = (medians[peer] / medians[OURS]).round(2)
    return table.sort_index().rename_axis(columns=None)


def _frame_times(queries: pd.DataFrame, keys: list[str]) -> pd.Series:
    """From when each frame was due until its queries and insertions were done."""
    frames = queries.groupby([*keys, "frame"])
    return frames["lateness"].first() + frames["latency"].sum() + frames["insert"].sum()


def _varying(table: pd.DataFrame) -> list[str]:
    """The columns that tell its loops apart. Peers have no graph, which is no news."""
    ours = table[table["contender"] == OURS]
    return [name for name in LOOP if name in ("n", "contender") or ours[name].nunique() > 1]


def _microseconds(seconds: pd.DataFrame) -> pd.DataFrame:
    return (seconds * 1e6).round(1)
