"""Tables of runs, put in the order of a real repository's commits."""

import subprocess

import numpy as np
import pandas as pd
import pytest

import gpunb
from gpunb import InputError, history_of


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """main is m0 to m29. m20 merges s0 and s1, which left it at m10. Each commit has a tag."""
    folder = tmp_path_factory.mktemp("repository")
    parents = {f"m{n}": [f"m{n - 1}"] * (n > 0) for n in range(20)} | {"s0": ["m10"], "s1": ["s0"]}
    parents |= {f"m{n}": [f"m{n - 1}", *["s1"] * (n == 20)] for n in range(20, 30)}
    marks = {name: number for number, name in enumerate(parents, 1)}
    script = ""
    for name, mark in marks.items():
        subject = f"Do <b>{name}</b>"
        # The dates run backwards, so that only the parents give the order.
        script += f"commit refs/tags/{name}\nmark :{mark}\n"
        script += f"committer A <a@example.org> {10**9 - mark} +0000\n"
        script += f"data {len(subject)}\n{subject}\n"
        links = zip(("from", "merge"), parents[name], strict=False)
        script += "".join(f"{word} :{marks[parent]}\n" for word, parent in links)
    script += f"reset refs/heads/main\nfrom :{marks['m29']}\n"
    subprocess.run(["git", "init", "-q", "-b", "main", folder], check=True)
    subprocess.run(["git", "fast-import", "--quiet"], input=script.encode(), cwd=folder, check=True)
    return folder


def hash_of(merged, name):
    return subprocess.check_output(["git", "rev-parse", name], cwd=merged, text=True).strip()


