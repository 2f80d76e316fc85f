import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpunb
from gpunb.inputs.text import MOST_DEPTH, parse_json
from gpunb.record import format
from gpunb.record.jupyter import parameter_names
from gpunb.record.provenance import describe_input, describe_part, parts_of


def start(name="demo", **options):
    return gpunb.start_run(name, device="cpu", **options)


def finished(name="demo"):
    run = start(name)
    run.add("t", pd.DataFrame({"x": [1.0]}))
    return run.finish().path


def test_a_measurement_comes_back_whole():
    result = gpunb.measure(lambda: sum(range(99)), device="cpu", max_time=0.05, flops=99)
    run = start(parameters={"size": np.int64(3), "where": Path.home() / "x", "most": np.inf})
    run.add("time", result, size=3, dtype=np.float32, name="sum")
    run.check("fine", np.True_)
    runs = gpunb.load_runs(run.finish().path)
    row = runs.table("time").iloc[0]
    np.testing.assert_array_equal(row["samples"], result.samples)
    assert (row["median"], row["size"], row["name"], row["source"]) == (
        result.median,
        3,
        "sum",
        "cpu",
    )
    assert row["flops_per_second"] == result.flops_per_second
    assert runs.records[0]["parameters"] == {"size": 3, "where": "~/x", "most": "inf"}
    assert runs.checks()["ok"].tolist() == [True]


def test_every_column_type_comes_back():
    frame = pd.DataFrame(
        {
            "real": [1.0, np.nan, -np.inf],
            "whole": [2**62 + 1, 0, -1],
            "gaps": pd.array([1, None, 3], "Int64"),
            "flag": [True, False, True],
            "text": ["inf", "<b>é</b>", "1"],
            "when": pd.to_datetime(["2026-01-31 09:30", None, "2026-02-01 00:00"]),
            "zoned": pd.to_datetime(["2026-01-31 09:30"] * 3, utc=True),
            "lists": [[1], [], [2.5]],
        }
    )
    run = start()
    run.add("t", frame.set_axis(pd.Index(["a", "b", "c"], name="key")), source="simulated")
    table = gpunb.load_runs(run.finish().path).table("t")
    pd.testing.assert_frame_equal(table[frame.columns], frame)
    assert (table["key"].tolist(), set(table["source"])) == (["a", "b", "c"], {"simulated"})


@given(st.lists(st.floats(), min_size=1, max_size=20))
def test_floats_come_back_exactly(values):
    run = start()
    run.add("t", pd.DataFrame({"x": values}))
    np.testing.assert_array_equal(gpunb.load_runs(run.finish().path).table("t")["x"], values)


