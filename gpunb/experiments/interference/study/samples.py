"""The table `samples`, and the slowdowns and makespans that follow from it."""

import numpy as np
import pandas as pd

from gpunb.experiments.interference.ratios import mean_ratio
from gpunb.experiments.interference.study.premises import COVERED, QUEUED

ALONE = ("a alone", "b alone")
SEQUENTIAL = "sequential"
A_FIRST, B_FIRST = ORDERS = ("a first", "b first")
MODES = (*ALONE, SEQUENTIAL, *ORDERS)
SKIPPED = "skipped"

TABLES = ("samples", "launches", "gauges")
COLUMNS = ["point", "premise", "repeat", "mode", "a_start", "a_end", "b_start", "b_end"]
COLUMNS += ["a_sms", "b_sms", "common_sms", "rejected"]
LAUNCH_COLUMNS = ["point", "job", "kernel", "blocks", "threads", "array_bytes", "hospitable"]
LAUNCH_COLUMNS += ["rounds", "bytes"]


def summarise(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each point and launch order of one experiment. Rejected samples only count."""
    rows = []
    for point, own in samples.groupby("point", sort=False):
        times = _times(own[own["rejected"] == ""])
        solo = {job: times[mode][job] for job, mode in zip("ab", ALONE, strict=True)}
        sequential = times[SEQUENTIAL]["makespan"]
        for order in ORDERS:
            row = {"point": point, "order": order}
            ratios = {job: times[order][job] / solo[job] for job in "ab"}
            if (own["premise"] == COVERED).all():
                # The aggressor outlasts the products, and loses time only while they run.
                shared, lost = times[order]["a"], times[order]["b"] - solo["b"]
                worked = shared - lost
                ratios["b"] = shared / worked.where(worked > 0)
            for job in "ab":
                names = (f"{job}_slowdown", f"{job}_low", f"{job}_high")
                row |= dict(zip(names, mean_ratio(ratios[job]), strict=True))
            together = times[order]["makespan"]
            row |= {f"{job}_alone": solo[job].median() for job in "ab"}
            row |= {"sequential": sequential.median(), "makespan": together.median()}
            row["speed_up"] = mean_ratio(sequential / together)[0]
            row["accepted"] = len(together)
            row["rejected"] = int((own["mode"] == order).sum()) - len(together)
            rows.append(row)
    return pd.DataFrame(rows)


def with_slowdowns(launches: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """A table with a point and a job in each row, and now its slowdown over both orders."""
    means = summarise(samples).groupby("point")[["a_slowdown", "b_slowdown"]].mean()
    keys = zip(launches["point"], launches["job"], strict=True)
    return launches.assign(slowdown=[means.at[point, f"{job}_slowdown"] for point, job in keys])


def agreement(samples: pd.DataFrame) -> pd.DataFrame:
    """For each experiment that several runs did, how far their slowdowns lie apart."""
    rows = []
    for study, own in samples.groupby("study", sort=False):
        runs = pd.concat(summarise(run) for _, run in own.groupby("run_id"))
        slowdowns = runs.melt(["point", "order"], ["a_slowdown", "b_slowdown"]).dropna()
        each = slowdowns.groupby(["point", "order", "variable"])["value"]
        gaps = (each.max() / each.min() - 1)[each.size() > 1]
        if len(gaps):
            rows.append((study, own["run_id"].nunique(), len(gaps), gaps.median(), gaps.max()))
    return pd.DataFrame(rows, columns=["study", "runs", "slowdowns", "median_gap", "largest_gap"])


def _times(accepted: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """By mode, each indexed by repeat, so that ratios pair samples taken moments apart."""
    table = accepted.set_index([key for key in ("run_id", "repeat") if key in accepted])
    # A kernel that waits for room is slowed by the wait.
    waits = (table["premise"] == QUEUED) & table["mode"].isin(ORDERS)
    times = {job: table[f"{job}_end"] - table[f"{job}_start"].mask(waits, 0) for job in "ab"}
    both = pd.DataFrame(times | {"makespan": np.fmax(table["a_end"], table["b_end"])}, dtype=float)
    return {mode: both[table["mode"] == mode] for mode in MODES}
