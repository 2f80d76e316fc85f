import json

import numpy as np
import pytest

import gpunb
from gpunb.app import summary
from gpunb.app.history import history_of_runs
from gpunb.app.report import write_report
from gpunb.record import format


@pytest.fixture
def commits(repository):
    return [repository.commit({}, f"number {number}") for number in range(12)]


@pytest.fixture
def measured(runs_folder, commits):
    """Stores three runs of a commit, in which <b>sort</b> takes `seconds`."""
    run = gpunb.start_run("suite", device="cpu")
    for name in ("<b>sort</b>", "sum"):
        run.add(name, gpunb.Measurement(np.ones(1), "wall", "cpu", "made up"))
    template, rng = run.finish(), np.random.default_rng(0)
    template.path.unlink()

    def store(commit, seconds, modified=False, device=None, **changes):
        for _ in range(3):
            record = json.loads(json.dumps(template.record))
            for entry, time in zip(record["results"], (seconds, 1), strict=True):
                entry["measurement"]["samples"] = [time * rng.normal(1, 0.001)] * 3
            date = 1 + commits.index(commit) if commit in commits else 99
            record["git"] = {"revision": commit, "committed": date, "modified": modified}
            record["device"] |= device or {}
            record["run_id"] = f"{len(list(runs_folder.iterdir())):04}"
            text = format.to_text(format.seal(record | changes))
            (runs_folder / f"{record['run_id']}.json").write_text(text)

    return store


def test_a_step_is_named_by_its_commits_in_any_order_of_measuring(
    invoke, commits, measured, runs_folder, repository, monkeypatch, tmp_path
):
    monkeypatch.chdir(repository.path)
    for place in (11, 0, 9, 3, 10, 1, 2, 8, 4, 7):  # 5 and 6 are not measured.
        measured(commits[place], 1.2 if place >= 6 else 1)
    measured(commits[2], 5, modified=True)
    repository.git("checkout", "--quiet", commits[3])
    measured(aside := repository.commit({}, "on a branch"), 9)
    repository.git("checkout", "--quiet", commits[4])  # as after measuring an old commit

    done = invoke("history", runs_folder, "--json")
    sort, total = json.loads(done.stdout)
    (step,) = sort["steps"]
    assert (done.exit_code, total["steps"], sort["warnings"]) == (1, [], [])
    assert (step["earliest"], step["commit"], step["conditions"]) == (commits[5], commits[7], {})
    assert step["interval"][0] < 1.2 < step["interval"][1]
    assert aside[:9] in done.stderr

    runs = gpunb.load_runs(runs_folder)
    page = write_report(runs, tmp_path / "report.md").read_text()
    assert f"at {commits[7][:9]}" in page
    assert "<b>" not in page
    heading, chart, *_ = summary.pages(runs)[0].outputs
    assert ("1 of 2 benchmarks changed" in heading, "<b>sort" in heading) == (True, False)
    assert chart["title"]["text"] == "suite: <b>sort</b>"

    monkeypatch.chdir(tmp_path)  # Without the repository, the commits' dates give the order.
    done = invoke("history", runs_folder, "--fail-on", "none")
    assert (done.exit_code, f"at {commits[7][:9]}" in done.output) == (0, True)


def test_a_step_that_came_with_a_driver_is_not_blamed_on_code(
    invoke, commits, measured, runs_folder
):
    for place, commit in enumerate(commits):
        measured(commit, 1 + 0.1 * (place > 5), device={"driver_version": f"{570 + (place > 5)}"})
    done = invoke("history", runs_folder)
    assert (done.exit_code, "driver (570 to 571)" in done.output) == (0, True)


def test_devices_and_parameters_are_never_pooled(commits, measured, runs_folder):
    for place, commit in enumerate(commits[:4]):
        measured(commit, 1 + place % 2, device={"name": "AB"[place % 2]}, parameters={"n": 1})
        measured(commit, 3, parameters={"n": 2})
    history = history_of_runs(gpunb.load_runs(runs_folder))
    names = [name for name in history if "sum" in name]
    assert names == ["suite n=1: sum, device=A", "suite n=1: sum, device=B", "suite n=2: sum"]
    assert history.to_frame().empty


def test_older_records_go_by_their_subjects_revision(commits, measured, runs_folder):
    for place, commit in enumerate(commits):
        subject = [{"name": "library", "source_hash": commit, "revision": commit}]
        measured(commit, 1 - 0.3 * (place >= 4), git=None, subject=subject)
    (step,) = history_of_runs(gpunb.load_runs(runs_folder)).to_frame().to_dict("records")
    assert (step["commit"], step["verdict"]) == (commits[4], "FAST")


def test_one_commit_has_no_history(invoke, commits, measured, runs_folder):
    measured(commits[0], 1)
    measured(commits[1], 1, status="failed")
    done = invoke("history", runs_folder)
    assert (done.exit_code, "3 runs (not complete)" in done.output) == (2, True)
    assert "History" not in write_report(gpunb.load_runs(runs_folder), "r.md").read_text()
