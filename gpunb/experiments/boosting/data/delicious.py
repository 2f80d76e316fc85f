"""The Delicious dataset (Tsoumakas, Katakis and Vlahavas, 2008): fetch, verify, cache and load."""

import hashlib
import http.client
import io
import lzma
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from gpunb.display import byte_size
from gpunb.errors import InputError
from gpunb.experiments.boosting.data.dataset import Dataset
from gpunb.experiments.boosting.data.loading import from_libsvm, load_dataset
from gpunb.files import atomic_file, cache_folder
from gpunb.inputs.arrays import read_arrays
from gpunb.inputs.text import as_path, existing_file

VERSION = 1
TRAIN_ROWS, TEST_ROWS, FEATURES, LABELS = 12_920, 3_185, 500, 983
MULAN, PAPER = "Mulan's", "the paper's first"

MULAN_URL = (
    "https://raw.githubusercontent.com/tsoumakas/mulan/"
    "43f6389095ad71984264db4387a8074b22bc7d4a/data/multi-label/delicious"
)
MULAN_FILES = {
    "delicious-train.arff": "030186cdb542ebdd32052fcdbb1ebe30115b3a22518c1b4b198c45eb827aebe1",
    "delicious-test.arff": "2dfb01723a819914b0ca83361177ed413ce3f2169851d9f228d4692915d63944",
}
MULAN_ARRAYS = "7a6cdaadd4d677367b502d2158989c3d3db2ead33271654e8e5a2fdbd8d66617"
PAPER_ARCHIVE = "9a4e79e9bd1835225e59eef09ba0ee29c5430f785045a9245943511836542806"
_PAPER_FILES = ("delicious_data.txt", "delicious_trsplit.txt", "delicious_tstsplit.txt")

_MOST_BYTES = 2**26
_PATIENCE_SECONDS = 60
_BROKEN = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Delicious:
    train: Dataset
    test: Dataset
    split: str


def prepare(source: str | None = None) -> str:
    """Verify Delicious and write it to the cache, for `gpunb data delicious`. Returns a message.

    `source` is a mirror's URL, a folder or an archive. None downloads Mulan's pinned commit.
    """
    if source is None or source.startswith(("http://", "https://")):
        data = _from_mulan(_download(source or MULAN_URL, MULAN_FILES))
    else:
        place = as_path(source)
        place = place if place.is_dir() else existing_file(place)
        files = _gather(place, [*MULAN_FILES, *_PAPER_FILES])
        if files.keys() >= MULAN_FILES.keys():
            data = _from_mulan(files)
        elif files.keys() >= set(_PAPER_FILES):
            data = _from_paper(place, files)
        else:
            raise InputError(
                f"{place} holds neither {' and '.join(MULAN_FILES)} nor the paper's Delicious.zip "
                "files. Name a folder that holds the first two, or that archive itself."
            )
    cells = _cells(data)
    digest = _digest(cells)
    _verify(cells, data.split, digest, "What was read")
    with atomic_file(_file()) as output:
        np.savez_compressed(
            output,
            version=VERSION,
            split=data.split,
            cells=cells,
            sha256=digest,
            names=data.train.feature_names + data.train.target_names,
        )
    return f"Delicious, in {data.split} split, is verified and ready in {_file()}."


def load() -> Delicious:
    if not _file().is_file():
        raise InputError(f"Delicious is not in {_file()}. Run `gpunb data delicious` first.")
    try:
        arrays = read_arrays(_file())
        version, split, cells = int(arrays["version"]), str(arrays["split"]), arrays["cells"]
        names, digest = arrays["names"].tolist(), str(arrays["sha256"])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{_file()} is damaged. Run `gpunb data delicious` again.") from None
    if version != VERSION:
        raise InputError(f"{_file()} is from a later gpunb. Run `gpunb data delicious` again.")
    _verify(cells, split, digest, str(_file()))
    X, y = cells[:, :FEATURES].astype(np.float32), np.ascontiguousarray(cells[:, FEATURES:])
    whole = Dataset(X, y, names[:FEATURES], names[FEATURES:])
    return Delicious(whole.rows(slice(TRAIN_ROWS)), whole.rows(slice(TRAIN_ROWS, None)), split)


