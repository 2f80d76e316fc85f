import numpy as np
import pandas as pd
import pytest

import gpunb
from gpunb.app.summary.first_table import WITHOUT_RECORD, first_tables
from gpunb.record import Runs


def timed(name, seconds):
    run = gpunb.start_run(name, device="cpu")
    run.add("time", gpunb.Measurement(np.array([seconds]), "wall", "cpu", "x"), size=8)
    run.check("it is right", True)
    return run.finish().record


def test_each_experiment_of_the_reference_stands_beside_a_peer(project):
    runs = gpunb.load_runs(project / "data/reference", lean=True)
    tables = dict(first_tables(runs))
    assert list(tables) == ["GPU: NVIDIA H100 80GB HBM3", "GPU: NVIDIA H200"]
    rows = pd.concat(tables).drop_duplicates("experiment", keep="last").set_index("experiment")
    by_tools = ["planted_causes", "planted_times", "tune_quality"]
    assert rows.drop(by_tools)["result"].str.endswith("passed").all()
    assert (rows.loc[by_tools, "result"] == "1 run without checks").all()
    peers = {
        "boosting": "XGBoost",
        "comparison_quality": "",
        "interference": "compute/memory rule",
        "retrieval": "PyTorch",
        "retrieval_realtime": "PyTorch",
        "scheduling": "round-robin",
        "timer_accuracy": "Triton",
        "your_code": "base",
    }
    assert all(rows.loc[name, "against"].startswith(peer) for name, peer in peers.items())
    largest = runs.table("latency").query("n == 1_000_000").groupby("contender")["median"].last()
    assert rows.loc["retrieval", "figure"] == f"{largest['gpunb'] * 1e6:.0f} µs"


def test_failures_come_first_and_give_no_figure(runs_folder):
    failing = gpunb.start_run("mine", device="cpu")
    failing.add("time", gpunb.Measurement(np.array([9.0]), "wall", "cpu", "x"))
    passed = [timed("a", 1e-3), timed("mine", 2e-3)]
    with pytest.raises(AssertionError):
        failing.check("it is right", False)
    (failed,) = (r for r in gpunb.load_runs(runs_folder).records if r["status"] == "failed")
    problems = {
        f"mine-{failed['run_id']}.failed.ipynb": "a check",
        "boosting-small-20260101T000000-0123abcd.failed.ipynb": "the kernel died",
        "cut.json": "cut short",
    }
    (heading, lost), (_, table) = first_tables(Runs([*passed, failed], problems))
    assert heading == WITHOUT_RECORD
    assert lost.to_numpy().tolist() == [["boosting", "1 file FAILED"], ["", "1 file unreadable"]]
    assert table[["experiment", "result", "what", "figure"]].to_numpy().tolist() == [
        ["mine", "1 of 2 runs FAILED", "time, size=8", "2.00 ms"],
        ["a", "1 run passed", "time, size=8", "1.00 ms"],
    ]


def test_a_users_experiment_may_share_a_name_with_ours(project):
    for notebook in project.glob("notebooks/*.ipynb"):
        ((_, table),) = first_tables(Runs([timed(notebook.stem, 3e-6)]))
        assert table["figure"].item() == "3.00 µs"


def test_a_figure_from_elsewhere_says_so():
    run = gpunb.start_run("mine", device="cpu")
    run.add("time", gpunb.Measurement(np.array([1.0]), "wall", "published", "A100"))
    ((_, table),) = first_tables(Runs([run.finish().record]))
    assert table[["result", "what"]].to_numpy().tolist() == [
        ["1 run without checks", "time (published)"]
    ]


@pytest.mark.parametrize(
    ("name", "without", "figure"),
    [("interference", "pairs", "10 of 10"), ("scheduling", "starts", " of 14")],
)
def test_a_run_without_its_trial_still_has_a_figure(project, name, without, figure):
    (record,) = gpunb.load_runs(*project.glob(f"data/**/{name}.json.gz")).records
    results = [entry for entry in record["results"] if entry["name"] != without]
    ((_, table),) = first_tables(Runs([record | {"results": results}]))
    assert table["figure"].item().endswith(figure)


def test_a_case_that_fails_after_its_run_has_finished_has_not_passed():
    record = timed("mine", 1e-3)
    ((_, table),) = first_tables(Runs([record], {f"mine-{record['run_id']}.failed.ipynb": "1 / 0"}))
    assert table["result"].item() == "1 of 1 run FAILED"


def test_every_repeat_counts_towards_the_deadlines(project):
    (file,) = project.glob("data/reference/h100/retrieval_realtime-voice_demo-*")
    ((_, table),) = first_tables(Runs(gpunb.load_runs(file).records * 2))
    assert table["figure"].item().endswith("2 of 2 loops on time")


def test_a_headline_is_of_the_latest_code_alone(project):
    (before,) = gpunb.load_runs(*project.glob("data/reference/h200/retrieval-scale-*.gz")).records
    small = [entry for entry in before["results"] if entry["axes"].get("n") == 10_000]
    after = before | {"run_id": "9", "case_source": "edited", "results": small}
    ((_, table),) = first_tables(Runs([before, after]))
    assert table["what"].item() == "One search of 10,000 × 768"
