"""`gpunb compare` on our own records."""

import functools
import json
from unittest.mock import Mock

import numpy as np
import pytest
from click.testing import CliRunner

import gpunb
from gpunb.app.cli import main
from gpunb.app.comparing import compare_runs, matching
from gpunb.app.comparing.stored_runs import StoredRun
from gpunb.record import format
from gpunb.record.results import plain

RNG = np.random.default_rng(0)


def old_code():
    return 1


def new_code():
    return 2


@pytest.fixture
def write_side(tmp_path):
    """Made-up runs of {benchmark: seconds}. `changes` replace parts of the record."""
    template = json.loads(gpunb.start_run("mine", parameters={"n": 1}).finish().path.read_text())

    def write(folder, times, runs=4, subject=old_code, mode="cold", **changes):
        (tmp_path / folder).mkdir(exist_ok=True)
        for _ in range(runs):
            run = gpunb.start_run("mine", parameters={}, subject=subject, device="cpu")
            for name, seconds in times.items():
                samples = seconds * RNG.lognormal(RNG.normal(0, 2e-4), 1e-3, 30)
                run.add(name, gpunb.Measurement(samples, mode, "gpu", "Card"))
            made = json.loads(run.finish().path.read_text())
            record = template | {key: made[key] for key in ("run_id", "results", "subject")}
            for key, value in changes.items():
                record[key] = record[key] | value if isinstance(value, dict) else value
            path = tmp_path / folder / f"{record['run_id']}.json"
            path.write_text(format.to_text(format.seal(record)))
        return tmp_path / folder

    return write


def command(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)], catch_exceptions=False)


def verdicts(result):
    return {row["name"]: row["verdict"] for row in json.loads(result.stdout)}


def test_every_verdict(write_side):
    base = write_side("base", {"same": 1e-3, "slow": 1e-3, "fast": 1e-3, "edge": 1e-3, "gone": 1})
    times = {"same": 1e-3, "slow": 1.05e-3, "fast": 5e-4, "edge": 1.005e-3, "added": 1}
    result = command(base, write_side("new", times, subject=new_code), "--json")
    assert result.exit_code == 1
    assert " ".join(verdicts(result).values()) == "SAME SLOW FAST AMBIGUOUS MISSING MISSING"
    slow = json.loads(result.stdout)[1]
    assert (slow["ratio"], slow["base_runs"], slow["notes"]) == (pytest.approx(1.05, 1e-3), 4, [])


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ([], 0),
        (["--fail-on", "missing"], 1),
        (["--fail-on", "slow, Ambiguous"], 1),
        (["--fail-on", "ambiguous", "--margin", "0.05"], 0),
        (["--fail-on", "fats"], 2),
        (["--allow", "devise"], 2),
        (["--confidence", "99"], 2),
    ],
)
def test_the_gate(write_side, options, status):
    base, new = write_side("base", {"a": 1, "b": 1}), write_side("new", {"a": 1.005})
    assert command(base, new, *options).exit_code == status


def test_nothing_in_common_is_an_error(write_side):
    result = command(write_side("base", {"a": 1}), write_side("new", {"b": 1}), "--fail-on", "none")
    assert result.exit_code == 2
    assert "No benchmark is on both sides" in result.output


@pytest.mark.parametrize(
    ("changes", "field", "waiver"),
    [
        ({"parameters": {"n": 2}}, "parameters.n", "n"),
        ({"protocol": 9}, "protocol", "protocol"),
        ({"inputs": [{"name": "x", "sha256": "ab"}]}, "inputs.x", "dataset"),
        ({"device": {"name": "Other"}}, "device.name", "device"),
        ({"software": {"python": "4.0"}}, "environment.python", "environment.python"),
    ],
)
def test_what_differs_is_named_and_can_be_waived(write_side, changes, field, waiver):
    sides = write_side("base", {"a": 1}), write_side("new", {"a": 1}, **changes)
    refused, waived = command(*sides), command(*sides, "--allow", waiver)
    assert (refused.exit_code, waived.exit_code) == (2, 0)
    assert f"--allow {field}" in refused.output
    assert f"Allowed to differ: {field} is" in waived.output


