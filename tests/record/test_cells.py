"""The record follows what a person last saw, however they edit and run the cells."""

import nbformat
import pytest
from nbclient import NotebookClient

import gpunb

PARAMETERS = "# Parameters\nk = 10\nlabel = 'a'"
START = "import gpunb, numpy, pandas, time\nrun = gpunb.start_run('mine', device='cpu')"
DEFINE = "def new():\n    return 1.0\n\nrun.add_subject(new)"
CHECK = "run.add_input('x', numpy.full(2, new()))\nrun.check('it is positive', new() > 0)"
MEASURE = """for n in (1, 2):
    run.add('time', gpunb.Measurement(numpy.full(9, new()), 'wall', 'cpu', 'x'), n=n)
run.table('time')['median'].tolist()"""
TABLE = "run.add('recall', pandas.DataFrame({'k': [k]}))"
FINISH = "run.finish()"
CELLS = {
    "parameters": PARAMETERS,
    "start": START,
    "define": DEFINE,
    "check": CHECK,
    "measure": MEASURE,
    "table": TABLE,
    "finish": FINISH,
}


class Notebook:
    def __init__(self, kernel, folder):
        self.kernel, self.cells, self._folder = kernel, dict(CELLS), folder

    def run(self, names, **options):
        return [self.kernel.run(self.cells[name], name, **options) for name in names.split()][-1]

    def edit(self, name, old, new):
        assert old in self.cells[name]
        self.cells[name] = self.cells[name].replace(old, new)

    def records(self):
        return gpunb.load_runs(self._folder).records if self._folder.exists() else []

    def last(self, table, column):
        assert self.records()[-1]["status"] == "complete"
        return gpunb.Runs(self.records()[-1:]).table(table)[column].tolist()

    def cells_to_run_again(self):
        """Finishing must save nothing, and show no traceback."""
        before, shown = self.records(), self.run("finish", may_fail=True)
        assert (self.records(), shown.partition(":")[0]) == (before, "The run was not saved")
        named = [line.partition("] ")[2][:40] for line in shown.splitlines() if "] " in line]
        return [name for text in named for name, code in self.cells.items() if text in code]


@pytest.fixture(params=["with ids", "without"])
def notebook(request, live_kernel, runs_folder):
    live_kernel.has_ids = request.param == "with ids"
    opened = Notebook(live_kernel, runs_folder)
    opened.run("parameters start define check measure table")
    return opened


def counts(record):
    return [len(record[part]) for part in ("subject", "inputs", "checks", "results")]


def test_a_cell_replaces_what_it_added_whether_edited_or_not(notebook):
    assert notebook.run("define check measure table measure measure") == "[1.0, 1.0]"
    notebook.edit("measure", "(1, 2)", "(2, 3, 4)")
    notebook.edit("table", "[k]", "[k, k + 1]")
    notebook.run("table measure finish finish")
    (record,) = notebook.records()
    assert counts(record) == [1, 1, 1, 4]
    assert (notebook.last("time", "n"), notebook.last("recall", "k")) == ([2, 3, 4], [10, 11])
    assert [entry["name"] for entry in record["results"]] == ["time"] * 3 + ["recall"]


def test_other_cells_append(notebook):
    notebook.cells["copy"] = MEASURE.replace("(1, 2)", "(3, 4)")
    notebook.cells["other"] = "more = {'k': [7]}\nframe = pandas.DataFrame(more)\n"
    notebook.cells["other"] += "for _ in range(2):\n    run.add('recall', frame)"
    notebook.run("copy other finish")
    assert notebook.last("time", "n") == [1, 2, 3, 4]
    assert notebook.last("recall", "k") == [10, 7, 7]


def test_results_of_an_earlier_subject_never_pass_as_current(notebook):
    notebook.edit("define", "1.0", "2.0")
    notebook.run("define measure")
    assert notebook.cells_to_run_again() == ["check", "table"]
    notebook.run("check table finish")
    (record,) = notebook.records()
    assert (counts(record), notebook.last("time", "median")) == ([1, 1, 1, 3], [2.0, 2.0])
    assert "2.0" in record["subject"][0]["source"]


def test_a_subject_is_followed_to_another_cell_but_its_comments_are_not(notebook):
    notebook.cells["again"] = "def new():\n    return 1.0  # the same"
    notebook.run("again finish")
    notebook.edit("again", "1.0", "3.0")
    notebook.run("again")
    assert notebook.cells_to_run_again() == ["check", "measure", "table"]
    notebook.run("check measure table finish")
    assert "3.0" in notebook.records()[-1]["subject"][0]["source"]


def test_a_subject_that_changes_on_disk(notebook, tmp_path):
    (tmp_path / "kernel.cu").write_text("int a;")
    notebook.edit("define", "add_subject(new)", "add_subject(new, 'kernel.cu')")
    notebook.run("define check measure table")
    (tmp_path / "kernel.cu").write_text("int b;")
    assert notebook.cells_to_run_again() == ["define", "check", "measure", "table"]
    notebook.run("define check measure table finish")
    assert counts(notebook.records()[-1]) == [2, 1, 1, 3]


