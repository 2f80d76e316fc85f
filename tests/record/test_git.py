import os

import pandas as pd

import gpunb
from gpunb.app.report import write_report


def record(frame=None, **axes):
    run = gpunb.start_run("mine", device="cpu")
    run.add("t", pd.DataFrame(frame or {"x": [1.5]}), **axes)
    return run.finish().record


def test_a_run_without_a_subject_records_the_commit(repository, runs_folder, tmp_path):
    assert record()["git"] is None  # There is no commit yet.
    first = repository.commit({"a.py": "1"})
    repository.write({"untracked": ""})
    assert record()["git"] == {"revision": first, "committed": 1700000000, "modified": False}
    second = repository.commit({"a.py": "2"})
    repository.write({"a.py": "3"})
    assert record()["git"]["modified"]

    runs = gpunb.load_runs(runs_folder)
    exported = pd.read_csv(write_report(runs, tmp_path / "all.csv"))
    for table in (runs.table("t"), exported):
        assert table["git_revision"].fillna("").tolist() == ["", first, second]
        assert table["git_modified"].tolist() == [False, False, True]
    assert runs.settings()["commit"].tolist() == ["", first[:10], second[:10]]
    assert f"{second[:10]} with changes" in write_report(runs, tmp_path / "r.md").read_text()


def test_a_users_own_column_wins(repository, runs_folder, tmp_path):
    repository.commit({})
    record(git_revision="an axis")
    record({"git_revision": ["a column"]})
    runs = gpunb.load_runs(runs_folder)
    assert runs.table("t")["git_revision"].tolist() == ["an axis", "a column"]
    assert "a column" in write_report(runs, tmp_path / "r.md").read_text()


def test_recording_leaves_the_index_alone_and_needs_no_git(repository, monkeypatch):
    repository.commit({"a.py": "1"})
    os.utime("a.py", (1, 1))  # `git status` would note the new time.
    index = (repository.path / ".git/index").read_bytes()
    assert not record()["git"]["modified"]
    assert (repository.path / ".git/index").read_bytes() == index
    monkeypatch.setenv("PATH", "")
    assert record()["git"] is None