def runs(numbers, time=lambda n: 1.0, revision="m{}".format, **columns):
    """Three processes at each commit. A column may be a function of the commit's number."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"git_revision": revision(n), "samples": np.full(5, time(n) * rng.normal(1e-4, 1e-7))}
        | {name: value(n) if callable(value) else value for name, value in columns.items()}
        for n in numbers
        for _ in range(3)
    )


def step_at(place):
    return lambda n: 1.2 if n >= place else 1.0


def test_runs_in_any_order_name_the_commit_or_the_unmeasured_range(merged):
    tables = [
        runs(range(2, 28), step_at(7), n=1),
        runs([*range(5, 12), *range(16, 25)], step_at(14), n=2),  # It comes late and goes early.
        runs(range(2, 28), n=3),
    ]
    table = pd.concat(tables).sample(frac=1, random_state=0)
    history = history_of(table, repository=merged)
    assert sorted(history) == ["n=1", "n=2", "n=3"] and not history["n=3"]
    assert len(history.commits) == 26 and not history.warnings
    found = history.to_frame().set_index("benchmark")[["commit", "earliest", "latest"]]
    assert found.loc["n=1"].tolist() == [hash_of(merged, "m7")] * 3
    assert found.loc["n=2"].tolist() == [hash_of(merged, n) for n in ("m16", "m12", "m16")]
    assert "2 of 3 benchmarks changed over 26 commits" in repr(history)
    assert "Do &lt;b&gt;m7" in history._repr_html_()


def test_a_side_branch_makes_no_steps_until_it_is_merged(merged):
    side = runs([0, 1], lambda _: 1.2, "s{}".format)
    table = pd.concat([side, runs(range(30), step_at(20))])
    history = history_of(table, repository=merged)
    assert history.to_frame()["commit"].tolist() == [hash_of(merged, "m20")]
    assert "first parents of HEAD: s0, s1" in history.warnings[0]
    on_side = history_of(table, repository=merged, branch="s1")
    assert on_side.to_frame()["commit"].tolist() == [hash_of(merged, "s0")]


def test_runs_that_belong_to_no_known_commit_are_left_out_and_named(merged):
    slow = runs([10, 11], lambda _: 2)
    odd = [slow.assign(git_revision=name) for name in (None, "f" * 40, "--all\nm3")]
    table = pd.concat([runs(range(10)), slow.assign(git_modified=True), *odd])
    history = history_of(table, repository=merged)
    assert history.to_frame().empty and len(history.commits) == 10
    outside, modified, unknown = history.warnings
    assert "6 runs with no recorded" in outside and "6 runs made with uncommitted" in modified
    assert "fffffffff, --all m3" in unknown
    included = history_of(table, repository=merged, include_modified=True)
    assert included.to_frame()["commit"].tolist() == [hash_of(merged, "m10")]


def test_a_commit_is_one_revision_however_it_is_spelt(merged):
    full = hash_of(merged, "m3")
    table = pd.concat([runs([3], revision=lambda _, n=n: n) for n in ("m3", full, full[:8])])
    (steps,) = history_of(table, repository=merged).values()
    assert steps.levels["processes"].tolist() == [9]


def test_measuring_the_parent_again_tells_the_driver_from_the_code():
    def blamed(*tables):
        found = history_of(pd.concat(tables), repository=None).to_frame()
        return found[["commit", "conditions"]].values.tolist()

    table = runs(range(20), step_at(10), driver=lambda n: "580" if n >= 10 else "570")
    assert blamed(table) == [["m10", "driver (570 to 580)"]]
    assert blamed(table, runs([9], driver="580")) == [["m10", ""]]
    assert blamed(table, runs([9], step_at(0), driver="580")) == [["m9", "driver (570 to 580)"]]


@pytest.mark.parametrize("column", ["device", "mode"])
def test_a_new_card_or_mode_explains_a_step_and_concurrent_ones_stay_apart(column):
    swapped = runs(range(20), step_at(10), **{column: lambda n: "AB"[n >= 10]})
    (steps,) = history_of(swapped, repository=None).values()
    assert [step.conditions for step in steps] == [{column: ("A", "B")}]
    in_turn = runs(range(20), lambda n: 1 + n % 2, **{column: lambda n: "AB"[n % 2]})
    history = history_of(in_turn, repository=None)
    assert list(history) == [f"{column}=A", f"{column}=B"] and history.to_frame().empty


def test_a_condition_that_always_varies_excuses_nothing():
    table = runs(range(20), step_at(10)).assign(serial=list("abc") * 10 + list("def") * 10)
    (steps,) = history_of(table, repository=None, conditions=["serial"]).values()
    assert [step.conditions for step in steps] == [{}] and "pooled" in steps.warnings[0]
    assert set(steps.levels["processes"]) == {3}


def test_rows_of_one_run_are_one_process_and_single_figures_will_do():
    table = runs(range(8), step_at(4), run_id=str)
    table["samples"] = [samples[0] for samples in table["samples"]]
    table.loc[0, "samples"] = np.nan  # as for a sweep's failed point
    (steps,) = history_of(table, repository=None).values()
    assert set(steps.levels["processes"]) == {1} and [step.index for step in steps] == [4]


def test_the_benchmarks_share_the_chance_of_a_false_alarm():
    def width(count):
        table = pd.concat([runs(range(10), step_at(5), n=n) for n in range(count)])
        return np.ptp(next(iter(history_of(table, repository=None).values()))[0].interval)

    assert width(10) > 1.2 * width(1)


def test_a_chart_says_where_its_numbers_came_from():
    table = runs(range(9), step_at(4), benchmark="sort", source="recorded", device="H100")
    history = history_of(table, repository=None)
    title = gpunb.charts.specification(history.chart("sort"))["title"]
    assert title == {"text": "sort", "subtitle": "recorded: H100"}
    with pytest.raises(InputError, match="Did you mean 'sort'"):
        history.chart("srot")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: [table], {}, "must be a DataFrame"),
        (lambda table: table.drop(columns="git_revision"), {}, "no column 'git_revision'"),
        (lambda table: table.drop(columns="samples"), {}, "no column 'samples'"),
        (lambda table: table[:0], {}, "no times at a commit"),
        (lambda table: table.assign(git_modified=True), {}, "include_modified=True"),
        (lambda table: table.assign(git_revision="v9"), {}, "No measured commit is left"),
        (lambda table: table.assign(samples=-1.0), {}, "samples of size=1 at .*m0"),
        (lambda table: table, {"by": ["sizes"]}, "Did you mean 'size'"),
        (lambda table: table, {"conditions": "driver"}, "conditions cannot name 'driver'"),
        (lambda table: table, {"branch": "--all"}, "no commit called '--all'"),
        (lambda table: table, {"repository": "/no/such/folder"}, "repository=None"),
    ],
)
def test_bad_input_is_named(merged, change, options, message):
    with pytest.raises(InputError, match=message):
        history_of(change(runs(range(3), size=1)), **{"repository": merged} | options)
