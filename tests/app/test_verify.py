import json

import nbformat
import pytest
from nbclient import NotebookClient

CELLS = [
    "size = 1",
    "%time twice = 2 * size",
    "import gpunb\nrun = gpunb.start_run('mine', device='cpu')\nrun.check('sums', twice == 2)",
    "run.finish()",
]


@pytest.fixture
def sample(project):
    """Made by `gpunb run`, from a notebook whose source named a file in the home folder."""
    return json.loads((project / "tests/samples/batch-v1.ipynb").read_text())


@pytest.fixture
def verify(invoke, tmp_path):
    def run(notebook):
        text = notebook if isinstance(notebook, str) else json.dumps(notebook)
        (tmp_path / "theirs.ipynb").write_text(text)
        done = invoke("verify", "theirs.ipynb")
        return done.exit_code, done.output

    return run


def test_a_whole_notebook(verify, sample):
    status, output = verify(sample)
    assert (status, output.splitlines()[0]) == (0, "theirs.ipynb: OK")
    for words in ("whole and unedited", "CPU: ", "passed: sums", "5 of 5 code", "no signature"):
        assert words in output


def code_cell(source):
    return {"cell_type": "code", "source": source, "outputs": [], "execution_count": None}


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda cells: cells[0].update(source="size = 9"), 1, "code cell 1 (size = 9): edited"),
        (lambda cells: cells[2].update(source="path = '~/other'"), 1, "code cell 3"),
        (lambda cells: cells.pop(2), 1, "a cell was removed"),
        (lambda cells: cells.insert(0, cells.pop(2)), 0, "out of order"),
        (lambda cells: cells.insert(0, code_cell("x = 1")), 0, "Never ran"),
        (lambda cells: cells.append(code_cell("open('ran', 'w')")), 0, "1 cell after the record"),
        (lambda cells: [cell.update(outputs=[]) for cell in cells], 2, "stripped"),
        (lambda cells: cells[-1].update(outputs=[]), 2, "holds no record"),
    ],
)
def test_changed_cells(verify, sample, tmp_path, change, status, words):
    change(sample["cells"])
    found, output = verify(sample)
    assert (found, words in output, (tmp_path / "ran").exists()) == (status, True, False)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda text: text.replace('ok\\":true', 'ok\\":false'), 1, "edited or damaged"),
        (lambda text: text.replace('version\\":1', 'version\\":2'), 2, "Upgrade gpunb"),
        (lambda text: text.replace('"error": null', '"error": "Late."'), 1, "FAILED: Late."),
        (lambda text: text.replace('"nbformat": 4', '"nbformat": 5'), 2, "newer than 4"),
        (lambda text: "<!DOCTYPE html>" + text, 2, "is a web page"),
        (lambda text: text[:-50], 2, "cut short"),
        (lambda text: "[" * 101 + "]" * 101, 2, "100 levels"),
        (lambda text: "\ufeff" + text.replace("\\n", "\\r\\n"), 0, ": OK\n"),
    ],
)
def test_changed_text(verify, sample, change, status, words):
    found, output = verify(change(json.dumps(sample)))
    assert (found, words in output) == (status, True)


@pytest.mark.parametrize(
    ("order", "warning"),
    [([0, 1, 2, 3], None), ([0, 1, 0, 2, 3], "out of order"), ([0, 0, 1, 2, 3], "more than once")],
)
def test_cells_run_by_hand(verify, order, warning):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    client = NotebookClient(notebook, kernel_name="python3")
    client.reset_execution_trackers()
    with client.setup_kernel():
        for place in order:
            client.execute_cell(notebook.cells[place], place)
    status, output = verify(notebook)
    assert (status, "warning" in output, (warning or "") in output) == (0, bool(warning), True)


def test_a_cell_that_was_changed_run_and_changed_back(verify):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.cells.insert(3, nbformat.v4.new_code_cell("run.add('t', gpunb.measure(int))"))
    client = NotebookClient(notebook, kernel_name="python3")
    client.reset_execution_trackers()
    with client.setup_kernel():
        for place, size in [(0, 1), (1, 1), (2, 1), (0, 5), (3, 5), (4, 1)]:
            notebook.cells[0].source = f"size = {size}"
            client.execute_cell(notebook.cells[place], place)
    assert "parameters have changed since start_run" in notebook.cells[3].outputs[0].text
    status, output = verify(notebook)
    assert (status, "code cell 1 (size = 1): edited" in output) == (1, True)


def test_every_path_is_examined(invoke, project, tmp_path):
    (tmp_path / "empty").mkdir()
    paths = project / "notebooks/summary.ipynb", project / "tests/samples/batch-v1.ipynb"
    assert invoke("verify", *paths).exit_code == 0
    done = invoke("verify", "empty", "absent.json", *paths)
    assert (done.exit_code, "1 of 3 files passed" in done.output) == (2, True)


def test_a_record_from_before_cells_were_listed(invoke, project):
    done = invoke("verify", project / "tests/samples/notebook-v1.ipynb")
    assert (done.exit_code, "source cannot be checked" in done.output) == (0, True)


def test_the_reference_evidence_passes(invoke, project):
    assert invoke("verify", project / "data/reference").exit_code == 0