def test_verdicts_stand_for_each_device(write_side):
    for card, seconds in (("A", 1.0), ("B", 1.2)):
        base = write_side("base", {"a": 1.1}, device={"name": card})
        new = write_side("new", {"a": seconds}, device={"name": card})
    rows = compare_runs(base, new).rows
    assert {row.device: row.verdict for row in rows} == {"A": "FAST", "B": "SLOW"}


def test_cases_pair_by_their_parameters(write_side):
    for n in (1, 2):
        base = write_side("base", {"a": n}, parameters={"n": n})
    for n in (2, 3):
        new = write_side("new", {"a": n}, parameters={"n": n}, software={"python": "4.0"})
    assert "pass --allow environment.python." in command(base, new).output
    assert verdicts(command(base, new, "--allow", "python", "--json")) == {
        "mine n=2: a": "SAME",
        "mine n=1: a": "MISSING",
        "mine n=3: a": "MISSING",
    }
    found = verdicts(command(base, new, "--allow", "python", "--allow", "n", "--json"))
    assert found == {"mine n=2: a": "SAME", "mine n=1 n=3: a": "SLOW"}
    write_side("new", {"a": 4}, parameters={"n": 4})
    assert "several ways" in command(base, new, "--allow", "python", "--allow", "n").output


def test_cards_of_one_model_can_count_as_repeats(write_side):
    for folder, uuid in (("base", "1"), ("base", "2"), ("new", "3")):
        side = write_side(folder, {"a": 1}, device={"uuid": uuid})
    (row,) = compare_runs(side.with_name("base"), side, allow=["uuid"]).rows
    assert (row.base_runs, row.new_runs) == (8, 4)


def test_a_waiver_leaves_no_run_unjudged(write_side):
    base, new = write_side("base", {"a": 1}), write_side("new", {"a": 1})
    write_side("new", {"a": 2}, software={"python": "4.0"})
    assert [row.verdict for row in compare_runs(base, new, allow=["python"]).rows] == [
        "SAME",
        "SLOW",
    ]


def test_a_fall_back_to_the_wall_clock_is_no_missing_benchmark(write_side):
    sides = write_side("base", {"a": 1}), write_side("new", {"a": 9}, mode="wall")
    assert "the mode of a is cold in base and wall in new" in command(*sides).output
    assert [command(*sides, *extra).exit_code for extra in ([], ["--allow", "mode"])] == [2, 1]


def test_a_new_run_that_failed_fails_the_gate(write_side):
    base, new = write_side("base", {"a": 1}), write_side("new", {"a": 1})
    write_side("new", {"a": 1}, 1, status="failed")
    assert [command(*sides).exit_code for sides in ((base, new), (new, base))] == [1, 0]
    assert command(base, new, "--fail-on", "none").exit_code == 0


def test_notes(write_side):
    base, new = write_side("base", {"a": 1}, 1), write_side("new", {"a": 1}, 1)
    write_side("new", {"a": 9}, 1, status="failed")
    output = command(base, new).output
    for words in ("is identical on both sides", "One run cannot show", "it is failed"):
        assert words in output
    assert "The same run of mine is on both sides" in command(base, base).output


@pytest.mark.parametrize("sample", ["record-v1.json", "notebook-v1.ipynb"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda text: text[:500], "cut short"), (lambda text: text.replace("2026", "2025"), "hash")],
)
def test_a_damaged_file_in_a_folder_stops_the_gate(write_side, project, sample, damage, cause):
    base, new = write_side("base", {"a": 1}), write_side("new", {"a": 1})
    (new / sample).write_text(damage((project / "tests/samples" / sample).read_text()))
    result = command(base, new)
    assert result.exit_code == 2
    assert sample in result.output
    assert cause in result.output


