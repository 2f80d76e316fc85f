import pytest
import yaml

from gpunb.app.running.plan.expansion import cases_for
from gpunb.record.jupyter import parameter_names

CELL = """
count = 3  # a comment with = in it
rate: float = 1
label, flag = "a", False
sizes = [1, 2]
anything = None
"""


@pytest.fixture
def notebook(write_notebook):
    return str(write_notebook(CELL))


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("rate", "1e-3", 0.001),
        ("rate", "'2'", 2.0),
        ("count", "1e6", 1_000_000),
        ("count", "010", 10),
        ("flag", "true", True),
        ("flag", "No", False),
        ("label", "12.10", "12.10"),
        ("label", "no", "no"),
        ("sizes", "[1e3, 10_000]", [1000, 10_000]),
        ("anything", "{a: [1e-3, x]}", {"a": [0.001, "x"]}),
    ],
)
def test_values_take_the_declared_type(notebook, tmp_path, name, text, value):
    (tmp_path / "p.yaml").write_text(f"{name}: {text}")
    for (case,) in (
        cases_for(notebook, [str(tmp_path / "p.yaml")]),
        cases_for(notebook, [], [(name, text)]),
    ):
        assert case.parameters == {name: value}
        assert type(case.parameters[name]) is type(value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cuont", "1", "Did you mean 'count'"),
        ("count", "2.5", "whole number"),
        ("count", "true", "whole number"),
        ("count", "2**20", "whole number"),
        ("rate", "0,5", "a point for decimals"),
        ("flag", "1", "true or false"),
        ("sizes", "4", "a list"),
        ("sizes", "[1, x]", r"sizes\[1\]"),
        ("sizes", "[10,000]", "not 10,000"),
    ],
)
def test_bad_values_are_refused(notebook, name, text, message):
    with pytest.raises(ValueError, match=message):
        cases_for(notebook, [], [(name, text)])


def test_a_plan_expands_in_order_of_precedence(notebook, tmp_path):
    (tmp_path / "big.yaml").write_text("count: 9\nrate: 9\nlabel: preset")
    (tmp_path / "plan.yaml").write_text(
        """
cases:
  - notebook: mine.ipynb
    preset: big.yaml
    parameters: {rate: 0.5}
    matrix: {count: [1, 2], flag: [yes, no]}
    repeats: 2
    timeout: 1e2
  - notebook: retrieval
"""
    )
    *mine, ours = cases_for(str(tmp_path / "plan.yaml"), [], [("flag", "on"), ("k", "4")])
    assert [(case.name, case.repeat) for case in mine] == [
        (f"mine-big-count={count}", repeat) for repeat in (0, 1) for count in (1, 2)
    ]
    assert mine[1].parameters == {"count": 2, "rate": 0.5, "label": "preset", "flag": True}
    assert (mine[0].timeout, ours.parameters) == (100, {"k": 4})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("k: 3", "If it is a preset"),
        ("cases: []", "must be a list"),
        ("cases: [{notebook: retreival}]", "Did you mean 'retrieval'"),
        ("cases: [{notebook: retrieval, preset: smal}]", "Did you mean 'small'"),
        ("cases: [{notebook: retrieval, repeat: 2}]", "Did you mean 'repeats'"),
        ("cases: [{notebook: retrieval, repeats: 1e9}]", "past 100,000 cases"),
        ("cases: [{notebook: retrieval, matrix: {k: 3}}]", "must be a list"),
        ("cases: [{preset: small}]", "needs a line"),
    ],
)
def test_bad_plans(tmp_path, text, message):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        cases_for(str(tmp_path / "plan.yaml"))


def test_our_plans_are_valid_and_plain_papermill_reads_our_presets_alike(project):
    assert all(cases_for(str(plan)) for plan in project.glob("parameters/*.yaml"))
    for preset in project.glob("parameters/*/*.yaml"):
        (case,) = cases_for(preset.parent.name, [preset.stem])
        assert case.parameters == yaml.safe_load(preset.read_text())


def test_an_included_plan_takes_paths_from_its_own_folder(notebook, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/big.yaml").write_text("count: 9")
    inner = {"cases": [{"notebook": notebook, "preset": "big.yaml", "repeats": 2}]}
    (tmp_path / "more/inner.yaml").write_text(yaml.safe_dump(inner))
    outer = {"cases": [{"notebook": notebook}, {"plan": "more/inner.yaml"}]}
    (tmp_path / "outer.yaml").write_text(yaml.safe_dump(outer))
    cases = cases_for(str(tmp_path / "outer.yaml"), [], [("rate", "2")])
    assert [case.parameters for case in cases] == [{"rate": 2.0}] + [{"count": 9, "rate": 2.0}] * 2


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{plan: plan.yaml}", "includes a plan"),
        ("{plan: quick, repeats: 2}", "stand alone"),
        ("{plan: quik}", "Did you mean 'quick'"),
    ],
)
def test_a_plan_that_cannot_be_included(tmp_path, entry, cause):
    (tmp_path / "plan.yaml").write_text(f"cases: [{entry}]")
    with pytest.raises(ValueError, match=cause):
        cases_for(str(tmp_path / "plan.yaml"))