def test_results_of_earlier_parameters_never_pass_as_current(notebook):
    notebook.edit("parameters", "10", "5")
    assert "parameters have changed" in notebook.run("parameters table")
    assert notebook.cells_to_run_again() == ["start", "check", "measure", "table"]
    notebook.edit("parameters", "5", "10")
    notebook.run("parameters")
    assert notebook.cells_to_run_again() == ["table"]
    notebook.edit("parameters", "10", "5")
    shown = notebook.run("parameters start define check table finish")
    assert "not in this record" in shown
    assert ("run.add('time'" in shown, "run.add('recall'" in shown) == (True, False)
    assert "not in this record" not in notebook.run("measure finish")
    assert (notebook.records()[-1]["parameters"]["k"], notebook.last("recall", "k")) == (5, [5])


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_interrupted_cell_counts_until_it_has_run_in_full(notebook, is_edited):
    notebook.edit("measure", "n=n)", "n=n)\n    print(n, flush=True); time.sleep(pause)")
    notebook.kernel.run("pause = 60")
    assert "KeyboardInterrupt" in notebook.run("measure", interrupt=True)
    assert "interrupted, so run again" in notebook.run("finish")
    notebook.edit("measure", "(pause)", "(0)") if is_edited else notebook.kernel.run("pause = 0")
    notebook.run("measure finish")
    assert [record["status"] for record in notebook.records()] == ["interrupted", "complete"]
    assert notebook.last("time", "n") == [1, 2]


def test_a_cell_that_raised_is_named_but_a_scratch_cell_is_not(notebook):
    notebook.kernel.run("undefined", may_fail=True)
    notebook.edit("measure", "n=n)", "n=n // (2 - n))")
    notebook.run("measure", may_fail=True)
    assert notebook.cells_to_run_again() == ["measure"]
    notebook.cells["measure"] = MEASURE
    notebook.run("measure finish")
    assert notebook.last("time", "n") == [1, 2]


def test_after_a_failed_check_or_finish_the_work_goes_on_in_a_new_record(notebook, runs_folder):
    notebook.run("finish")
    (first_file,) = runs_folder.iterdir()
    first = first_file.read_bytes()
    notebook.edit("define", "1.0", "-1.0")
    assert "Check failed" in notebook.run("define check", may_fail=True)
    assert ": failed" in notebook.run("measure table finish")
    notebook.edit("define", "-1.0", "4.0")
    notebook.run("define check measure table finish finish")
    *earlier, last = notebook.records()
    assert [record["status"] for record in earlier] == ["complete", "failed", "failed"]
    assert last["continues"] == [record["run_id"] for record in earlier]
    assert (counts(last), notebook.last("time", "median")) == ([1, 1, 1, 3], [4.0, 4.0])
    assert first_file.read_bytes() == first


def test_with_ids_alike_cells_stay_apart_and_a_deleted_one_goes(live_kernel, runs_folder):
    notebook = Notebook(live_kernel, runs_folder)
    notebook.cells |= {"twin": TABLE, "captured": f"%%capture\n{TABLE}\n{TABLE}"}
    notebook.cells |= {"second": DEFINE.replace("1.0", "2.0"), "measure2": MEASURE}
    notebook.run("parameters start define measure second measure2 table twin captured captured")
    notebook.run("finish")
    assert counts(notebook.records()[-1]) == [2, 0, 0, 8]
    notebook.edit("table", TABLE, "pass")
    notebook.run("table")
    notebook.run("finish", deletedCells=["captured"])
    assert notebook.last("recall", "k") == [10]


def test_a_program_that_runs_straight_down_appends(runs_folder, write_notebook, command):
    cells = ["k = 1", START, TABLE, TABLE.replace("[k]", "[k + 1]"), "k = 7", TABLE + " ", FINISH]
    path = write_notebook(*cells)
    assert (
        command(path, path.with_name("out.ipynb"), "-k", "python3", module="papermill").returncode
        == 0
    )
    cells[-2] += "# not the same cell"
    NotebookClient(nbformat.read(write_notebook(*cells), 4), kernel_name="python3").execute()
    assert gpunb.load_runs(runs_folder).table("recall")["k"].tolist() == [1, 2, 7] * 2


def test_a_subject_may_be_declared_after_it_was_measured(live_kernel, runs_folder):
    notebook = Notebook(live_kernel, runs_folder)
    notebook.cells["define"], notebook.cells["declare"] = DEFINE.split("\n\n")
    notebook.run("parameters start define measure declare finish")
    notebook.edit("define", "1.0", "2.0")
    notebook.run("define declare")
    assert notebook.cells_to_run_again() == ["measure"]


def test_a_later_subject_does_not_outdate_what_was_measured_for_another(live_kernel, runs_folder):
    notebook = Notebook(live_kernel, runs_folder)
    notebook.cells["later"] = DEFINE.replace("new", "other")
    notebook.run("parameters start define measure later table")
    notebook.edit("later", "1.0", "2.0")
    notebook.run("later")
    assert notebook.cells_to_run_again() == ["table"]
