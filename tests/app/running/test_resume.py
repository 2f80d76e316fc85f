import os
import shutil
from pathlib import Path

import nbformat
import pytest

import gpunb
from gpunb.app.running.dask import worker
from gpunb.app.running.plan.case import Place
from gpunb.app.running.plan.expansion import cases_for
from gpunb.app.running.resume.folder import ResultFolder

CODE = """
import helper, installed
from lab.parts import nothing
import sys; sys.path.insert(0, 'src'); import far
open(f'tables/n{n // 9}.txt').read(), open('result.txt', 'w').write(str(n // 9))
open(data).read(), open('named.txt').read()
run.add_input('built', 'bu' + 'ilt.txt')
print(n, file=open(log, 'a'), flush=True)
"""
FILES = {
    "data.txt": "",
    "named.txt": "",
    "built.txt": "",
    "listed/table.txt": "",
    "helper.py": "import deeper",
    "deeper.py": "",
    "src/far.py": "",
    "tables/n0.txt": "",
    "lab/__init__.py": "",
    "lab/parts.py": "nothing = None",
    "lab/kernel.cu": "",
    "site/installed.py": "import its_dependency",
}


@pytest.fixture
def pending(invoke):
    def count(*arguments):
        listing = invoke("run", "plan.yaml", "--out", "out", "--resume", "--dry-run", *arguments)
        return int(listing.output.splitlines()[-1].split()[0])

    return count


