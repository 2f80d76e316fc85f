import base64
import csv
import json
import re
import shutil
import subprocess
import sys
import types
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import gpunb
from gpunb import display
from gpunb.app import downloads
from gpunb.app.report import write_report
from gpunb.app.report.page import MOST_CHARACTERS
from gpunb.record import Runs, format

ODD = '=1+1 <script>document.title="ran"</script><img src=x> | *a* `b` [c](d) @e #1 $f$\n# g'
GITHUB = MarkdownIt("gfm-like")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.anchors, self.text = set(), set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links |= {dict(attrs).get("href")} if tag == "a" else set()
        self.anchors |= {f"#{value}" for name, value in attrs if name == "id"}

    def handle_data(self, data):
        self.text += data.replace("\u2060", "")


def timed(seconds):
    return gpunb.Measurement(np.full(9, seconds), "wall", "cpu", "x")


@pytest.fixture
def odd_runs(runs_folder):
    """Odd text wherever a user can put it, and a file that is cut short."""
    for size, seconds in [(1, 2e-3), (1, 4e-3), (2, 9e-3)]:
        run = gpunb.start_run(ODD, parameters={ODD: ODD, "size": size}, subject=ODD, device="cpu")
        run.add(ODD, timed(seconds), label=ODD)
        run.add("notes", pd.DataFrame({ODD: [ODD, -1, [2]], "number": [-1.5, np.nan, 3]}))
        run.check(ODD, True)
        run.finish()
    with pytest.raises(gpunb.CheckFailed):
        gpunb.start_run("broken", device="cpu").check("sums", False, detail=ODD)
    (runs_folder / "<b>cut.json").write_text('{"format": "gpu')
    return runs_folder


@pytest.mark.parametrize("suffix", ["html", "md"])
def test_a_page_holds_the_results_and_text_stays_text(invoke, odd_runs, tmp_path, suffix):
    assert invoke("report", odd_runs, "--out", f"r.{suffix}").exit_code == 0
    text = (tmp_path / f"r.{suffix}").read_text()
    page = Page(GITHUB.render(text) if suffix == "md" else text)
    assert not page.tags & {"script", "b", "em", "code", "link"}
    assert page.links <= page.anchors
    assert "<img src=x" not in text
    assert page.text.count(display.one_line(ODD)) >= 10
    device = gpunb.device_info("cpu").name
    for words in (
        "4 runs, 3 of them complete",
        device,
        "2.00 ms to 4.00 ms",
        "9.00 ms",
        "cut short",
    ):
        assert words in page.text


@given(st.text("ab1 _*-+.:/@#<>&;[]()|`~$!\\\nw", min_size=1, max_size=30))
def test_any_text_survives_markdown(text):
    page = Page(GITHUB.render(display.markdown_table([["h"], [text]])))
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td"}
    assert page.text.split() == ["h", *text.split()]


@pytest.mark.parametrize(
    "reference", ["*/[sty]*.gz", pytest.param("*", marks=pytest.mark.thorough)]
)
def test_the_page_works_offline_in_a_browser(odd_runs, project, tmp_path, reference):
    pytest.importorskip("vl_convert")
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    runs = gpunb.load_runs(odd_runs, *sorted(project.glob(f"data/reference/{reference}")))
    path = write_report(runs, tmp_path / "r.html")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser).new_context(offline=True).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert (page.title(), complaints) == ("gpunb report", [])
        for width in (360, 1366):
            page.set_viewport_size({"width": width, "height": 768})
            edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
            assert max(page.eval_on_selector_all(".first td, img, nav a", edges)) <= width
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("document.body.scrollHeight") < 25_000
        page.click(".first a:text-is('scheduling')")
        assert page.inner_text(":target").startswith("scheduling on NVIDIA H100")
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert len(widths) > 10
    assert min(widths) > 300


