"""The paced loop, its judge and its statistics."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import gpunb
from gpunb.device import resolve_device
from gpunb.experiments.retrieval.realtime import loop, present
from gpunb.experiments.retrieval.realtime.checking import judge, walk_is_right
from gpunb.experiments.retrieval.realtime.contenders import Arrays, Ours, installed_peers
from gpunb.experiments.retrieval.realtime.study import Study, ours_are_exact
from gpunb.experiments.retrieval.realtime.workload import LoopData, Workload, users_corpus


@pytest.fixture
def workload(project):
    """The notebook's defaults, made small, with any changes."""
    cells = json.loads((project / "notebooks/retrieval_realtime.ipynb").read_text())["cells"]
    defaults = {}
    exec("".join(next(cell for cell in cells if cell["id"] == "parameters")["source"]), defaults)
    small = {"sizes": [45], "dim": 65, "clusters": 3, "rate": 5000, "seconds": 0.02, "checked": 25}

    def make(is_small=True, **changes):
        return Workload.from_parameters(defaults | (small if is_small else {}) | changes)

    return make


def run_loop(workload, contender=Ours, device="cpu", paced_loop=loop.paced_loop):
    (n,) = workload.sizes
    data = LoopData(workload, n, resolve_device(device), users_corpus(workload))
    contender = contender(data)
    trace = loop.drive(contender, data, next(workload.points(n)), workload.seconds, paced_loop)
    return trace, judge(contender, data, trace.answers).iloc[0]


class FakeTime:
    """A microsecond passes at each look at the clock."""

    def __init__(self):
        self.now, self.sleeps = 0.0, []

    def perf_counter(self):
        self.now += 1e-6
        return self.now

    def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.now += seconds


@pytest.fixture
def fake_time(monkeypatch):
    fake = FakeTime()
    monkeypatch.setattr(loop, "time", fake)
    return fake


@pytest.mark.parametrize(
    "changes",
    [
        {"corpus": "clusters", "queries_per_frame": [1, 3], "inserts_per_frame": 2},
        {"corpus": "modalities", "inserts_per_frame": 0},
        {"corpus": "random", "k": 99},
        {"corpus": "episodes", "k": 15},
        {"corpus": "episodes", "k": 3, "scopes": ["episode"], "noise": [0.01, 0]},
        {"embeddings": "sample"},
    ],
)
def test_every_contender_gives_the_true_matches_as_memories_come_and_go(device, workload, changes):
    for contender in {Ours, Arrays, *installed_peers(resolve_device(device))}:
        trace, judged = run_loop(workload(**changes), contender, device)
        assert judged["checked"] == 25
        assert judged["recall"] == judged["exact"] == 1
        assert judged["oldest_weight"] <= 0.5
        assert trace.queries["gpu"].notna().all() == (device == "gpu" and contender is Ours)


class Forgetful(Ours):
    def insert(self, *_):
        pass


class Timeless(Ours):
    def search(self, query, now, episode):
        return self.index.search(query, k=10)


class Reversing(Ours):
    def ids_in(self, answer, *_):
        return answer.ids[::-1]


class Repeating(Ours):
    def ids_in(self, answer, *_):
        return answer.ids[[0] * 10]


@pytest.mark.parametrize(
    ("contender", "most_recall"),
    [(Forgetful, 0.5), (Timeless, 0.99), (Reversing, 1), (Repeating, 0.11)],
)
def test_the_judge_catches_wrong_answers(workload, contender, most_recall):
    _, judged = run_loop(workload(), contender)
    assert judged["exact"] < 0.5
    assert judged["recall"] <= most_recall


def test_the_judge_catches_a_short_walk(workload):
    data = LoopData(workload(sizes=[999]), 999, resolve_device("cpu"), None)
    assert [walk_is_right(Ours(data, hops=hops), data, 2) for hops in (1, 2, 3)] == [0, 1, 0]