@pytest.mark.parametrize("plan", ["quick", "full"])
def test_our_plans_cover_every_released_experiment(project, plan):
    released = project.glob("tests/samples/released-0.1.0/notebooks/*.ipynb")
    experiments = {path.stem for path in released} - {"summary"}
    assert {case.name.partition("-")[0] for case in cases_for(plan)} >= experiments


def test_letter_case_does_not_matter(tmp_path):
    clean = "cases: [{notebook: boosting, preset: small, matrix: {sketch: [full, proj]}}]"
    (tmp_path / "clean.yaml").write_text(clean)
    (tmp_path / "typed.yaml").write_text(clean.title())
    clean, typed = (
        [(c.name, c.parameters) for c in cases_for(str(tmp_path / name), [], [(key, "3")])]
        for name, key in (("clean.yaml", "seed"), ("typed.yaml", "SEED"))
    )
    assert typed == clean


def test_names_that_differ_only_in_case_stay_apart(write_notebook):
    notebook = str(write_notebook("n = 1\nN = 2\nlabel = 'a'"))
    (case,) = cases_for(notebook, [], [("N", "3"), ("Label", "Red")])
    assert case.parameters == {"N": 3, "label": "Red"}
    with pytest.raises(ValueError, match="label is set twice"):
        cases_for(notebook, [], [("label", "b"), ("Label", "c")])


def test_a_mapping_whose_keys_would_change_is_refused(write_notebook):
    with pytest.raises(ValueError, match="turn into text"):
        cases_for(str(write_notebook("w = {1: 0.5}")), [], [("w", "{1: 0.25}")])


@pytest.mark.parametrize(
    ("cell", "text", "value"),
    [
        ("x = 16\nhere = !pwd", "1e3", 1000),
        ("x = 16\nif x > 32:\n    %env WIDE=1\n    !echo wide\nlen?", "8", 8),
        ("%%time\n\nx = 'a'\n!true", "007", "007"),
        ("%time x = 1.5", "2", 2.0),
        ("  x = 'a'\n  y = 2", "1.10", "1.10"),
        ("x = (7\n% 4)\nawait y", "1e1", 10),
        ("try:\n    x = 4\nexcept OSError:\n    x = 8", "1e1", 10),
        ("y = x = ('a', 'b')", "[1, 2]", ["1", "2"]),
        ("y, (z, x) = 1, (2, 0.5)", "3", 3.0),
        ("y = 4\nx = y * 2**20", "1e6", 1_000_000),
        ("x = 2**20", "0.5", 0.5),
        ("x = 1 / 3", "1", 1.0),
        ("x = float('inf')", "-inf", float("-inf")),
        ("x = [2**n for n in range(3)]", "[1]", [1]),
        ("x = list(range(3))", "[1e3]", [1000]),
        ("x = os.environ.get('TAG', 'a')", "12.10", "12.10"),
        ("x = Path('data') / 'a'", "2026", "2026"),
        ("x: str | None = None", "007", "007"),
        ("x: str | None = None", "null", None),
        ("x: 'Optional[int]' = None", "1e3", 1000),
        ("x: list[str] = []", "[1.10, no]", ["1.10", "no"]),
        ("x: list[float] = [1]", "[0.5]", [0.5]),
        ("x: bool", "no", False),
        ("x = 1  # type: float", "0.5", 0.5),
        ('x = 1  # @param {type:"number"}', "0.5", 0.5),
        ("x = {'tag': 'a', 'rate': 0.5}", "{tag: 007, rate: 1}", {"tag": "007", "rate": 1.0}),
        ("x = 1", "1e23", 10**23),
        ("x = 0x0F", "0xFF", 255),
    ],
)
def test_cells_as_people_write_them(write_notebook, cell, text, value):
    (case,) = cases_for(str(write_notebook(cell)), [], [("x", text)])
    assert repr(case.parameters["x"]) == repr(value)


def test_what_a_command_prints_is_no_recorded_parameter(write_notebook):
    cell = "# Parameters\nn = 1\ntoken = !cat secret\ndef f():\n    local = 1"
    (case,) = cases_for(str(write_notebook(cell)))
    assert (case.values, parameter_names([cell])) == ({"n": 1}, ["n"])
    with pytest.raises(ValueError, match="no parameter 'local'"):
        cases_for(str(write_notebook(cell)), [], [("local", "2")])


def test_a_cell_that_ipython_would_refuse(write_notebook):
    with pytest.raises(ValueError, match=r"is not Python: .* line 2"):
        cases_for(str(write_notebook("!true\nx = = 1")))