def test_what_makes_a_case_run_again(
    invoke, pending, write_case, write_plan, tmp_path, monkeypatch
):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "site/installed-1.dist-info").mkdir()
    (tmp_path / "site/its_dependency.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    notebook = write_case("n = 1\ndata = 'data.txt'\nlog = 'log.txt'", CODE)
    write_plan(matrix={"n": [1, 2]}, files=["listed"])
    assert (pending(), (tmp_path / "out").exists()) == (2, False)
    for _ in range(2):
        assert invoke("run", "plan.yaml", "--out", "out", "--resume").exit_code == 0
    assert (tmp_path / "log.txt").read_text() == "1\n2\n"

    for name, text in FILES.items():
        (tmp_path / name).write_text(text + "\nchanged = 1")
        assert pending() == 2, name
        comment = "// changed" if name.endswith(".cu") else "# changed"
        (tmp_path / name).write_text(f"{text}\n{comment}")
        assert pending() == (2 if name.endswith(".txt") else 0), name
        (tmp_path / name).write_text(text)
    (tmp_path / "result.txt").write_text("an output is no input")
    (tmp_path / "site/its_dependency.py").write_text("# not followed")
    assert (pending(), pending("-p", "n", "1"), pending("-p", "n", "3")) == (0, 0, 1)
    write_plan(matrix={"n": [2, 1, 1]}, repeats=2, timeout=99)
    assert pending() == 4

    write_plan(matrix={"n": [1, 2]})
    content = nbformat.read(notebook, 4)
    content.cells[2].source += "# a remark"
    for cell, count in [(nbformat.v4.new_markdown_cell, 0), (nbformat.v4.new_code_cell, 2)]:
        content.cells.append(cell("1"))
        nbformat.write(content, notebook)
        assert pending() == count


def test_only_the_parts_of_gpunb_that_measure_count(
    invoke, pending, write_case, write_plan, project
):
    shutil.copytree(project / "gpunb", "gpunb", ignore=shutil.ignore_patterns("__pycache__"))
    computed = "__import__('gpunb.experi' + 'ments.schedul' + 'ing')"
    write_case("n = 1", f"from gpunb.experiments import retrieval; {computed}")
    assert invoke("run", write_plan(), "--out", "out").exit_code == 0

    def matters(pattern, edit="\nedited = 1"):
        file = next(Path("gpunb").glob(pattern))
        original = file.read_text()
        file.write_text(edit(original) if callable(edit) else original + edit)
        stale = pending()
        file.write_text(original)
        return bool(stale)

    assert matters("experiments/retrieval/index.py")
    assert matters("experiments/scheduling/__init__.py")
    assert matters("timing/__init__.py")
    assert matters("cuda/stamps.cuh")
    assert not matters("experiments/retrieval/index.py", lambda t: t.replace('"""', '"""A ', 1))
    assert not matters("experiments/retrieval/gpu/search.cu", "// a remark")
    assert not matters("experiments/boosting/__init__.py")
    assert not matters("experiments/retrieval/present.py")
    assert not matters("charts.py")
    assert not matters("app/report/page.py")


def test_python_files_that_are_data_count_in_full(invoke, pending, write_case, write_plan):
    Path("corpus").mkdir()
    Path("corpus/text.py").write_text("# words")
    write_case("folder = 'corpus'")
    assert (invoke("run", write_plan(), "--out", "out").exit_code, pending()) == (0, 0)
    Path("corpus/text.py").write_text("# other words")
    assert pending() == 1


def test_a_folder_named_like_a_value_counts_only_if_it_is_used(
    invoke, pending, write_notebook, write_plan
):
    matters = {"auto": False, "digits": False, "images": True, "tables": True}
    for name in matters:
        Path(name).mkdir()
    cell = "device = 'auto'\ndataset = 'digits'\nlisted = 'images'\nunseen = 'tables'"
    write_notebook(cell, "import os; os.listdir(listed)", "!ls {unseen}")
    assert (invoke("run", write_plan(), "--out", "out").exit_code, pending()) == (0, 0)
    for name, is_input in matters.items():
        Path(name, "new").touch()
        assert pending() == is_input, name
        Path(name, "new").unlink()


def test_such_a_folder_never_keeps_a_case_from_a_cluster(write_notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("digits").mkdir()
    Path("digits/all").write_text("1234")
    (case,) = cases_for(str(write_notebook("dataset = 'digits'")))
    place = Place.here(case, Path("out"))
    assert worker.to_send(case, place)[0] == [place.current / "digits/all"]
    monkeypatch.setattr(worker, "MOST_BYTES", 3)
    assert worker.to_send(case, place) == ([], [])


def test_a_case_that_0_1_0_finished_is_not_run_again(project, invoke, pending):
    shutil.copytree(project / "tests/samples/released-0.1.0/batch", ".", dirs_exist_ok=True)
    assert pending() == 0
    Path("helper.py").write_text("SIZE = 3")
    assert pending() == 1


@pytest.mark.parametrize("name", ["data", "'da' + 'ta.txt'"])
def test_an_input_edited_meanwhile_is_no_output(invoke, pending, write_case, write_plan, name):
    Path("data.txt").write_text("old")
    code = f"open({name}).read(); __import__('os').system('echo new > data' + '.txt')"
    write_case("data = 'data.txt'" if name == "data" else "n = 1", code)
    assert (invoke("run", write_plan(), "--out", "out").exit_code, pending()) == (0, 1)


def test_a_module_that_the_notebook_writes_is_no_change(
    invoke, pending, write_notebook, write_plan
):
    recording = "import gpunb, made\ngpunb.start_run('mine', device='cpu').finish()"
    write_notebook("n = 1", "%%writefile made.py\nx = 1", recording)
    assert invoke("run", write_plan(repeats=2), "--out", "out").exit_code == 0
    assert (pending(), gpunb.load_runs("out").settings().shape) == (0, (2, 0))


def test_inputs_are_followed_with_results_in_the_current_folder(
    invoke, pending, write_case, write_plan
):
    Path("data.txt").write_text("old")
    write_case("n = 1", "open('da' + 'ta.txt').read()")
    invoke("run", write_plan(), "--out", ".")
    assert pending("--out", ".") == 0
    Path("data.txt").write_text("new")
    assert pending("--out", ".") == 1


def test_a_damaged_result_is_not_finished(invoke, pending, write_case, write_plan, tmp_path):
    write_case("n = 1")
    invoke("run", write_plan(), "--out", "out")
    (result,) = (tmp_path / "out").glob("*.ipynb")
    whole = result.read_text()
    for damaged in (whole[:-99], whole.replace("[1.5]", "[2.5]"), whole.replace("vnd.gpunb", "x")):
        result.write_text(damaged)
        assert pending() == 1
    result.write_text(whole)
    assert pending() == 0


def test_a_folder_resumes_on_another_machine(invoke, write_case, write_plan, tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/helper.py").touch()
    write_case("n = 1", "import helper", name="first/mine.ipynb")
    monkeypatch.delenv("GPUNB_RUNS")
    monkeypatch.chdir("first")
    invoke("run", "mine.ipynb")
    monkeypatch.chdir(shutil.move(tmp_path / "first", tmp_path / "second"))
    assert "1 of them finished already" in invoke("run", "mine.ipynb", "--resume").output


def test_a_mended_failure_is_set_aside(invoke, write_case, tmp_path):
    write_case("n = 1", "run.check('sums', False)")
    assert invoke("run", "mine.ipynb", "--out", "out").exit_code == 1
    shutil.copytree("out", "at home")
    write_case("n = 1", "run.check('sums', True)")
    assert invoke("run", "mine.ipynb", "--out", "out", "--resume").exit_code == 0
    shutil.copytree("out", "at home", dirs_exist_ok=True)
    for runs in map(gpunb.load_runs, ("out", "at home")):
        assert (runs.overview()["status"].tolist(), runs.problems) == (["complete"], {})
    assert gpunb.load_runs("out/.retried").overview()["status"].tolist() == ["failed"]


def test_progress_tells_the_time_left(invoke, write_notebook, write_plan):
    write_notebook("n = 1")  # A notebook need not use gpunb at all.
    first, last = invoke("run", write_plan(repeats=2)).output.splitlines()[1:3]
    assert (first[:11], first[-10:]) == ("[1/2] mine ", " left): ok")
    assert (last[:20], "left" in last) == ("[2/2] mine, repeat 1", False)


def test_a_stored_case_of_version_1_is_recalled(project, tmp_path):
    shutil.copy(project / "tests/samples/batch-v1.ipynb", tmp_path)
    folder = ResultFolder(tmp_path)
    folder.recall(cases_for("retrieval"))
    ((needs,),) = folder.finished.values()
    assert list(needs) == ["package:gpunb"]
