"""The summary of every kind of run that the two notebooks can make."""

import copy
import functools
import json

import pytest

import gpunb
from gpunb.experiments.retrieval import present, realtime
from gpunb.inputs.notebooks import code_of
from gpunb.record import Runs

SMALL = {
    "retrieval": {"sizes": [30, 60], "dim": 8, "n_queries": 2, "rounds": 1},
    "retrieval_realtime": {"sizes": [30], "dim": 8, "rate": 2000.0, "seconds": 0.002, "checked": 2},
}


@pytest.fixture
def record_of(project, monkeypatch):
    """Runs a notebook's cells in this process, which is far quicker than in a kernel."""
    start_run = gpunb.start_run
    monkeypatch.setattr(gpunb.charts, "show", lambda *_: None)

    def run(name, **changes):
        notebook = json.loads((project / f"notebooks/{name}.ipynb").read_text())
        _, defaults, *cells, _ = code_of(notebook)
        names = {}
        exec(defaults, {}, names)
        names |= SMALL[name] | {"device": "cpu"} | changes
        monkeypatch.setattr(gpunb, "start_run", functools.partial(start_run, parameters={**names}))
        for cell in cells:
            exec(cell, names)
        return gpunb.load_runs(names["run"].finish().path).records[0]

    return run


def shown(presentation, *records):
    """The headline, and how many charts and tables there are."""
    runs = Runs(list(records))
    assert all(set(presentation.results) <= set(Runs([each]).names()) for each in records)
    charts = [chart.to_dict(validate=False) for chart in presentation.charts(runs)]
    tables = list(presentation.tables(runs)) if presentation.tables else []
    return presentation.headline(runs), len(charts), len(tables)


def test_retrieval_runs_alone_and_mixed(record_of):
    changes = [
        {"sizes": [30, 60, 10**9]},
        {"peers": False, "hops": 0},
        {"sizes": [1], "k": 99, "n_queries": 1, "decay_per_second": 0.0},
        {"embeddings": "sample", "sizes": []},
    ]
    records = [record_of("retrieval", **each) for each in changes]
    for record in records:
        headline, charts, _ = shown(present.PRESENTATION, record)
        assert bool(headline.against) == record["parameters"]["peers"]
        assert charts == 3
    headline, charts, _ = shown(present.PRESENTATION, *records)
    assert (headline.what, charts) == ("One search of 1,200 × 384", 12)


def test_a_retrieval_run_that_skipped_or_repeated_the_latency_cell(record_of):
    whole = record_of("retrieval")
    latency = [entry for entry in whole["results"] if entry["name"] == "latency"]
    skipped = whole | {"results": [entry for entry in whole["results"] if entry not in latency]}
    repeated = whole | {"results": whole["results"] + copy.deepcopy(latency)}
    expected = shown(present.PRESENTATION, whole)
    assert shown(present.PRESENTATION, skipped) == (None, 0, 0)
    assert shown(present.PRESENTATION, whole, skipped) == expected
    assert shown(present.PRESENTATION, repeated) == expected


def test_realtime_runs_alone_and_mixed(record_of):
    episodes = {"corpus": "episodes", "scopes": ["episode"], "sizes": [20, 30], "back_to_back": 1}
    cases = [
        ({"peer_seconds": 0.0, "inserts_per_frame": 0, "seconds": 0.001, "rate": 1.0}, 2, 1),
        ({"graphs": ["no graph", "full"], "hops": [0, 1], "sizes": [1]}, 3, 1),
        ({"waits": ["rehearse"], "keepalive": [False, True], "embeddings": "sample"}, 3, 1),
        (episodes | {"peer_seconds": 0.0}, 4, 2),
    ]
    presentation, records = realtime.present.PRESENTATION, []
    for changes, *counts in cases:
        records.append(record_of("retrieval_realtime", **changes))
        headline, *found = shown(presentation, records[-1])
        assert bool(headline.against) == ("peer_seconds" not in changes)
        assert found == counts
    headline, *found = shown(presentation, *records)
    assert headline.figure.endswith("of 8 loops on time")
    assert found == [12, 2]