def test_earlier_code_is_folded_away_and_markdown_keeps_it(tmp_path):
    records = []
    for protocol, seconds in [(1, 2e-3), (2, 7e-3)]:
        run = gpunb.start_run("sums", protocol=protocol, device="cpu")
        run.add("time", timed(seconds))
        records.append(run.finish().record)
    html = write_report(Runs(records), tmp_path / "r.html").read_text()
    _, *sections = html.partition('id="runs"')[0].split('id="section-')
    is_folded = {"2.00 ms" in each: bool(re.search(r"</h2>\s*<details", each)) for each in sections}
    assert is_folded == {True: True, False: False}
    markdown = write_report(Runs(records), tmp_path / "r.md").read_text()
    assert "2.00 ms" in Page(GITHUB.render(markdown)).text


def test_terminal_escapes_in_a_chart_are_left_out(tmp_path):
    pytest.importorskip("vl_convert")
    run = gpunb.start_run("tests", device="cpu")
    labels = ["\x1b[32mok\x1b[0m", "a\x00\x08\x0c\uffffb", "C:\\u001b\\files"]
    run.add("t", pd.DataFrame({"status": labels, "seconds": [1.0, 2.0, 3.0]}))
    text = write_report(Runs([run.finish().record]), tmp_path / "r.html").read_text()
    svg = base64.b64decode(re.search(r"base64,([^\"]+)", text)[1]).decode()
    assert re.findall(r">status=(.*?)<", svg) == ["ok", "ab", labels[2]]


def test_a_renderer_that_cannot_start_costs_only_the_charts(odd_runs, tmp_path):
    pytest.importorskip("vl_convert")
    limited = ["sh", "-c", 'ulimit -v 8000000; exec "$@"', "sh", sys.executable, "-m", "gpunb"]
    subprocess.run([*limited, "report", odd_runs, "--out", tmp_path / "r.html"], check=True)
    page = Page((tmp_path / "r.html").read_text())
    assert "9.00 ms" in page.text
    assert "img" in page.tags or "Lift `ulimit -v`" in page.text


def test_markdown_fits_in_an_issue(tmp_path):
    run = gpunb.start_run("wide", device="cpu")
    for number in range(40):
        run.add(f"t{number}", pd.DataFrame({"text": ["x" * 9000] * 300}))
    text = write_report(Runs([run.finish().record]), tmp_path / "r.md").read_text()
    assert 50_000 < len(text) <= MOST_CHARACTERS + 10
    assert "first 12 of 300 rows" in text


