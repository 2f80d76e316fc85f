"""NumPy's .npy and .npz files."""

import tokenize
import zipfile
import zlib

import numpy as np

from gpunb.device.host_memory import host_memory
from gpunb.display import byte_size
from gpunb.errors import InputError
from gpunb.inputs.text import PathLike, existing_file

_DAMAGE = (
    *(ValueError, OSError, EOFError, MemoryError, RuntimeError),
    *(SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def read_arrays(
    path: PathLike, advice: str = "Save a numeric array with numpy.save."
) -> dict[str, np.ndarray]:
    """The arrays by name. A .npy file's one array is named after the file."""
    file = existing_file(path)
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {file.stem: loaded}
        with loaded:
            size = sum(member.file_size for member in loaded.zip.infolist())
            if size > host_memory().available:
                raise MemoryError(f"it unpacks to {byte_size(size)}, more than the free memory")
            # NumPy may stop short of a member's end, where its checksum would be tested.
            if damaged := loaded.zip.testzip():
                raise ValueError(f"{damaged} fails its checksum")
            members = {name: _unless_pickled(loaded, name) for name in loaded.files}
            return {name: array for name, array in members.items() if array is not None}
    except _DAMAGE as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is no NumPy file, or holds Python objects" if pickled else error
        raise InputError(f"{file} cannot be read: {cause}. {advice}") from None


def _unless_pickled(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray | None:
    """Texts are often saved beside their vectors as objects. Such a member reads as empty."""
    try:
        member = archive[name]
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        return np.empty(0, object)
    return member if isinstance(member, np.ndarray) else None
