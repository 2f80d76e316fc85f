"""One figure for each experiment, beside its strongest peer in the same run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from gpunb.display import counted, quantity
from gpunb.experiments.comparison_quality import scores
from gpunb.experiments.interference.study import scoring
from gpunb.experiments.interference.study import summary as interference_summary
from gpunb.experiments.retrieval.realtime import tables as realtime_tables
from gpunb.experiments.scheduling.study import summary as scheduling_summary
from gpunb.experiments.scheduling.study import trial
from gpunb.experiments.timer_accuracy.reading import spin_errors
from gpunb.record import Runs
from gpunb.record.format import Record

OURS = "gpunb"  # as records name it
_MOST_JUDGED = 50  # real-time runs


class Headline(NamedTuple):
    what: str
    figure: str = ""
    against: str = ""
    source: str = ""


def plain(runs: Runs) -> Headline:
    """The last comparison, or else the last measurement."""
    for kind in ("comparison", "measurement"):
        for record in reversed(runs.records):
            if entries := [entry for entry in record["results"] if entry["kind"] == kind]:
                entry = entries[-1]
                row = Runs([record | {"results": [entry]}]).table(entry["name"]).iloc[0]
                axes = (f"{name}={value}" for name, value in entry["axes"].items())
                what, figure = ", ".join([entry["name"], *axes]), quantity(row["median"], "s")
                if kind == "measurement":
                    return Headline(what, figure, "", row["source"])
                against = _time_beside("base", row["base_median"], row["median"])
                return Headline(what, f"{figure}, {row['verdict']}", against, row["source"])
    return Headline("" if runs.names() else "nothing was measured on this device")


def retrieval(runs: Runs) -> Headline:
    latency = _largest(runs, "latency")
    return _search(latency, latency.set_index("contender")["median"], "One search")


def realtime(runs: Runs) -> Headline:
    queries = _largest(runs, "queries")
    first_loops = queries.merge(queries.drop_duplicates("contender")[realtime_tables.LOOP])
    medians = first_loops.groupby("contender", sort=False)["latency"].median()
    headline = _search(queries, medians, f"At {queries['rate'].iloc[0]:g} Hz, one search")
    loops = pd.concat(
        realtime_tables.verdicts(*map(Runs([record]).table, ("queries", "answers")))
        for record in runs.records[-_MOST_JUDGED:]
    )
    passed = loops.loc[loops["contender"] == OURS, "passed"]
    which = f" in the last {_MOST_JUDGED} runs" if len(runs) > _MOST_JUDGED else ""
    on_time = f"{passed.sum()} of {counted(len(passed), 'loop')} on time{which}"
    return headline._replace(figure=f"{headline.figure}; {on_time}")


def boosting(runs: Runs) -> Headline:
    """The peer is another library if one ran, and otherwise our own fit without a sketch."""
    fits = _best(runs, "fits", _has_peer_and_outputs)
    fits = fits.assign(time=fits["fit_seconds"] / fits["executed"]).sort_values("time")
    ours = fits[fits["library"] == OURS]
    chosen = ours.iloc[int((ours["sketch"] == "proj").argmax())]
    alike = fits[(fits["library"] != OURS) & (fits["sketch"] == chosen["sketch"])]
    peers = alike.set_index("library")["time"]
    if peers.empty and chosen["sketch"] != "full":
        peers = ours.loc[ours["sketch"] == "full", "time"].rename(lambda _: "no sketch")
    what = f"One tree for {counted(chosen['outputs'], 'output')}, sketch={chosen['sketch']}"
    return _timed(what, chosen["time"], peers, chosen["source"])


def timer_accuracy(runs: Runs) -> Headline:
    spins = _best(runs, "spins")
    errors = spin_errors(spins)
    timers = errors["timer"].mask(errors["timer"].str.startswith(OURS), OURS)  # in any mode
    worst = errors["error"].abs().groupby(timers).max()
    return _scored("Largest error on a known duration", spins, worst, OURS, "{:.2f} µs".format)


def comparison_quality(runs: Runs) -> Headline:
    """The strongest peer has the most detections left once its false alarms are taken off."""
    if "trials" in runs.names():
        table = _best(runs, "trials")
        unchanged = scores.on_unchanged(table[table["part"] == "self"])
        changed = scores.on_changed(table[table["part"] == "dose"])
    else:
        table, changed = _best(runs, "unchanged"), _best(runs, "changed")
        most = table["runs"].max()
        unchanged = table[table["runs"] == most]
        changed = changed[(changed["runs"] == most) & (changed["change"] == "whole")]
    size = changed["size"].min()
    alarms = unchanged.set_index("rule")["false_alarms"]
    found = changed[changed["size"] == size].set_index("rule")["detection"]
    peer = (found - alarms).drop(OURS).idxmax()
    figure, against = (f"{found[rule]:.0%} and {alarms[rule]:.1%}" for rule in (OURS, peer))
    what = f"Changes of {size:.0%} found, and false alarms"
    return Headline(what, figure, f"{peer}: {against}", table["source"].iloc[0])


def interference(runs: Runs) -> Headline:
    if "pairs" not in runs.names():
        (_, findings), *_ = interference_summary.summary_tables(runs)
        shown = f"{(findings['shown'] == 'yes').sum()} of {len(findings)}"
        return Headline("Experiments that showed their effect", shown)
    pairs = _best(runs, "pairs")
    errors = scoring.errors(scoring.predictions(_best(runs, "profiles"), pairs))
    errors = errors[errors["kind"] == errors["kind"].iloc[0]]
    what = f"Median error of the predicted slowdowns of {counted(errors['pairs'].iloc[0], 'pair')}"
    by_method = errors.set_index("method")["median_error"]
    return _scored(what, pairs, by_method, scoring.OURS, "{:.1%}".format)


def scheduling(runs: Runs) -> Headline:
    if runs.names() == ["simulated"]:
        return Headline("Your scenario, without a trace", source="simulated")
    if "starts" not in runs.names():
        (_, tests), *_ = scheduling_summary.summary_tables(runs)
        return Headline("Tests predicted", f"{tests['predicted'].sum()} of {len(tests)}")
    starts = _best(runs, "starts")
    shares = trial.scores(starts).set_index("method")["waiting_starts"].drop(trial.RERUN)
    what = f"Starts of waiting kernels predicted in {starts['scenario'].nunique():,} scenarios"
    return _scored(what, starts, -shares, trial.OURS, lambda share: f"{-share:.1%}")


def _best(runs: Runs, name: str, merit: Callable[[Record], Any] = lambda _: 0) -> pd.DataFrame:
    """That table of one run: the one with most merit, and of those the last."""
    having = [record for record in reversed(runs.records) if _entries(record, name)]
    return Runs([max(having, key=merit)]).table(name)


def _largest(runs: Runs, name: str) -> pd.DataFrame:
    table = _best(runs, name, lambda r: max(entry["axes"]["n"] for entry in _entries(r, name)))
    return table[table["n"] == table["n"].max()]


def _has_peer_and_outputs(record: Record) -> tuple[bool, int]:
    entries = _entries(record, "fits")
    columns = [{column["name"]: column["values"] for column in e["columns"]} for e in entries]
    has_peer = any(library != OURS for each in columns for library in each["library"])
    return has_peer, max(max(each["outputs"]) for each in columns)


def _entries(record: Record, name: str) -> list[dict[str, Any]]:
    return [entry for entry in record["results"] if entry["name"] == name]


def _search(table: pd.DataFrame, medians: pd.Series, what: str) -> Headline:
    first, peers = table.iloc[0], medians[~medians.index.str.startswith(OURS)]
    what = f"{what} of {first['n']:,} × {first['dim']:,}"
    return _timed(what, medians[OURS], peers, first["source"])


def _timed(what: str, seconds: float, peers: pd.Series, source: str) -> Headline:
    against = _time_beside(peers.idxmin(), peers.min(), seconds) if len(peers) else ""
    return Headline(what, quantity(seconds, "s"), against, source)


def _time_beside(name: str, seconds: float, ours: float) -> str:
    ratio = f" ({seconds / ours:#.3g}×)".replace(".×", "×") if ours else ""
    return f"{name}: {quantity(seconds, 's')}{ratio}"


def _scored(
    what: str, table: pd.DataFrame, costs: pd.Series, ours: str, show: Callable[[float], str]
) -> Headline:
    peers = costs.drop(ours)
    against = f"{peers.idxmin()}: {show(peers.min())}" if len(peers) else ""
    return Headline(what, show(costs[ours]), against, table["source"].iloc[0])
