"""NVBench's files, through `gpunb compare`."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb import InputError
from gpunb.app.comparing import compare_runs
from gpunb.experiments.comparison_quality.rules import Samples, nvbench_legacy, nvbench_robust

TIMES = 1e-4 * np.random.default_rng(0).lognormal(0, 0.01, 200)


@pytest.fixture
def sides(write_nvbench, tmp_path):
    base = write_nvbench(tmp_path / "a/base.json", {"x": TIMES, "y": TIMES, "z": TIMES})
    return base, write_nvbench(tmp_path / "b/new.json", {"z": None, "y": TIMES * 1.1, "x": TIMES})


def verdicts(base, new, **options):
    return [row.verdict for row in compare_runs(base, new, margin=0.02, **options).rows]


def edit(path, change):
    document = json.loads(path.read_text())
    for state in document["benchmarks"][0]["states"]:
        state["summaries"] = [s for s in map(change, state["summaries"] or ()) if s] or None
    path.write_text(json.dumps(document))


def test_states_match_by_their_axes(sides):
    assert verdicts(*sides) == ["SAME", "SLOW", "MISSING"]
    assert verdicts(*(side.parent for side in sides)) == ["SAME", "SLOW", "MISSING"]


def test_without_sample_files(sides):
    shutil.rmtree(f"{sides[1]}-bin")
    assert verdicts(*sides) == ["SAME", "SLOW", "MISSING"]
    assert "means were compared" in compare_runs(*sides).notes[-1]


def test_an_old_layout_has_only_the_mean_and_its_noise(sides):
    kept = ("gpu/mean", "stdev/relative", "sample_size")
    for side in sides:
        edit(side, lambda summary: summary if summary["tag"].endswith(kept) else None)
    assert verdicts(*sides) == ["AMBIGUOUS", "SLOW", "MISSING"]


@pytest.mark.parametrize("prefix", ["/gone/build/", "out/", "C:\\bench\\"])
def test_moved_folders(sides, prefix):
    sides[1].write_text(
        sides[1].read_text().replace('"new.json-', json.dumps(prefix)[:-1] + "new.json-")
    )
    renamed = sides[1].rename(sides[1].with_name("renamed.json"))
    assert not any("means" in note for note in compare_runs(sides[0], renamed).notes)


def test_a_copy_does_not_read_a_later_runs_samples(write_nvbench, tmp_path):
    kept = shutil.copy(write_nvbench(tmp_path / "out.json", {"x": TIMES}), tmp_path / "kept.json")
    assert verdicts(kept, write_nvbench(tmp_path / "out.json", {"x": TIMES * 1.5})) == ["SLOW"]


def test_two_programs_are_no_repeats_of_each_other(write_nvbench, tmp_path):
    for side, program, scale in (
        ("a", "sum", 1),
        ("a", "scan", 9),
        ("b", "sum", 2),
        ("b", "scan", 9),
    ):
        path = write_nvbench(tmp_path / side / f"{program}.json", {"x": TIMES * scale})
        argv = {"meta": {"argv": [f"{side}/bin/{program}"]}}
        path.write_text(json.dumps(json.loads(path.read_text()) | argv))
    assert verdicts(tmp_path / "a", tmp_path / "b") == ["SAME", "SLOW"]


def test_another_card_is_refused(sides, write_nvbench):
    write_nvbench(sides[1], {"x": TIMES}, card="Other")
    with pytest.raises(InputError, match=r"device\.name is 'Card' in base and 'Other' in new"):
        compare_runs(*sides)


def test_a_faster_clock_is_no_faster_code(sides, write_nvbench):
    write_nvbench(sides[1], {"x": TIMES / 1.1}, {"x": np.full(200, 1.98e9)})
    assert compare_runs(*sides).rows[0].hint == "SM clock +10.0%"
    assert verdicts(*sides, allow=["clocks"])[0] == "FAST"


@pytest.mark.parametrize(
    ("victim", "damage", "message"),
    [
        ("new.json", lambda data: data[:-40], "new.json"),
        ("new.json-bin/1.bin", lambda data: data[:-4], "promises 200 samples"),
        ("new.json-bin/1.bin", lambda data: b"\xff" * 4 + data[4:], "Sample 0 of copy .* is nan"),
    ],
)
def test_damaged_files(sides, victim, damage, message):
    path = sides[1].parent / victim
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        compare_runs(*sides)


@given(st.data(), st.sampled_from([None, [], {}, "", "nan", "inf", "-1", 0, 1e999, [1], "\0"]))
def test_any_wrong_value_gives_verdicts_or_a_message(write_nvbench, tmp_path, data, value):
    base, new = (write_nvbench(tmp_path / name, {"x": TIMES}) for name in ("a.json", "b.json"))
    document = node = json.loads(new.read_text())
    del document["meta"]
    while True:
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
        if not isinstance(node[key], dict | list) or not data.draw(st.integers(0, 9)):
            break
        node = node[key]
    node[key] = value
    new.write_text(json.dumps(document))
    try:
        table = compare_runs(base, new)
    except InputError:
        return
    assert table.rows[0].verdict in ("SAME", "AMBIGUOUS")
    assert "nan" not in table.to_text()


@pytest.mark.parametrize("with_samples", [True, False])
@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_public_rerun_of_unchanged_code(outside_data, tmp_path, order, with_samples):
    ignore = shutil.ignore_patterns(*() if with_samples else ["*-bin"])
    folder = shutil.copytree(
        outside_data / "nvbench", tmp_path / "copy", ignore=ignore, copy_function=shutil.copyfile
    )
    base, new = (folder / f"copy1d_run{number}.json" for number in order)
    found = [row.verdict for row in compare_runs(base, new).rows]
    assert (len(found), {"FAST", "SLOW"} & set(found)) == (36, set())

    def slowed(summary):
        if summary["tag"] == "nv/cold/time/gpu/mean":
            summary["data"][0]["value"] = str(float(summary["data"][0]["value"]) * 1.05)
        return summary

    edit(new, slowed)
    for file in folder.glob(f"{new.name}-bin/*"):
        (np.fromfile(file, "<f4") * np.float32(1.05)).tofile(file)
    found = [row.verdict for row in compare_runs(base, new).rows]
    print(f"{found.count('SLOW')} of 36 found")
    assert found.count("SLOW") >= 20
    assert "FAST" not in found


@pytest.mark.parametrize(
    ("rule", "counts"), [(nvbench_legacy, (2, 0, 20, 26)), (nvbench_robust, (0, 19, 5, 4))]
)
def test_nvbenchs_own_rules_on_the_public_rerun(outside_data, rule, counts):
    def states(number, slowdown=1.0):
        stem = outside_data / f"nvbench/copy1d_run{number}.json"
        for place in range(36):
            seconds, clocks = (
                np.fromfile(f"{stem}{kind}/{place}.bin", "<f4").astype(float)
                for kind in ("-bin", "-freqs-bin")
            )
            yield Samples(seconds * slowdown, clocks)

    unchanged = list(map(rule, states(1), states(2)))
    alarms = unchanged.count("FAST") + unchanged.count("SLOW")
    found = [list(map(rule, states(a), states(b, 1.05))).count("SLOW") for a, b in ((1, 2), (2, 1))]
    assert (alarms, unchanged.count("AMBIGUOUS"), *found) == counts


def test_spells_in_most_benchmarks_widen_the_rest(write_nvbench, tmp_path):
    spell = TIMES * np.repeat([1, 1.05], 100)
    for others, verdict in ((TIMES, "SLOW"), (spell, "AMBIGUOUS")):
        base, new = (
            write_nvbench(tmp_path / name, {"x": TIMES * by} | dict.fromkeys("abcd", others))
            for name, by in (("a.json", 1), ("b.json", 1.05))
        )
        table = compare_runs(base, new)
        assert table.rows[0].verdict == verdict
    assert "Most benchmarks were unsteady" in table.to_text()


def test_without_samples_a_wide_spread_may_be_a_spell(write_nvbench, tmp_path):
    for name, slow in (("a.json", 400), ("b.json", 1600)):
        write_nvbench(tmp_path / name, {"x": np.repeat([0.02, 0.021], [2000 - slow, slow])})
        shutil.rmtree(tmp_path / f"{name}-bin")
    assert compare_runs(tmp_path / "a.json", tmp_path / "b.json").rows[0].verdict == "AMBIGUOUS"


@pytest.mark.parametrize(
    ("kind", "clock", "device"), [("cpu_only", "cpu", "null"), ("batch", "gpu", "0")]
)
def test_states_without_a_cold_time_are_judged(write_nvbench, tmp_path, kind, clock, device):
    for name, by in (("a.json", 1), ("b.json", 2)):
        path = write_nvbench(tmp_path / name, {"x": TIMES * by})
        text = path.read_text().replace("nv/cold", f"nv/{kind}").replace("/gpu/", f"/{clock}/")
        path.write_text(text.replace('"device": 0', f'"device": {device}'))
    assert verdicts(tmp_path / "a.json", tmp_path / "b.json") == ["SLOW"]


def test_a_state_that_both_sides_skipped_is_named(sides, write_nvbench):
    write_nvbench(sides[0], {"x": TIMES, "z": None})
    assert "not measured on either side: copy [Case=z]." in compare_runs(*sides).to_text()