def test_no_cell_of_a_csv_is_a_formula(invoke, odd_runs, tmp_path):
    assert invoke("report", odd_runs, "--out", "all.csv").exit_code == 0
    with (tmp_path / "all.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert {cell for cell in cells if cell.startswith(tuple("=+-@"))} == {"-1", "-1.5"}
    table = pd.read_csv(tmp_path / "all.csv")
    assert table["table"].tolist() == [f"'{ODD}"] * 3 + ["notes"] * 9
    assert sorted(zip(table["parameters.size"][:3], table["median"][:3], strict=True)) == [
        (1, 2e-3),
        (1, 4e-3),
        (2, 9e-3),
    ]


def test_parquet_keeps_samples_and_text(invoke, odd_runs, tmp_path):
    assert invoke("report", odd_runs, "--out", "one.parquet", "--table", ODD).exit_code == 0
    table, expected = (
        pd.read_parquet(tmp_path / "one.parquet"),
        gpunb.load_runs(odd_runs).table(ODD),
    )
    np.testing.assert_array_equal(np.stack(table["samples"]), np.stack(expected["samples"]))
    assert table["label"].tolist() == [ODD] * 3
    invoke("report", odd_runs, "--out", "all.parquet")
    assert pd.read_parquet(tmp_path / "all.parquet")[ODD].tolist()[3:6] == [ODD, "-1", "[2]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs", "--out", "r.pdf"], "ends in .html"),
        (["runs", "--out", "r.csv", "--table", "note"], "Did you mean 'notes'"),
        (["runs", "--out", "r.html", "--table", "notes"], "shows every table"),
        (["runs/<b>cut.json", "--out", "r.html"], "cut short"),
        (["empty", "--out", "r.html"], "No run was found"),
    ],
)
def test_mistakes(invoke, odd_runs, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    done = invoke("report", *arguments)
    assert (done.exit_code, message in done.output, list(tmp_path.glob("r.*"))) == (2, True, [])


@pytest.mark.parametrize(
    "entry",
    [
        {"kind": "measurement"},
        {"kind": "pickle", "pickle": "gASV"},
        {"kind": "table", "columns": [{"name": "x", "type": "float", "values": ["os.system"]}]},
    ],
)
def test_a_malformed_record_is_listed_and_the_rest_load(invoke, odd_runs, entry):
    record = json.loads(min(odd_runs.glob("broken*")).read_text())
    record |= {"run_id": "odd", "results": [{"name": "t", "axes": {}, **entry}]}
    (odd_runs / "odd.json").write_text(format.to_text(format.seal(record)))
    done = invoke("report", odd_runs, "--out", "r.md")
    assert (done.exit_code, "odd.json: This file is malformed" in done.output) == (0, True)


def test_downloads_are_offered_only_in_an_open_colab_notebook(monkeypatch):
    run = gpunb.start_run("mine", device="cpu")
    run.add("time", timed(1e-3))
    saved, offered = run.finish(), []
    downloads.offer(saved)
    assert list(saved.path.parent.iterdir()) == [saved.path]
    colab = types.SimpleNamespace(files=types.SimpleNamespace(download=offered.append))
    monkeypatch.setitem(sys.modules, "google", types.SimpleNamespace(colab=colab))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    assert downloads.offer(saved) is saved
    monkeypatch.setenv("GPUNB_CASE", '{"name": "a batch has no browser"}')
    downloads.offer(saved)
    assert offered == [str(saved.path), str(saved.path.with_suffix(".html"))]
    assert "1.00 ms" in saved.path.with_suffix(".html").read_text()


@pytest.mark.parametrize(
    ("start", "axes"),
    [
        *[
            (lambda x, k=k: {"parameters": {k: x}}, lambda _: {"n": 1})
            for k in ("mode", "count", "n")
        ],
        (lambda x: {"subject": x}, lambda _: {}),
        *[(lambda _: {}, lambda x, k=k: {k: x}) for k in ("variant", "range", "95% interval")],
    ],
)
def test_different_work_is_never_pooled(runs_folder, tmp_path, start, axes):
    for label, seconds in [("quick", 1e-3), ("tardy", 9e-3), ("tardy", 9e-3)]:
        run = gpunb.start_run("mine", device="cpu", **start(label))
        run.add("time", timed(seconds), **axes(label))
        run.finish()
    text = write_report(gpunb.load_runs(runs_folder), tmp_path / "r.md").read_text()
    assert ("| 1.00 ms |" in text, "9.00 ms to 9.00 ms" in text) == (True, True)
    assert "quick" in text


@pytest.mark.parametrize(
    "frame",
    [
        {"device": [[0, 1], [0]], "v": [1, 2]},
        {"median": ["a"], "name": ["caf\udce9"]},
        {"empty": []},
        {},
    ],
)
def test_an_odd_table_costs_nothing(runs_folder, tmp_path, frame):
    run = gpunb.start_run("mine", device="cpu")
    run.add("t", timed(1e-3))
    run.add("t", pd.DataFrame(frame, dtype=object))
    run.add("ids", pd.DataFrame({"id": [2**53 + 1]}))
    runs = gpunb.load_runs(run.finish().path, lean=True)
    for suffix in ("html", "md", "csv"):
        assert str(2**53 + 1) in write_report(runs, tmp_path / f"r.{suffix}").read_text()
    assert pd.read_parquet(write_report(runs, tmp_path / "r.parquet"))["id"].max() == 2**53 + 1
