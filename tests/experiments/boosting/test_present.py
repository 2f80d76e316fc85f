import pytest
import yaml

import gpunb
from gpunb.app.comparing import compare_runs
from gpunb.app.report import write_report
from gpunb.experiments.boosting import present
from gpunb.experiments.boosting.settings import CAPPED, CONVERGED
from gpunb.experiments.boosting.study.contenders import ENGINE, sketches_in
from gpunb.experiments.boosting.study.trial import run_trial
from gpunb.experiments.boosting.study.workload import load_workload

OPTIONS = {"sketch_outputs": 2, "n_estimators": 3, "device": "cpu"}
# What the notebook's parameters can change: the data, the folds, the sketches and the trees.
KINDS_OF_RUN = {
    "classes": ({"dataset": "digits"}, "proj", {}),
    "no validation": ({"folds": 0}, "proj", {}),
    "no sketch": ({}, "full", {}),
    "no projection": ({}, "topk, full", {}),
    "every sketch": ({}, "all", {}),
    "one output": ({"synthetic_shape": (60, 3, 1)}, "proj", {}),
    "one tree": ({"fold": 1}, "rand", {"n_estimators": 1}),
    "converged": ({}, "proj", {"learning_rate": 0, "early_stopping_rounds": 1}),
}


@pytest.fixture(scope="module")
def trials_by_kind():
    def run(data, sketches, options):
        workload = load_workload(**{"dataset": "synthetic", "synthetic_shape": (60, 3, 4)} | data)
        methods = [OPTIONS | options | {"sketch": name} for name in sketches_in(sketches)]
        return [run_trial(ENGINE, workload, each, warmup_trees=0) for each in methods]

    return {kind: run(*arguments) for kind, arguments in KINDS_OF_RUN.items()}


def assert_is_presented(runs):
    shown = present.PRESENTATION
    assert shown.headline(runs).what.startswith("One tree for")
    assert min(len(table) for _, table in shown.tables(runs)) > 0
    specifications = [gpunb.charts.specification(chart) for chart in shown.charts(runs)]
    assert specifications
    assert all(all(each["datasets"].values()) for each in specifications)


@pytest.mark.parametrize("has_peer", [False, True])
@pytest.mark.parametrize("kind", KINDS_OF_RUN)
def test_every_kind_of_run_is_presented(kind, has_peer, trials_by_kind, altered, record):
    trials = trials_by_kind[kind]
    peers = [altered(trials[0], {"library": "peer"})] * has_peer
    assert_is_presented(gpunb.load_runs(record(*trials, *peers)))


def test_runs_of_every_kind_are_presented_together(trials_by_kind, record, runs_folder):
    for kind, trials in trials_by_kind.items():
        data, _, options = KINDS_OF_RUN[kind]
        parameters = {name: value for name, value in data.items() if name != "synthetic_shape"}
        record(*trials, parameters=parameters | options)
    assert_is_presented(gpunb.load_runs(runs_folder))


def test_the_headline_prefers_a_peer_and_then_our_fit_without_a_sketch(trial, altered, record):
    ours = altered(trial, fit_seconds=3.0)
    full = altered(trial, {"sketch": "full"}, fit_seconds=6.0)
    peer = altered(trial, {"library": "peer"}, fit_seconds=30.0)
    runs = [gpunb.load_runs(record(ours, *others)) for others in ([], [full], [full, peer])]
    assert [present.headline(each).against for each in runs] == [
        "",
        "no sketch: 2.00 s (2.00×)",
        "peer: 10.0 s (10.0×)",
    ]


def test_folds_are_summarised_and_capped_fits_kept_apart(
    trial, runs_folder, tmp_path, altered, record
):
    for fold, loss, size in ((0, 0.1, 2**20), (1, 0.2, 2**30), (1, 0.2, 2**20), (2, 0.6, 2**20)):
        done = altered(trial, {"fold": fold}, test_loss=loss, gpu_bytes=size, status=CONVERGED)
        record(done, parameters=present.PAPER_PARAMETERS | {"fold": fold})
    record(altered(trial, test_loss=0.9), parameters=present.PAPER_PARAMETERS | {"fold": 0})
    record(trial, parameters={"max_depth": 1})
    runs = gpunb.load_runs(runs_folder)
    table = max((table for _, table in present.summary_tables(runs)), key=len)
    assert table[["status", "folds", "test loss", "most GPU memory"]].values.tolist() == [
        [CAPPED, 1, "0.900000", ""],
        [CONVERGED, 3, "0.300000 ± 0.264575", "1.0 GiB"],
    ]
    drawn = [gpunb.charts.specification(chart) for chart in present.summary_charts(runs)]
    with_paper = [spec["title"]["text"] for spec in drawn if "published" in str(spec)]
    assert with_paper == ["Loss against time, converged"]
    assert "0.300000 ± 0.264575" in write_report(runs, tmp_path / "report.md").read_text()


def test_a_peer_is_paired_with_our_fit_of_the_same_length(trial, altered, record):
    ours = [altered(trial, {"limit": n}, executed=n, fit_seconds=n**2) for n in (3, 100)]
    peer = altered(trial, {"library": "peer"}, fit_seconds=90)
    fits = gpunb.load_runs(record(*ours, peer)).table("fits")
    assert present.against_peers(fits)[["trees", "fit, × faster"]].values.tolist() == [[3, 10]]


def test_the_preset_has_the_papers_parameters(project):
    preset = yaml.safe_load((project / "parameters/boosting/delicious.yaml").read_text())
    defaults = {"folds": 5, "colsample": 1.0, "use_hess": False}
    assert present.paper_results(defaults | preset) is not None
    assert present.paper_results(defaults | preset | {"max_depth": 6}) is None


def test_a_stored_record_of_protocol_1_still_reads(project):
    sample = project / "tests/samples/boosting-record-v1.json.gz"
    runs = gpunb.load_runs(sample)
    assert [len(table) for _, table in present.summary_tables(runs)] == [2, 1]
    assert len(list(present.summary_charts(runs))) == 1
    assert [row.unit for row in compare_runs(sample, sample).rows] == ["s", "s", "B", "B", ""]
