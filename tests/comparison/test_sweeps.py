import time

import numpy as np
import pytest

import gpunb


def naps(n, kind="plain"):
    return {"short": lambda: time.sleep(n / 1e4), "long": lambda: time.sleep(n / 1e3)}


def test_every_point_of_the_grid_is_measured():
    result = gpunb.sweep(naps, device="cpu", max_time=0.02, n=[1, 5], kind=["a", "b"])
    table = result.table
    assert len(table.drop_duplicates(["n", "kind", "contender"])) == len(table) == 8
    assert (table.query("contender == 'long'").eval("median >= n / 1000")).all()
    assert "short, b" in result.chart().to_json()


def test_a_baseline_gives_verdicts():
    table = gpunb.sweep(naps, baseline="long", device="cpu", n=[10]).table.set_index("contender")
    assert table["verdict"].dropna().to_dict() == {"short": "FAST"}


def test_running_out_of_memory_loses_only_that_point(device):
    xp = gpunb.device.resolve_device(device).xp

    def make_case(n):
        x = xp.ones(n, np.float32)
        return {"fine": lambda: x + 1, "greedy": lambda: xp.ones(2**50, np.uint8)}

    result = gpunb.sweep(make_case, device=device, max_time=0.02, n=[1000, 2**48, 2000])
    fitted = result.table.query("status == 'ok'")
    assert fitted[["n", "contender"]].to_numpy().tolist() == [[1000, "fine"], [2000, "fine"]]
    assert (result.table["status"] == "out of memory").sum() == 3

    run = gpunb.start_run("sweep", device=device)
    run.add("times", result)
    kept = gpunb.load_runs(run.finish().path).table("times")
    np.testing.assert_array_equal(kept["median"], result.table["median"])
    assert kept["n"].tolist() == result.table["n"].tolist()


@pytest.mark.gpu
def test_pytorch_running_out_of_memory():
    torch = pytest.importorskip("torch")

    def make_case(n):
        x = torch.ones(n, device="cuda", dtype=torch.bfloat16)
        return {"add": lambda: x + x, "double": lambda: 2 * x}

    table = gpunb.sweep(make_case, baseline="add", check=True, max_time=0.1, n=[2**42, 999]).table
    assert table["status"].tolist() == ["out of memory", "ok", "ok"]
    assert set(table["source"].dropna()) == {"gpu"}


def test_the_others_are_measured_when_the_baseline_does_not_fit():
    contenders = {"fine": int, "greedy": lambda: np.ones(2**50)}
    result = gpunb.sweep(lambda: contenders, baseline="greedy", device="cpu", max_time=0.02)
    assert result.table["status"].tolist() == ["out of memory", "ok"]


def test_tolerances_reach_the_check():
    options = {"baseline": "a", "check": True, "device": "cpu", "max_time": 0.02}
    contenders = {"a": lambda: 1.0, "b": lambda: 1.001}
    assert len(gpunb.sweep(lambda: contenders, rtol=0.01, **options).table) == 2
    with pytest.raises(gpunb.CheckFailed):
        gpunb.sweep(lambda: contenders, **options)


def test_other_errors_are_not_swallowed():
    def broken():
        raise RuntimeError("illegal address")

    with pytest.raises(RuntimeError, match="illegal address"):
        gpunb.sweep(lambda: {"broken": broken}, device="cpu")


@pytest.mark.parametrize(
    ("make_case", "options", "message"),
    [
        (naps, {"n": 3}, "must be a list"),
        (naps, {"n": []}, "must be a list"),
        (naps, {"n": [1], "baseline": "lung"}, "Did you mean 'long'"),
        (naps, {"n": [1], "check": True}, "needs a baseline"),
        (naps, {"size": [1]}, "make_case must take"),
        (lambda median: {}, {"median": [1]}, "Rename the axis"),
        (lambda n: print, {"n": [1]}, "dict of functions"),
    ],
)
def test_mistakes(make_case, options, message):
    with pytest.raises(ValueError, match=message):
        gpunb.sweep(make_case, device="cpu", **options)


def test_the_base_that_is_shown_is_the_one_that_the_verdict_used():
    result = gpunb.sweep(naps, baseline="long", device="cpu", max_time=0.2, n=[10])
    base, new = result.table.to_dict("records")
    assert base["median"] == new["base_median"]
    assert repr(result).count(str(round(base["median"] * 1e6, 2))) == 2


@pytest.mark.parametrize("baseline", [None, "sum", "broken"])
def test_a_contender_that_raises_costs_only_its_row(baseline):
    def make_case(n):
        return {"sum": np.sum, "broken": lambda x: x[n], "also": sum, "inputs": (np.ones(3),)}

    options = {"baseline": baseline, "check": bool(baseline), "device": "cpu", "max_time": 0.01}
    with pytest.warns(UserWarning, match="broken.* failed: IndexError"):
        result = gpunb.sweep(make_case, n=[5], **options)
    status = result.table.set_index("contender")["status"]
    assert (status["sum"], status["also"], status["broken"][:18]) == (
        "ok",
        "ok",
        "failed: IndexError",
    )
    assert ("so this is unchecked" in repr(result)) == (baseline == "broken")
    run = gpunb.start_run("mine", device="cpu")
    run.add("sweep", result)
    assert run.table("sweep")["status"].dropna().tolist() == [status["broken"]]


def test_inputs_is_still_free_as_the_name_of_an_axis_or_a_contender():
    result = gpunb.sweep(lambda inputs: {"inputs": int}, device="cpu", max_time=0.01, inputs=[1])
    assert result.table[["inputs", "contender", "status"]].to_numpy().tolist() == [
        [1, "inputs", "ok"]
    ]


def test_warnings_are_shown_with_the_table(capsys):
    doubtful = gpunb.Measurement(np.ones(3), "wall", "cpu", "x", ["It drifted."])
    result = gpunb.Sweep(["n"], [({"n": n, "contender": "a"}, doubtful) for n in (1, 2)])
    result._ipython_display_()
    for shown in (repr(result), capsys.readouterr().out):
        assert "Warning (a, n=1; a, n=2): It drifted." in shown