def _from_mulan(files: dict[str, bytes]) -> Delicious:
    parts = []
    with tempfile.TemporaryDirectory() as folder:
        for name, expected in MULAN_FILES.items():
            content = files[name].replace(b"\r\n", b"\n")  # as git on Windows may have made it
            _require_checksum(hashlib.sha256(content).hexdigest(), expected, name)
            Path(folder, name).write_bytes(content)
            parts.append(load_dataset(Path(folder, name), n_targets=LABELS))
    return Delicious(parts[0], parts[1], MULAN)


def _from_paper(archive: Path, files: dict[str, bytes]) -> Delicious:
    if archive.is_dir():
        raise InputError("The paper's files can be verified only as Delicious.zip. Name that.")
    with archive.open("rb") as content:
        found = hashlib.file_digest(content, "sha256").hexdigest()
    _require_checksum(found, PAPER_ARCHIVE, str(archive))
    rows, *splits = (files[name].decode().replace("\r\n", "\n") for name in _PAPER_FILES)
    whole = from_libsvm(rows, _PAPER_FILES[0])
    whole = replace(whole, target_names=[f"label {name}" for name in whole.target_names])
    train, test = (np.loadtxt(io.StringIO(text), ndmin=2)[:, 0].astype(int) - 1 for text in splits)
    return Delicious(whole.rows(train), whole.rows(test), PAPER)


def _cells(data: Delicious) -> np.ndarray:
    """Training rows and then test rows; features and then labels."""
    return np.block([[part.X != 0, part.y != 0] for part in (data.train, data.test)]).view(np.uint8)


def _verify(cells: np.ndarray, split: str, digest: str, origin: str) -> None:
    if cells.shape != (TRAIN_ROWS + TEST_ROWS, FEATURES + LABELS) or split not in (MULAN, PAPER):
        raise InputError(f"{origin} is not Delicious. Run `gpunb data delicious` again.")
    _require_checksum(_digest(cells), MULAN_ARRAYS if split == MULAN else digest, origin)


def _digest(cells: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(cells).data).hexdigest()


def _require_checksum(found: str, expected: str, origin: str) -> None:
    if found != expected:
        raise InputError(
            f"{origin} has the SHA-256 checksum {found[:16]}…, not {expected[:16]}…. It is damaged "
            "or cut short, and was not used. Fetch it again, with `gpunb data delicious`."
        )


def _file() -> Path:
    return cache_folder() / "delicious.npz"


def _download(base_url: str, names: Collection[str]) -> dict[str, bytes]:
    found = {}
    for name in names:
        url = f"{base_url.rstrip('/')}/{name}"
        try:
            with urllib.request.urlopen(url, timeout=_PATIENCE_SECONDS) as response:
                found[name] = _bounded(response, url)
        except (OSError, http.client.HTTPException) as error:
            raise InputError(
                f"{url} could not be downloaded ({error}). Try again, or fetch the files elsewhere "
                "and pass --from FOLDER."
            ) from None
    return found


def _gather(source: Path, names: Collection[str]) -> dict[str, bytes]:
    """Those of `names`, in lower case, that lie anywhere in a folder or a zip or tar archive."""
    found = {}

    def is_wanted(member: str) -> str:
        name = PurePosixPath(member.replace("\\", "/")).name.lower()
        return name if name in names and name not in found else ""

    try:
        if source.is_dir():
            for file in source.rglob("*"):
                if (name := is_wanted(file.name)) and file.is_file():
                    with file.open("rb") as content:
                        found[name] = _bounded(content, str(file))
                if len(found) == len(names):
                    break
        elif zipfile.is_zipfile(source):
            with zipfile.ZipFile(source) as archive:
                for member in archive.namelist():
                    if name := is_wanted(member):
                        found[name] = _bounded(archive.open(member), member)
        else:
            with tarfile.open(source) as tar:
                for entry in tar:
                    if (name := is_wanted(entry.name)) and (packed := tar.extractfile(entry)):
                        found[name] = _bounded(packed, entry.name)
    except (*_BROKEN, tarfile.TarError, KeyError):
        raise InputError(
            f"{source} is neither a readable folder nor a whole zip or tar archive. "
            "For loose files, name their folder."
        ) from None
    return found


def _bounded(stream: IO[bytes], origin: str) -> bytes:
    content = stream.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise InputError(f"{origin} is over {byte_size(_MOST_BYTES)}, so it is not the right file.")
    return content