def test_a_failed_check_saves_and_raises(runs_folder):
    run = start()
    run.add("t", pd.DataFrame({"x": [1]}))
    with pytest.raises(gpunb.CheckFailed, match="sums agree"):
        run.check("sums agree", False)
    assert run.finish().record["status"] == "failed"
    runs = gpunb.load_runs(runs_folder)
    assert len(runs.table("t", include_failed=True)) == 1
    with pytest.raises(ValueError, match="include_failed"):
        runs.table("t")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: run.check("error", float("nan")), "True or False"),
        (lambda run: run.check("all", np.ones(2, bool)), r"\.all\(\)"),
        (lambda run: run.add("t", 3.0), "DataFrame"),
        (lambda run: run.add("t", pd.DataFrame({"n": [1]}), n=2), "already has a column 'n'"),
        (lambda run: run.add("t", pd.DataFrame({"n": [1]}), source="gp"), "Did you mean 'gpu'"),
        (lambda run: (run.finish(), run.check("late", True)), "has ended"),
        (lambda run: start(subject="src/kernle.cu"), "no file"),
        (lambda run: gpunb.load_runs(3), "A path must be"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(start())


def test_a_failed_write_leaves_nothing_and_can_be_repeated(runs_folder, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    run = start("../odd/name")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            run.finish()
    assert not list(runs_folder.iterdir())
    assert [run.finish().path] == list(runs_folder.iterdir())


def test_a_folder_loads_what_it_can(runs_folder, write_notebook):
    good = finished()
    finished("other")
    text = good.read_text()
    shutil.copy(good, runs_folder / "copy.json")
    shutil.copy(write_notebook("x = 1"), runs_folder / "bare.ipynb")
    damaged = {
        "cut.json": (text[:-9], "cut short"),
        "edited.json": (text.replace("[1.0]", "[2.0]"), "edited"),
        "newer.json": (text.replace('"version":1', '"version":2'), "Upgrade gpunb"),
        "hollow.json": (format.to_text(format.seal({})), "malformed"),
        "deep.json": ("[" * 100_000, "nested too deeply"),
        "odd.ipynb": ("[1]", "not a Jupyter notebook"),
    }
    for name, (content, _) in damaged.items():
        (runs_folder / name).write_text(content)
    (runs_folder / "settings.json").write_text("{}")
    runs = gpunb.load_runs(runs_folder)
    assert (len(runs), len(runs.table("t")), len(runs.table("t", experiment="other"))) == (2, 2, 1)
    assert runs.problems.keys() == {*damaged, "bare.ipynb"}
    for name, (_, message) in {**damaged, "bare.ipynb": ("", "holds no record")}.items():
        assert message in runs.problems[name]
        with pytest.raises(ValueError, match=message):
            gpunb.load_runs(runs_folder / name)


def test_a_compressed_record_loads(tmp_path):
    (tmp_path / "r.json.gz").write_bytes(gzip.compress(finished().read_bytes()))
    assert len(gpunb.load_runs(tmp_path / "r.json.gz")) == 1


def test_names_stay_text_in_html():
    run = start("<script>", parameters={"<i>": "<b>"})
    assert "<script>" not in run._repr_html_() + run.finish()._repr_html_()


@pytest.mark.parametrize("name", ["record-v1.json", "notebook-v1.ipynb"])
def test_format_1_stays_readable(project, name):
    """notebook-v1.ipynb was opened and saved by JupyterLab 4 after it ran."""
    samples = project / "tests/samples"
    runs = gpunb.load_runs(samples / name)
    assert runs.records == [json.loads((samples / "record-v1.json").read_text())]
    assert runs.table("numbers")["whole"].tolist() == [2**62 + 1, 1]
    assert runs.table("time")["median"].item() == np.median(runs.table("time")["samples"][0])


@pytest.mark.parametrize(
    ("history", "names"),
    [
        (["", "import x", "a = int(1e6)\nb, c = np.float32, [a]", "token = 's'"], "abc"),
        (["t = os.environ['T']", "a = 1"], "a"),
        (["seed = 0", "# Parameters\nd = f(1)"], "d"),
        (["seed = 0", "import x\na = x.f()\nb = 2", "# Parameters\nb = 3"], "ab"),
    ],
)
def test_parameter_cells_are_known_by_their_look(history, names):
    assert parameter_names(history) == list(names)


def test_an_index_is_kept_unless_it_counts_rows():
    run = start()
    run.add("sizes", pd.DataFrame({"x": [1, 2]}, index=[1024, 2048]))
    run.add("sorted", pd.DataFrame({"x": [2, 1]}).sort_values("x"))
    assert run.table("sizes")["index"].tolist() == [1024, 2048]
    assert "index" not in run.table("sorted")


def test_fingerprints_follow_content(tmp_path):
    kernel = tmp_path / "kernel.cu"
    hashes = set()
    for text in ("a", "b", "a"):
        kernel.write_text(text)
        hashes.add(describe_part(tmp_path)["source_hash"])
    assert len(hashes) == 2
    assert [describe_part(part)["name"] for part in parts_of([start, "v2"])] == ["start", "v2"]
    values = np.arange(6).reshape(2, 3)
    assert describe_input("x", values) == describe_input("x", np.asfortranarray(values))
    assert describe_input("x", values) != describe_input("x", values.reshape(3, 2))


def test_an_edit_among_many_numbers_is_caught_and_a_new_layout_is_none():
    run = start(parameters={"text": str(list(range(99))).replace(" ", "")})
    run.add("t", pd.DataFrame({"x": np.arange(99) * 1e-7}))
    path = run.finish().path
    text = path.read_text()
    assert format._hash_as_written(text) == json.loads(text)["content_hash"]
    for same in (json.dumps(json.loads(text), indent=1), text.replace("1e-07", "1.0e-7")):
        path.write_text(same)
        assert len(gpunb.load_runs(path)) == 1
    for old, new in (("1e-07", "2e-07"), (",98]", ",97]")):
        path.write_text(text.replace(old, new))
        with pytest.raises(ValueError, match="edited"):
            gpunb.load_runs(path)


@given(st.text('[]{}"\\a', max_size=200), st.integers(MOST_DEPTH - 1, MOST_DEPTH + 1))
def test_nesting_is_counted_outside_strings(noise, depth):
    value = "[" * 200 + noise
    for level in range(depth):
        value = {noise: value} if level % 2 else [noise, value]
    if depth <= MOST_DEPTH:
        assert parse_json(json.dumps(value), "it") == value
    else:
        with pytest.raises(ValueError, match="nested too deeply"):
            parse_json(json.dumps(value), "it")


def test_rows_keep_their_order_whatever_their_shape():
    run = start()
    for n in range(4):
        run.add("t", pd.DataFrame({"x": [n, n]} if n % 2 else {"y": [0.5]}), n=n)
    path = run.finish().path
    assert run.table("t")["n"].tolist() == [0, 1, 1, 2, 3, 3]
    pd.testing.assert_frame_equal(gpunb.load_runs(path, lean=True).table("t"), run.table("t"))
