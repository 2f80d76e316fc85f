"""Whether a peer, a library that gpunb is measured beside, can run here. If not, it is skipped."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator

from gpunb.display import one_line
from gpunb.errors import CheckFailed, InputError
from gpunb.privacy import scrub


@contextlib.contextmanager
def skipping(peer: str) -> Iterator[None]:
    """If the block fails, print that `peer` is skipped and why, and go on after the block.

    gpunb's own refusals and failed checks still raise.
    """
    try:
        yield
    except (InputError, CheckFailed):
        raise
    except Exception as error:  # An old or broken library can raise anything.
        note_skipped(peer, reason_of(error))


def note_skipped(peer: str, reason: str) -> None:
    """Print the note, once in a cell."""
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    cell = shell.execution_count if shell else 0
    _print_once(f"{peer} is skipped, as it cannot run here: {reason}", cell)


def reason_of(error: Exception) -> str:
    # A bare assertion has no message, but its line tells what the library refused.
    text = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
    return one_line(scrub(f"{type(error).__name__}: {text}"), 300)


def can_import(peer: str, module: str) -> bool:
    """Whether `module` loads. One that is installed and does not load gets a note."""
    if module not in sys.modules and not importlib.util.find_spec(module):
        return False
    if reason := _import_failure(module):
        note_skipped(peer, reason)
    return not reason


def pytorch_has_gpu() -> bool:
    if not can_import("PyTorch", "torch"):
        return False
    import torch

    if not (has_gpu := bool(torch.cuda.is_available())):
        note_skipped("PyTorch", f"version {torch.__version__} finds no GPU that it can use.")
    return has_gpu


@functools.cache  # Loading a native library again after it failed halfway can crash.
def _import_failure(module: str) -> str:
    try:
        importlib.import_module(module)
    except Exception as error:
        return reason_of(error)
    return ""


@functools.cache
def _print_once(note: str, cell: int) -> None:
    print(note)
