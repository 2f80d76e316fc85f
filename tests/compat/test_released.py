"""What was released keeps working. The samples are 0.1.0's, and are never edited."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

import gpunb
from gpunb.app.cli import main
from gpunb.app.running.plan.parameters import declared_by

RELEASED = Path(__file__).parents[1] / "samples/released-0.1.0"
NOTEBOOKS = sorted(path.stem for path in RELEASED.glob("notebooks/*.ipynb"))


def lines_of(name):
    return (RELEASED / name).read_text().splitlines()


def imported(module):
    """As `from package import module` gives it, which a function of that name would hide."""
    package, _, name = module.rpartition(".")
    return getattr(__import__(package, fromlist=[name]), name) if package else gpunb


def assert_takes_the_same_calls(function, signature):
    then = eval(f"lambda {signature[1:-1]}: None")
    old, new = (inspect.signature(each).parameters for each in (then, function))
    for place, (name, was) in enumerate(old.items()):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            assert was.kind in [now.kind for now in new.values()], name
            continue
        assert new[name].kind == was.kind, name
        assert was.kind == was.KEYWORD_ONLY or list(new)[place] == name
        if was.default is ...:  # It is no literal.
            assert new[name].default is not was.empty, name
        elif was.default is not was.empty:
            assert new[name].default == was.default, name
    for name, now in new.items():
        is_variadic = now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        assert name in old or is_variadic or now.default is not now.empty, name


@pytest.mark.parametrize("line", lines_of("names.txt"), ids=lambda line: line.partition("(")[0])
def test_a_name_resolves_with_its_arguments(line):
    place, bracket, arguments = line.partition("(")
    module, _, names = place.partition(":")
    name, _, member = names.partition(".")
    found = getattr(importlib.import_module(module), name)
    if member and not hasattr(found, member):
        assert any(member in inspect.get_annotations(base) for base in found.__mro__)
    elif bracket:
        assert_takes_the_same_calls(getattr(found, member) if member else found, f"({arguments}")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebooks_modules_are_not_hidden_by_newer_names(name):
    listed = {line.partition(":")[0] for line in lines_of("names.txt")}
    cells = declared_by(RELEASED / f"notebooks/{name}.ipynb").content["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            for module in listed & {f"{node.module}.{alias.name}" for alias in node.names}:
                assert imported(module) is importlib.import_module(module)


@pytest.mark.parametrize("line", lines_of("commands.txt"))
def test_a_command_keeps_its_flags(line):
    command, *flags = line.split()
    assert set(flags) <= {flag for each in main.commands[command].params for flag in each.opts}


def test_plans_and_presets_keep_their_names(project):
    files = [project / "parameters" / name for name in lines_of("parameter-files.txt")]
    assert [file for file in files if not file.is_file()] == []


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_keeps_its_parameters(name, project):
    then, now = (declared_by(root / f"notebooks/{name}.ipynb") for root in (RELEASED, project))
    assert {key: now.defaults[key] for key in then.defaults} == then.defaults


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_released_notebook_runs_unchanged(name, device, run_notebook):
    notebook, preset = RELEASED / f"notebooks/{name}.ipynb", RELEASED / f"presets/{name}.yaml"
    if name == "summary":
        examples = [str(file) for file in RELEASED.parent.glob("*record-v1.json*")]
        executed = run_notebook(notebook, preset, paths=examples)
        assert gpunb.charts.VEGA_LITE in executed.read_text()
    else:
        (record,) = gpunb.load_runs(run_notebook(notebook, preset, device=device)).records
        assert (record["experiment"], record["status"]) == (name, "complete")
        assert record["device"]["kind"] == device
