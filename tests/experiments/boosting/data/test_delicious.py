import functools
import hashlib
import http.server
import shutil
import threading
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

from gpunb.app.cli import main
from gpunb.experiments.boosting.data import delicious
from gpunb.experiments.boosting.study import constant_loss, load_workload

HEADER = "@relation r\n" + "".join(f"@attribute {name} {{0,1}}\n" for name in "abcde") + "@data\n"
FILES = {
    "delicious-train.arff": (HEADER + "{0 1,3 1}\n{1 1,2 1,4 1}\n{}\n").encode(),
    "delicious-test.arff": (HEADER + "{0 1,4 1}\n").encode(),
}
CELLS = np.array([[1, 0, 0, 1, 0], [0, 1, 1, 0, 1], [0] * 5, [1, 0, 0, 0, 1]], np.uint8)


def digest(content):
    return hashlib.sha256(content).hexdigest()


def prepare(*arguments):
    return CliRunner().invoke(main, ["data", "delicious", *map(str, arguments)])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUNB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def miniature(tmp_path, monkeypatch):
    """A folder with four rows that stand in for the dataset, and their checksums pinned."""
    pins = {"TRAIN_ROWS": 3, "TEST_ROWS": 1, "FEATURES": 2, "LABELS": 3}
    pins |= {"MULAN_FILES": {name: digest(content) for name, content in FILES.items()}}
    for name, value in (pins | {"MULAN_ARRAYS": digest(CELLS.tobytes())}).items():
        monkeypatch.setattr(delicious, name, value)
    (folder := tmp_path / "source/nested").mkdir(parents=True)
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def server(miniature, monkeypatch):
    """Serves the miniature. Its `fault` spoils the second file."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            content = source.read()
            output.write(server.fault(content) if "test" in self.path else content)

    handler = functools.partial(Handler, directory=miniature)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.fault = bytes
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(delicious, "MULAN_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "fault", [lambda b: b[:-9], lambda b: b"", lambda b: b.replace(b"4 1", b"3 1")]
)
def test_a_bad_download_leaves_nothing_and_spoils_nothing(server, cache, fault):
    server.fault = fault
    assert (prepare().exit_code, list(cache.glob("*"))) == (2, [])
    with pytest.raises(ValueError, match="Run `gpunb data delicious`"):
        delicious.load()
    server.fault = bytes
    assert "verified" in prepare().output
    server.fault = fault
    assert "delicious-test.arff" in prepare().output
    assert delicious.load().train.y.tolist() == CELLS[:3, 2:].tolist()


def test_a_missing_file_on_the_server(server, miniature, cache):
    (miniature / "delicious-test.arff").unlink()
    result = prepare("--from", delicious.MULAN_URL)
    assert (result.exit_code, "404" in result.output, cache.exists()) == (2, True, False)


@pytest.mark.parametrize("form", ["folder", "zip", "gztar"])
def test_from_a_folder_or_an_archive(miniature, tmp_path, form):
    source = miniature.parent
    if form != "folder":
        source = shutil.make_archive(tmp_path / "packed", form, source)
    assert prepare("--from", source).exit_code == 0
    data = delicious.load()
    assert (data.split, data.test.X.tolist()) == ("Mulan's", [[1, 0]])


def test_the_arrays_have_a_checksum_of_their_own(miniature, cache, monkeypatch):
    prepare("--from", miniature)
    arrays = dict(np.load(cache / "delicious.npz"))
    arrays["cells"][0, 0] = 0
    np.savez(cache / "delicious.npz", **arrays | {"sha256": digest(arrays["cells"].tobytes())})
    with pytest.raises(ValueError, match="checksum"):
        delicious.load()
    monkeypatch.setattr(delicious, "MULAN_ARRAYS", digest(b"another reading"))
    assert "What was read has the SHA-256" in prepare("--from", miniature).output


def test_the_papers_archive_gives_its_first_split(miniature, tmp_path, monkeypatch):
    with zipfile.ZipFile(archive := tmp_path / "Delicious.zip", "w") as packed:
        packed.writestr("D/Delicious_data.txt", "4 2 3\n0 0:1\n1,2 1:1\n 0:1 1:1\n2 1:1\n")
        packed.writestr("D/delicious_trSplit.txt", "4 1\n1 2\n3 3\n")
        packed.writestr("D/delicious_tstSplit.txt", "2 4\n")
    assert "checksum" in prepare("--from", archive).output
    monkeypatch.setattr(delicious, "PAPER_ARCHIVE", digest(archive.read_bytes()))
    assert prepare("--from", archive).exit_code == 0
    workload = load_workload("delicious", folds=0)
    assert workload.axes["split"] == "the paper's first"
    assert workload.train.y.tolist() == [[0, 0, 1], [1, 0, 0], [0, 0, 0]]
    assert workload.test.y.tolist() == [[0, 1, 1]]


def test_wrong_names_and_sources(tmp_path):
    (tmp_path / "notes.txt").write_text("no archive")
    assert "'delicious'?" in CliRunner().invoke(main, ["data", "delicous"]).output
    assert "holds neither" in prepare("--from", tmp_path).output
    assert "zip or tar" in prepare("--from", tmp_path / "notes.txt").output


def test_the_real_files_and_their_folds(outside_data):
    assert prepare("--from", outside_data / "delicious").exit_code == 0
    data, fold = delicious.load(), load_workload("delicious")
    assert (data.train.y.sum(), data.test.y.sum()) == (246_088, 60_229)
    assert (fold.train.X.shape, fold.valid.y.shape) == ((10_336, 500), (2_584, 983))
    np.testing.assert_array_equal(fold.valid.y[:6], data.train.y[[0, 3, 8, 14, 17, 19]])
    assert constant_loss(fold) == pytest.approx(0.07638, abs=5e-6)


def test_a_cache_of_version_1_still_opens(miniature, cache, project):
    cache.mkdir()
    shutil.copy(project / "tests/samples/delicious-miniature-v1.npz", cache / "delicious.npz")
    assert delicious.load().train.y.tolist() == CELLS[:3, 2:].tolist()