@pytest.mark.parametrize(("marks", "status"), [({}, 0), ({"error": "Timed out."}, 1)])
def test_a_notebook_without_a_record_is_no_damage(write_side, marks, status):
    base, new = write_side("base", {"a": 1}), write_side("new", {"a": 1})
    notebook = {"nbformat": 4, "metadata": {"gpunb": marks}, "cells": []}
    (new / "other.ipynb").write_text(json.dumps(notebook))
    (new / "settings.json").write_text("{}")
    result = command(base, new)
    assert result.exit_code == status
    assert "other.ipynb: This file" in result.output


def test_names_stay_text_in_markdown(write_side):
    times = {"a|b\n<img src=x> [c](d)": 1}
    lines = command(write_side("base", times), write_side("new", times), "--markdown").output
    header, _, row = lines.splitlines()[:3]
    assert row.replace("\\|", "").count("|") == header.count("|")
    assert " <img" not in row
    assert "[c](d)" not in row


def test_a_kept_comparison_counts_as_two_benchmarks(project):
    sample = project / "tests/samples/comparison-v1.json"
    assert gpunb.load_runs(sample).table("verdict")["verdict"].item() == "SLOW"
    assert [row.name for row in compare_runs(sample, sample).rows] == [
        "verdict [side=base]",
        "verdict [side=new]",
    ]


def test_costs_are_judged_by_their_own_noise_and_margin():
    def record(seconds, size, loss, margin):
        run = gpunb.start_run("mine", parameters={}, device="cpu")
        run.add("time", gpunb.Cost(seconds, unit="s"))
        run.add("memory", gpunb.Cost(size, unit="B", noise=0))
        run.add("loss", gpunb.Cost(loss, noise=0, margin=margin))
        run.add("quoted", gpunb.Cost(loss), source="published")
        return run.finish().path

    base, new = record(1.0, 2048, 0.5, 0.001), record(1.05, 1024, 0.501, 0.5)
    rows = compare_runs(base, new).rows
    assert [(row.name, row.verdict) for row in rows] == [
        ("time", "AMBIGUOUS"),
        ("memory", "FAST"),
        ("loss", "SLOW"),
    ]
    assert (rows[1].new_value, rows[1].unit, rows[1].new_seconds) == (
        pytest.approx(1024),
        "B",
        None,
    )
    assert compare_runs(base, new, noise=0.001).rows[0].verdict == "SLOW"
    with pytest.raises(ValueError, match="above 0"):
        gpunb.Cost(0)


class Tiling:
    def __init__(self, size):
        self.size = size

    def run(self):
        return self.size


def scaled_by(factor):
    return lambda x: x * factor


def local_class(value):
    class Local:
        size = value

    return Local


PAIRS_OF_VALUES = {
    "functions": lambda: [old_code, new_code],
    "lambdas": lambda: [lambda: 1, lambda: 2],
    "closures": lambda: [scaled_by(2), scaled_by(3)],
    "partials": lambda: [functools.partial(scaled_by(n), 1) for n in (2, 3)],
    "objects": lambda: [Tiling(16), Tiling(32)],
    "methods": lambda: [Tiling(16).run, Tiling(32).run],
    "nested": lambda: [[1, {scaled_by(n): {Tiling(n)}}] for n in (2, 3)],
    "lookalikes": lambda: [object(), object()],
    "classes": lambda: [local_class(1), local_class(2)],
}


def record_axis(values, times):
    run = gpunb.start_run("mine", parameters={}, device="cpu")
    for value, seconds in zip(values, times, strict=True):
        run.add("t", gpunb.Cost(seconds, noise=0), op=value)
    return run.finish().path


