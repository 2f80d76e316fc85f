import json
import os
import sys
import venv
from pathlib import Path

import nbformat
import pytest

import gpunb
from gpunb.app.running.plan.expansion import cases_for

RECORDING = """
import gpunb, helper, pandas
run = gpunb.start_run('mine', device='cpu')
run.add('t', pandas.DataFrame({'x': [helper.X], 'data': [open('da' + 'ta.txt').read()]}))
print('measured')
run.finish()
"""


def write_plan(*cases, **rest):
    Path("plan.yaml").write_text(json.dumps({"cases": cases, **rest}))
    return "plan.yaml"


def test_a_script_is_recorded_and_resumed(invoke, tmp_path):
    (tmp_path / "perf").mkdir()
    Path("perf/bench.py").write_text(RECORDING)
    Path("perf/helper.py").write_text("X = 1")
    Path("data.txt").write_text("a")
    run = "run", "perf/bench.py", "--out", "out"
    done = invoke(*run, "--", "--size", "5")
    assert done.exit_code == 0, done.output

    (notebook,) = Path("out").glob("*.ipynb")
    nbformat.validate(content := nbformat.read(notebook, 4))
    assert content.cells[0].outputs[0].text == "measured\n"
    (record,) = gpunb.load_runs(notebook).records
    assert (record["case"], record["parameters"]) == ("bench --size 5", {"arguments": "--size 5"})
    assert invoke("verify", "out").exit_code == 0

    def status(*arguments):
        return invoke(*run, "--resume", "--dry-run", "--", *arguments).output

    Path("perf/bench.py").write_text(f"{RECORDING}# A comment changes nothing.")
    assert "0 cases would run" in status("--size", "5")
    assert "1 case would run" in status("--size", "6")
    Path("perf/helper.py").write_text("X = 2")
    Path("data.txt").write_text("b")
    assert "data.txt, helper.py changed" in status("--size", "5")


def test_a_command_that_names_no_script_depends_on_the_tracked_sources(invoke, repository):
    repository.commit({"kernel.cu": "int a;", "README": "a"})
    run = "run", "--out", "../out", "--resume", "--", "true"
    invoke(*run)
    repository.write({"README": "b"})
    assert "finished already" in invoke(*run).output
    repository.write({"kernel.cu": "int b;"})
    assert "since kernel.cu changed" in invoke(*run).output


def test_commands_alternate_and_values_stay_text(invoke):
    words = ["sh", "-c", 'echo "$SIDE $0" >> log', "{size}"]
    case = {"command": words, "matrix": {"size": ["1.10", "$(touch pwned); x"]}, "repeats": 2}
    plan = write_plan(case, variants={side: {"env": {"SIDE": side}} for side in "ab"})
    assert invoke("run", plan, "--out", "out").exit_code == 0
    lines = Path("log").read_text().splitlines()
    assert "".join(line[0] for line in lines) == "ababbaba"
    assert {line[2:] for line in lines} == {"1.10", "$(touch pwned); x"}
    assert (
        "0 cases would run" in invoke("run", plan, "--out", "out", "--resume", "--dry-run").output
    )


def test_each_failure_is_named_and_the_rest_go_on(invoke):
    Path("unfinished.py").write_text("if False:\n    run = start_run('x')")
    plan = write_plan(
        {"command": "python -c 'raise KeyError(7)'"},
        {"command": "sh -c 'kill -SEGV $$'"},
        {"command": "sh -c 'echo begun; sleep 200'", "timeout": 1},
        {"command": "./absent"},
        {"script": "unfinished.py"},
        {"command": "true"},
    )
    done = invoke("run", plan, "--out", "out")
    causes = "KeyError: 7", "signal 11", "Timed out after 1 s", "no program", "left no record"
    assert [cause for cause in causes if cause not in done.output] == []
    assert (done.exit_code, "5 of 6 cases failed" in done.output) == (1, True)
    (timed_out,) = Path("out").glob("*sleep*.failed.ipynb")
    assert nbformat.read(timed_out, 4).cells[0].outputs[0].text == "begun\n"


def test_a_variant_has_its_own_packages_and_programs(invoke, monkeypatch):
    venv.create("env", symlinks=True)
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "library.py").write_text("WHOSE = 'variant'")
    Path("library.py").write_text("WHOSE = 'checkout'")
    Path("beside.py").touch()
    Path("bench.py").write_text("import beside, library; open('log', 'w').write(library.WHOSE)")
    invoke("run", write_plan({"script": "bench.py"}, variants={"a": "env"}), "--out", "out")
    assert Path("log").read_text() == "variant"
    if sys.prefix != sys.base_prefix:
        plan = write_plan({"command": "pytest"}, variants={"a": "env"})
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        assert "has no pytest of its own" in invoke("run", plan).output


def test_the_machines_own_sitecustomize_still_runs(invoke, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    Path("site/sitecustomize.py").write_text("THEIRS = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    done = invoke("run", "--", "python", "-c", "from sitecustomize import THEIRS")
    assert done.exit_code == 0, done.output


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"command": "a | b"}, "no shell runs it"),
        ({"command": "echo 'a"}, "cannot be split"),
        ({"command": []}, "a program and its arguments"),
        ({"command": "no-such-program"}, "there is no program"),
        ({"command": "true", "script": "a.py"}, "only one of them"),
        ({"command": "echo {m}", "parameters": {"n": 1}}, "has no {n}"),
        ({"script": "bench.py --fast"}, "Use `command:`"),
        ({"script": "absent.py"}, "absent.py"),
    ],
)
def test_a_bad_command_runs_nothing(invoke, case, message):
    done = invoke("run", write_plan(case), "--out", "out")
    assert (done.exit_code, message in done.output, Path("out").exists()) == (2, True, False)


def test_the_command_line(invoke):
    listing = invoke("run", "--repeats", 2, "--timeout", 9, "--dry-run", "--", "ls", "-p", "--")
    assert "[2/2] ls -p --, repeat 1: timeout 9 s" in listing.output
    assert invoke("run", "--dry-run", "--", "quick").output == invoke("run", "--dry-run").output
    assert "is no script" in invoke("run", "quick", "--", "a").output
    assert "after `--`" in invoke("run", "-p", "n", 1, "--", "ls").output
    assert cases_for(None, words=["echo", "{}", "|"])[0].command == ["echo", "{}", "|"]
