"""Copies of a commit and of the working tree. The user's repository is only ever read."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpunb.errors import InputError
from gpunb.git import ask, git

_SUBMODULE = "160000"  # the mode that git lists one with
# Its input closes when gpunb ends, even by SIGKILL. The case that was running may die later.
_CLEANER = """
import os, shutil, sys, time
os.read(0, 1)
for _ in range(10):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.5)
"""


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A temporary folder that goes however this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="gpunb-gate-")).resolve()
    argv = [sys.executable, "-I", "-S", "-c", _CLEANER, str(folder)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True):
        yield folder


def repository_here() -> Path:
    try:
        return Path(git(Path(), "rev-parse", "--show-toplevel")).resolve()
    except InputError as error:
        raise InputError(f"gpunb gate must run in a git working tree. {error}") from None


def commit_named(name: str, tree: Path) -> str:
    if commit := ask(tree, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"):
        return commit
    is_shallow = ask(tree, "rev-parse", "--is-shallow-repository") == "true"
    advice = " This clone is shallow: in GitHub Actions, set fetch-depth: 0." * is_shallow
    raise InputError(f"{name!r} names no commit here. Check its spelling, or fetch it.{advice}")


def check_out(tree: Path, commit: str, target: Path) -> None:
    """With its submodules, as far as the working tree has them."""
    _clone(tree, commit, target)
    git(target, "read-tree", "--reset", "-u", "HEAD")
    for line in git(target, "ls-files", "--stage", "-z").split("\0"):
        about, _, name = line.partition("\t")
        if about.startswith(_SUBMODULE) and (tree / name / ".git").exists():
            check_out(tree / name, about.split()[1], target / name)


def copy_working_tree(tree: Path, target: Path, without: Sequence[Path] = ()) -> None:
    """As it is now, with untracked files. What git ignores stays behind, as for a commit."""
    if head := ask(tree, "rev-parse", "--verify", "HEAD"):
        _clone(tree, head, target)
        git(target, "read-tree", "HEAD")
    tracked, untracked = (
        {tree / name for name in git(tree, "ls-files", "-z", *flags).split("\0") if name}
        for flags in ([], ["--others", "--exclude-standard"])
    )
    environments = (file.parent for file in untracked if file.name == "pyvenv.cfg")
    unwanted = tuple(f"{folder}/" for folder in (*without, *environments) if folder != tree)
    for file in tracked | {file for file in untracked if not str(file).startswith(unwanted)}:
        copy = target / file.relative_to(tree)
        if file.parent.resolve() != file.parent:  # Its folder has since become a link.
            continue
        if file.is_symlink() or file.is_file():
            _copy(file, copy)
        elif (file / ".git").exists():
            copy_working_tree(file, copy)


def share(path: Path, tree: Path, target: Path) -> None:
    """Put the working tree's file or folder in place of the copy's."""
    copy = target / path.relative_to(tree)
    if not copy.parent.resolve().is_relative_to(target):
        raise InputError(f"--share {path.name} lies behind a link. Share the link itself.")
    if copy.is_dir() and not copy.is_symlink():
        shutil.rmtree(copy)
    copy.unlink(missing_ok=True)
    if path.is_dir() and not path.is_symlink():
        shutil.copytree(path, copy, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        _copy(path, copy)


def _clone(tree: Path, commit: str, target: Path) -> None:
    """It borrows the objects. A build can still ask it for tags, as setuptools-scm does."""
    target.mkdir(parents=True, exist_ok=True)
    git(target, "clone", "--shared", "--no-checkout", "--template=", "--", str(tree), ".")
    if ask(target, "cat-file", "-e", commit) is None:  # A shallow repository lends nothing.
        git(target, "fetch", "--update-shallow", str(tree), commit)
    git(target, "update-ref", "--no-deref", "HEAD", commit)


def _copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(file, copy, follow_symlinks=False)