@pytest.mark.parametrize("kind", PAIRS_OF_VALUES)
def test_axes_that_print_an_address_pair_and_stay_apart(kind):
    before, after = PAIRS_OF_VALUES[kind](), PAIRS_OF_VALUES[kind]()
    base, new = record_axis(before, (1, 5)), record_axis(after, (1, 10))
    assert " at 0x" not in base.read_text()
    assert [row.ratio for row in compare_runs(base, new).rows] == pytest.approx([1, 2])
    if kind not in ("nested", "classes"):
        as_released = record_axis(map(str, before), (1, 5))
        assert [row.ratio for row in compare_runs(as_released, new).rows] == pytest.approx([1, 2])


def test_values_pair_by_what_they_hold_before_their_order():
    base = record_axis([Tiling(16), Tiling(32)], (1, 5))
    table = compare_runs(base, record_axis([Tiling(8), Tiling(32), Tiling(16)], (9, 10, 1)))
    assert [row.verdict for row in table.rows] == ["SAME", "SLOW", "MISSING"]
    assert "in the order" not in table.to_text()
    edited = record_axis([Tiling(16), Tiling(33)], (1, 5))
    assert "in the order measured" in compare_runs(base, edited).to_text()


def test_parameters_that_print_an_address(write_side):
    for folder, times in (("base", (1, 5)), ("new", (1, 10))):
        for size, seconds in [*enumerate(times)] * 2:
            side = write_side(folder, {"a": seconds}, 1, parameters=plain({"op": Tiling(size)}))
    rows = compare_runs(side.with_name("base"), side).rows
    assert [(round(row.ratio, 1), row.base_runs) for row in rows] == [(1, 2), (2, 2)]
    for address in ("7f0000001000", "7f0000002000"):
        text = f"<function scaled_by.<locals>.<lambda> at 0x{address}>"
        old = write_side("old", {"a": 1}, 1, parameters={"op": text})
    table = compare_runs(old, write_side("now", {"a": 2}, parameters=plain({"op": scaled_by(2)})))
    assert [(row.verdict, row.base_runs) for row in table.rows] == [("SLOW", 2)]
    assert "count as repeats" in table.to_text()


def test_no_benchmark_drops_out_unsaid():
    def record(seconds):
        run = gpunb.start_run("mine", parameters={}, device="cpu")
        run.add("fit", gpunb.Measurement(np.full(9, seconds), "wall", "cpu", "CPU"))
        run.add("fit", gpunb.Cost(1))
        run.add("model", gpunb.Cost(1), source="simulated")
        run.add("big", gpunb.comparison.Sweep(["n"], [({"n": 9, "contender": "a"}, None)]))
        return run.finish().path

    table = compare_runs(record(1), record(2))
    assert {row.name: row.verdict for row in table.rows} == {
        "fit": "SLOW",
        "fit (cost)": "AMBIGUOUS",
    }
    assert "either side: model; big [contender=a, n=9]." in table.to_text()


@pytest.mark.parametrize("field", ["parameters.n", "inputs.x"])
@pytest.mark.parametrize("allow", [["python"], ["python", "parameters", "inputs"]])
def test_each_case_is_held_against_its_like_alone(monkeypatch, field, allow):
    base, new = (
        [StoredRun("", "x", {field: n, "environment.python": v}, (), {}) for n in range(300)]
        for v in "12"
    )
    differences = Mock(wraps=matching._differences)
    monkeypatch.setattr(matching, "_differences", differences)
    matches = matching.match_runs(base, new[::-1], allow)
    assert [list(match.waived) for match in matches] == [["environment.python"]] * 300
    assert differences.call_count == 300


def test_json_rows_do_not_repeat_a_note_for_every_case(write_side):
    table = compare_runs(write_side("base", {"a": 1}, 1), write_side("new", {"a": 1}, 1))
    table.notes[:] = map(str, range(1000))
    assert "970 more notes are in the text output." in table.to_list()[0]["notes"]
    assert "\n500\n" in table.to_text()
