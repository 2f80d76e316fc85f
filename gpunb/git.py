"""Asks git about a folder, and never changes its repository."""

import os
import subprocess
from pathlib import Path
from typing import Any

from gpunb.errors import InputError

# git sets these for its hooks. They would aim a command in any folder at the hook's repository.
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
REVISION, MODIFIED = "git_revision", "git_modified"  # as columns of a table
_PATIENCE_SECONDS = 10


def git(folder: Path, *arguments: str, stdin: str = "", timeout: float | None = None) -> str:
    """What the command prints. If it fails, the `InputError` has git's own words."""
    env = {name: text for name, text in os.environ.items() if name not in REPOSITORY_VARIABLES}
    env["GIT_OPTIONAL_LOCKS"] = "0"  # Even `git status` would rewrite the index.
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env=env,
            input=os.fsencode(stdin),
            capture_output=True,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as fault:
        raise InputError(f"git could not be run: {fault}") from None
    if done.returncode:
        raise InputError(f"git says: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def ask(folder: Path, *arguments: str, stdin: str = "") -> str | None:
    """The same for a question that need not have an answer, as outside a repository."""
    try:
        return git(folder, *arguments, stdin=stdin, timeout=_PATIENCE_SECONDS)
    except InputError:
        return None


def working_tree(folder: Path = Path()) -> dict[str, Any] | None:
    """Its commit, that commit's Unix time, and whether a tracked file differs from it."""
    if not (head := ask(folder, "rev-list", "--timestamp", "--max-count=1", "HEAD", "--")):
        return None
    committed, revision = head.split()
    changes = ask(folder, "status", "--porcelain", "--untracked-files=no")
    return {"revision": revision, "committed": int(committed), "modified": changes != ""}
