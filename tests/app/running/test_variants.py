import json
import site
import sysconfig
import venv
from pathlib import Path

import pytest

import gpunb
from gpunb.app import summary

TIMING = """
import library, numpy, os
run.add_subject(library)
times = numpy.full(9, library.SECONDS * (1 + os.getpid() % 7 * 1e-4))
run.add('time', gpunb.Measurement(times, 'wall', 'cpu', 'made up'), flag=os.getenv('FLAG') == '$x')
"""


def make_environment(folder, library):
    """It has a library of its own, and borrows the rest from this one."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    borrowed = (f"site.addsitedir({path!r})" for path in site.getsitepackages())
    (packages / "borrowed.pth").write_text("; ".join(["import site", *borrowed]))
    (packages / "library.py").write_text(library)
    return packages / "library.py"


def test_variants_alternate_in_their_own_environments(
    invoke, write_case, write_plan, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", ".", prepend=":")
    make_environment(tmp_path / "old env", "SECONDS = 1.0")
    newer = make_environment(tmp_path / "new", "SECONDS = 1.5")
    (tmp_path / "library.py").write_text("raise ImportError('the checkout must not win')")
    (tmp_path / "beside.py").touch()
    write_case("n = 1", f"import beside{TIMING}")
    flag = {"env": {"FLAG": "$x"}}
    variants = {"base": {"python": "old env"} | flag, "new": {"python": "new/bin/python"} | flag}
    arguments = "run", write_plan(variants, repeats=3), "--out", "out"
    done = invoke(*arguments)
    assert done.exit_code == 0, done.output

    runs = gpunb.load_runs("out")
    assert " ".join(runs.table("time")["variant"]) == "base new new base base new"
    assert runs.table("time")["flag"].all()
    assert [len(section.runs) for section in summary.sections(runs)] == [3, 3]
    (row,) = json.loads(invoke("compare", "out/base", "out/new", "--json").output)
    assert (row["verdict"], row["ratio"]) == ("SLOW", pytest.approx(1.5, 0.01))
    newer.write_text("SECONDS = 1.25")
    listing = invoke(*arguments, "--resume", "--dry-run").output
    assert (listing.count(": finished"), listing.count(": library changed")) == (3, 3)
    invoke(*arguments, "--resume")
    (row,) = json.loads(invoke("compare", "out/base", "out/new", "--json").output)
    assert (row["new_runs"], row["ratio"]) == (3, pytest.approx(1.25, 0.01))
    assert len(gpunb.load_runs("out/new")) == 6


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ({"a": "nowhere"}, "no working Python"),
        ({"a": "bare"}, "has no ipykernel"),
        ({"../a": None}, "names a folder"),
        ({"a": {"pyhton": "x"}}, "Did you mean 'python'"),
        ({"a": {"env": {"A=B": "x"}}}, "environment variable"),
        ({"a": {"env": {"CUDA_VISIBLE_DEVICES": 1}}}, "use --gpu"),
        (["a", "b"], "lines of `name: value`"),
    ],
)
def test_a_bad_variant_runs_nothing(
    invoke, write_case, write_plan, tmp_path, monkeypatch, variants, message
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "bare", symlinks=True)
    write_case("n = 1")
    done = invoke("run", write_plan(variants), "--out", "out")
    assert (done.exit_code, message in done.output, (tmp_path / "out").exists()) == (2, True, False)
