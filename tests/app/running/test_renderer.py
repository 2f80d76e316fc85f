"""The pictures of a batch's charts, which a process of their own draws."""

import base64
import contextlib
import os
import signal
import subprocess
import threading
import time

import nbformat
import psutil
import pytest

from gpunb import charts, drawing
from gpunb.app.running import batch as batches
from gpunb.app.running.progress import Progress
from gpunb.inputs.notebooks import outputs, read_notebook

pytest.importorskip("vl_convert")

DOT = {"data": {"values": [{"x": 1}]}, "mark": "point"}
BROKEN = DOT | {"mark": "no such mark"}
# Each of a million rows is looked for in a long list.
ENDLESS = {
    "data": {"sequence": {"start": 0, "stop": 10**6, "as": "x"}},
    "transform": [{"filter": "indexof(sequence(100000), -1 - datum.x) > 0"}],
    "mark": "point",
}


def shown_in(path):
    data = [output.get("data", {}) for output in outputs(read_notebook(path))]
    return [each for each in data if charts.VEGA_LITE in each]


def drawn_in(path):
    return [charts.PNG in data for data in shown_in(path)]


def renderers_of(process):
    found = []
    for child in process.children():
        with contextlib.suppress(psutil.Error):
            found += [child] * (drawing.__file__ in child.cmdline())
    return found


@pytest.fixture
def write_charts(tmp_path):
    def write(name, *specs):
        shown = [nbformat.v4.new_output("display_data", {charts.VEGA_LITE: s}) for s in specs]
        cell = nbformat.v4.new_code_cell(outputs=shown)
        nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def progress():
    with contextlib.closing(Progress([])) as progress:
        yield progress


@pytest.fixture
def draw(progress):
    drawing.RENDERER.close()
    yield lambda path: batches._draw(path, progress)
    drawing.RENDERER.close()
    assert not renderers_of(psutil.Process())


def test_a_picture_shows_the_cleaned_chart(command, write_case, tmp_path):
    code = (
        "import altair as alt, os\n"
        "title = os.path.expanduser('~/data.csv')\n"
        "gpunb.charts.show(alt.Chart(pandas.DataFrame({'x': [1]}), title=title).mark_point())"
    )
    env, out = os.environ | {"HOME": str(tmp_path / "home of someone")}, tmp_path / "out"
    done = command("run", write_case("size = 1", code), "--out", out, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    (data,) = shown_in(next(out.glob("mine-*.ipynb")))
    assert data[charts.VEGA_LITE]["title"] == "~/data.csv"
    again = {charts.VEGA_LITE: data[charts.VEGA_LITE]}
    charts.add_picture(again, {})
    assert base64.b64decode(data[charts.PNG]) == base64.b64decode(again[charts.PNG])
    assert drawn_in(out / "summary.ipynb") == [True]


def test_no_cell_runs_until_the_previous_case_is_drawn(
    invoke, write_case, write_plan, monkeypatch, tmp_path
):
    def draw_slowly(path, progress):
        time.sleep(3)  # longer than a kernel takes to start
        with (tmp_path / "order").open("a") as order:
            order.write("drawn ")

    monkeypatch.setattr(batches, "_draw", draw_slowly)
    write_case("with open('order', 'a') as order: order.write('ran ')")
    assert invoke("run", write_plan(repeats=2), "--out", "out").exit_code == 0
    assert (tmp_path / "order").read_text().split() == ["ran", "drawn"] * 2


def test_one_process_draws_them_all_and_none_starts_in_vain(draw, write_charts, tmp_path, capsys):
    draw(write_charts("none.ipynb"))
    draw(tmp_path / "never saved.ipynb")
    assert not renderers_of(psutil.Process())
    first, second = write_charts("é 1.ipynb", DOT, DOT), write_charts("2.ipynb", DOT)
    draw(first)
    (process,) = renderers_of(psutil.Process())
    draw(second)
    assert renderers_of(psutil.Process()) == [process]
    assert drawn_in(first) + drawn_in(second) == [True] * 3
    assert not capsys.readouterr().out


def test_a_broken_chart_costs_only_its_own_picture(draw, write_charts, capsys):
    draw(path := write_charts("mixed.ipynb", DOT, BROKEN, DOT))
    assert drawn_in(path) == [True, False, True]
    assert "mixed.ipynb: chart 2 cannot be drawn" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["It took over 4 s", "The renderer crashed"])
def test_a_hang_or_a_crash_costs_only_that_chart(draw, write_charts, monkeypatch, capsys, fault):
    draw(write_charts("warm.ipynb", DOT))
    if "over" in fault:
        monkeypatch.setattr(drawing, "MOST_SECONDS", 4)
    else:
        threading.Timer(0.5, renderers_of(psutil.Process())[0].kill).start()
    draw(path := write_charts("huge.ipynb", ENDLESS, DOT))
    assert f"huge.ipynb: chart 1 cannot be drawn. {fault}" in capsys.readouterr().out
    assert drawn_in(path) == [False, True]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.thorough
def test_a_batch_stopped_while_drawing_keeps_its_case(
    launch, invoke, write_case, wait_until, tmp_path, stop
):
    code = f"display({ {charts.VEGA_LITE: DOT} }, raw=True)"
    arguments = "run", write_case("size = 1", code), "--out", tmp_path / "out"
    batch = launch("gpunb", *arguments, stdout=subprocess.DEVNULL, cwd=tmp_path)
    found = []
    wait_until(lambda: found.extend(renderers_of(psutil.Process(batch.pid))) or found)
    batch.send_signal(stop)
    assert batch.wait(60) == (130 if stop == signal.SIGINT else -stop)

    def has_left():
        with contextlib.suppress(psutil.NoSuchProcess):
            return found[0].status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_left)
    assert "0 cases would run" in invoke(*arguments, "--resume", "--dry-run").stdout