def test_precision_goes_by_label(workload):
    tight, loose = (run_loop(workload(sizes=[99], noise=[s, s]))[1] for s in (0.01, 50))
    assert tight["precision"] == 1
    assert loose["precision"] == pytest.approx(1 / 3, abs=0.15)


def test_a_stall_shows_as_a_backlog_that_drains(workload, fake_time):
    class Stalling(Ours):
        def insert(self, id_, *rest):
            fake_time.now += 0.0055 * (id_ == 45 + 9)
            super().insert(id_, *rest)

    trace, judged = run_loop(workload(rate=1000, seconds=0.1), Stalling)
    lateness = trace.queries["lateness"] * 1000
    np.testing.assert_allclose(lateness[8:17], [0, 0, 4.5, 3.5, 2.5, 1.5, 0.5, 0, 0], atol=0.05)
    assert trace.queries["latency"].max() < 1e-5
    axes = next(workload().points(45))._asdict() | {"contender": "gpunb"}
    queries, answers = trace.queries.assign(**axes), pd.DataFrame([{**judged, **axes}])

    def verdict(budget, exact=1):
        row = present.verdicts(queries.assign(budget=budget), answers.assign(exact=exact)).iloc[0]
        assert row["worst_frame"] == pytest.approx(0.0055, abs=5e-5)
        return row["misses"], row["passed"]

    assert [verdict(0.001), verdict(0.004), verdict(1, 0.9)] == [(4, False), (1, True), (0, False)]


def loop_over(change):
    """The usual loop, over frames that `change` has been through."""

    def edited(contender, plan, log):
        frames = plan.frames()
        plan.frames = lambda: (change(*frame) for frame in frames)
        loop.paced_loop(contender, plan, log)

    return edited


def test_a_loop_that_skips_work_is_judged_by_what_it_did(workload):
    lazy = loop_over(lambda frame, queries, _: (frame, [] if frame % 2 else queries, []))
    trace, judged = run_loop(workload(), paced_loop=lazy)
    axes = next(workload().points(45))._asdict() | {"contender": "gpunb"}
    queries = trace.queries.assign(**axes, budget=10)
    verdict = present.verdicts(queries, pd.DataFrame([{**judged, **axes}])).iloc[0]
    assert verdict[["exact", "queries", "misses", "passed"]].tolist() == [1, 100, 50, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame, queries, new: (frame, queries, new if frame else []), "left out a memory"),
        (lambda frame, queries, new: (frame, [], new), "nothing to check"),
    ],
)
def test_a_loop_that_cannot_be_checked_is_refused(workload, change, message):
    with pytest.raises(ValueError, match=message):
        run_loop(workload(), paced_loop=loop_over(change))


@pytest.mark.parametrize(
    ("wait", "keepalive", "due", "sleeps"),
    [
        ("spin", False, 0.01, []),
        ("spin", True, 0.01, []),
        ("sleep", False, 0.01, [0.0098]),
        ("sleep", False, 0.0004, []),
        ("sleep", True, 0.0055, [0.002, 0.002, 0.0013]),
        ("sleep", True, -1, []),
    ],
)
def test_waiting_ends_on_time(fake_time, wait, keepalive, due, sleeps):
    loop.waiter(wait, keepalive, resolve_device("cpu"))(due)
    assert fake_time.now == pytest.approx(max(due, 0), abs=1e-5)
    assert fake_time.sleeps == pytest.approx(sleeps, abs=2e-5)


def test_a_rehearsal_repeats_the_last_query_before_the_frame_is_due(workload, fake_time):
    asked = []

    class Noting(Ours):
        def search(self, query, now, episode):
            asked.append((fake_time.now, query[0]))
            return super().search(query, now, episode)

    trace, _ = run_loop(workload(rate=100, seconds=0.03, waits=["rehearse"]), Noting)
    times, queries = np.transpose(asked[loop.WARM_UP_QUERIES :])
    np.testing.assert_allclose(times - times[0], [0, 0.0095, 0.01, 0.0195, 0.02], atol=2e-5)
    assert queries[0] == queries[1] != queries[2] == queries[3] != queries[4]
    assert trace.queries["lateness"].max() < 1e-5


