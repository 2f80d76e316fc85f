import json
import os
import re
import subprocess
import sys
import types

import altair as alt
import pandas as pd
import pytest

import gpunb
from gpunb.app import summary
from gpunb.app.report import write_report
from gpunb.app.summary import presenter

CHART = alt.Chart(pd.DataFrame({"x": [1]}), title="Its own").mark_point().encode(x="x")


def fail(runs):
    return runs.table("t")["<b>missing"]


def draw_one_and_fail(runs):
    yield CHART
    fail(runs)


class Unfinished:
    def to_dict(self):
        return {}["<b>missing"]


@pytest.fixture
def declare(monkeypatch):
    """Gives runs of "mine", which has that presentation, and of another experiment."""

    def with_presentation(load):
        installed = [types.SimpleNamespace(name="mine", load=load)]
        monkeypatch.setattr(presenter, "_installed", lambda: installed)
        records = []
        for name in ("mine", "other"):
            run = gpunb.start_run(name, device="cpu")
            run.add("t", pd.DataFrame({"x": [1.5]}))
            records.append(run.finish().record)
        return gpunb.Runs(records)

    return with_presentation


@pytest.mark.parametrize(
    "load",
    [
        lambda: gpunb.Presentation(headline=fail),
        lambda: gpunb.Presentation(tables=fail),
        lambda: gpunb.Presentation(charts=fail),
        lambda: gpunb.Presentation(charts=draw_one_and_fail),
        lambda: gpunb.Presentation(charts=lambda runs: [Unfinished(), CHART]),
        lambda: {}["<b>missing"],
    ],
    ids=["headline", "tables", "first chart", "second chart", "specification", "import"],
)
def test_a_fault_fails_a_test_but_costs_a_user_only_a_note(declare, load, monkeypatch, tmp_path):
    runs = declare(load)
    with pytest.raises(KeyError):
        write_report(runs, tmp_path / "report.html")
    monkeypatch.delenv(presenter.RAISE_VARIABLE)
    page = write_report(runs, tmp_path / "report.html").read_text()
    assert "(KeyError: &#x27;&lt;b&gt;missing&#x27;)" in page
    assert page.count("<img") == 2
    ((_, table),) = summary.first_tables(runs)
    mine, other = sorted(summary.sections(runs), key=lambda section: section.title)
    assert "KeyError" in mine.heading + table["what"].iloc[0]
    assert "KeyError" not in other.heading + table["what"].iloc[1]


@pytest.mark.parametrize("unlike", [{"protocol": 2}, {"results": ("other",)}])
def test_runs_that_a_presentation_is_not_for_are_shown_plainly(declare, unlike):
    mine, _ = summary.sections(declare(lambda: gpunb.Presentation(charts=fail, **unlike)))
    assert [chart.title.text for chart in mine.charts] == ["t"]
    assert ("is for 2" in mine.faults) if "protocol" in unlike else not mine.faults


def test_a_name_in_a_record_is_never_imported():
    run = gpunb.start_run("this", device="cpu")
    summary.sections(gpunb.Runs([run.finish().record]))
    assert "this" not in sys.modules


def test_the_manuals_experiment_in_a_package_of_its_own(project, write_notebook, command, tmp_path):
    pytest.importorskip("hatchling")
    guide = (project / "docs/developing.md").read_text().partition("## Adding an experiment")[2]
    parameters, cell, present, packaging = re.findall(r"```\w+\n(.*?)```", guide, re.S)[:4]
    files = {
        "pyproject.toml": packaging,
        "sortbench/__init__.py": "",
        "sortbench/present.py": present,
    }
    (tmp_path / "source/sortbench").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "source" / name).write_text(text)
    pip = "pip install -q --no-deps --no-index --no-build-isolation --target site ./source"
    subprocess.run([sys.executable, "-m", *pip.split()], cwd=tmp_path, check=True)
    notebook = write_notebook(parameters, cell, name="sorting.ipynb")
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}}
    done = command("run", notebook, "-p", "sizes", "[10, 20]", "--out", "out", **there)
    assert done.returncode == 0, done.stdout + done.stderr
    shown = json.dumps(json.loads((tmp_path / "out/summary.ipynb").read_text())["cells"])
    assert "Sorting 20 values" in shown
    assert "Time to sort" in shown