@given(st.integers(1, 6000), st.sampled_from([90, 99, 99.9]))
def test_a_percentile_needs_five_samples_beyond_it(count, p):
    found = present.percentile(pd.Series(np.arange(count, dtype=float)), p)
    assert np.isnan(found) == (count < {90: 50, 99: 500, 99.9: 5000}[p])
    assert np.isnan(found) or (np.arange(count) > found).sum() >= 5


def test_a_study_fills_every_table_and_chart(device, workload):
    changes = {"corpus": "episodes", "scopes": ["all", "episode"], "back_to_back": 5, "checked": 3}
    changes |= {"sizes": [30, 50, 10**10], "keepalive": [False, True], "seconds": 0.002}
    study = Study(workload(graphs=["full", "no graph"], **changes), device)
    run = gpunb.start_run("retrieval_realtime", parameters={}, device=device)
    study.pace(run)
    study.race(run)
    runs = gpunb.load_runs(run.finish().path)
    queries, answers = runs.table("queries"), runs.table("answers")
    assert study.sizes == [30, 50]
    assert ours_are_exact(answers)
    assert ours_are_exact(runs.table("raced_answers"))
    neighbours = answers[answers["contender"] == "gpunb"].groupby("graph")["neighbours"].max()
    assert neighbours["no graph"] == 0 < neighbours["full"]
    deadlines, speeds = (table for _, table in present.summary_tables(runs))
    assert (deadlines["contender"] == "gpunb").sum() == 16
    assert speeds["operation"].nunique() == 5
    assert len([chart.to_dict() for chart in present.summary_charts(runs)]) == 6
    assert len(present.growth_table(runs.table("memory"))) == 16
    assert present.timing_table(queries)["p99"].isna().all()
    assert "of 16 loops" in present.reading(queries, answers)


def test_every_preset_is_a_workload(project, workload):
    presets = sorted((project / "parameters/retrieval_realtime").glob("*.yaml"))
    made = {path.stem: workload(False, **yaml.safe_load(path.read_text())) for path in presets}
    plan = yaml.safe_load((project / "parameters/realtime.yaml").read_text())
    assert {case["preset"] for case in plan["cases"]} == made.keys() - {"small"}
    assert len(list(made["ablation"].points(2000))) == 7
    assert made["large"].budget(500_000) == 0.02


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"waits": ["slep"]}, "Did you mean 'sleep'"),
        ({"budgets": [1, 2]}, "budgets must list 1 values, not 2"),
        ({"sizes": []}, "one or more"),
        ({"scopes": ["episode"]}, 'needs corpus="episodes"'),
        ({"keepalive": ["on"]}, "true or false"),
        ({"rate": 0}, "rate must be"),
        ({"seconds": 1e5}, "may make 1,000,000 queries"),
        ({"modality_shares": [0, 0, 0]}, "all 0"),
    ],
)
def test_a_bad_workload_is_refused(workload, changes, message):
    with pytest.raises(ValueError, match=message):
        workload(**changes)


def test_peers_that_fail_are_skipped_and_leave_no_rows(workload, stand_in, capsys):
    stand_in("torch", "def from_dlpack(array): raise RuntimeError('no kernel image')")
    stand_in("faiss", "")  # It fails at its first search.
    study = Study(workload(back_to_back=5), "cpu")
    run = gpunb.start_run("retrieval_realtime", parameters={}, device="cpu")
    study.pace(run)
    study.race(run)
    for name in ("queries", "memory", "answers", "back_to_back", "raced_answers"):
        assert set(run.table(name)["contender"]) == {"gpunb"}
    notes = capsys.readouterr().out
    assert "PyTorch is skipped, as it cannot run here: RuntimeError: no kernel image" in notes
    assert "FAISS, folded weights is skipped" in notes
