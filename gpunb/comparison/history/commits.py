"""Puts the revisions that runs name in the order of a git repository's commits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpunb.display import listing, one_line
from gpunb.errors import InputError
from gpunb.git import git
from gpunb.inputs.text import PathLike, as_path

_SHORT_HASH = 9
_LONGEST_SUBJECT = 40
_WITHOUT_GIT = "Pass repository=None to take the revisions in the order of the table's rows."


@dataclass(frozen=True)
class Commits:
    """A line of commits, oldest first, from the first that was measured to the last."""

    names: list[str]
    labels: list[str]
    places: dict[str, int]  # of the revisions that were asked for, if they are on the line
    warnings: list[str]

    @classmethod
    def as_given(cls, revisions: Sequence[str]) -> "Commits":
        labels = [_shortened(revision) for revision in revisions]
        places = {revision: place for place, revision in enumerate(revisions)}
        return cls(list(revisions), labels, places, [])

    @classmethod
    def on_branch(cls, revisions: Sequence[str], repository: PathLike, branch: str) -> "Commits":
        """Only first parents count: sorted in among them, a side branch would fake steps."""
        folder = as_path(repository)
        tip, *hashes = _resolved(folder, [branch, *revisions])
        if not tip:
            raise InputError(
                f"The repository at {folder} has no commit called {branch!r}. Set branch to one "
                "that `git branch --all` lists."
            )
        log = _git(folder, "log", "--first-parent", "--reverse", "-z", "--format=%H %s", tip, "--")
        subjects = dict(entry.split(" ", 1) for entry in log.split("\0") if entry)
        commit_of = dict(zip(revisions, hashes, strict=True))
        unknown = [name for name, commit in commit_of.items() if not commit]
        aside = [name for name, commit in commit_of.items() if commit and commit not in subjects]
        warnings = []
        if unknown:
            warnings.append(
                f"Left out, as the repository does not have them: {_listed(unknown)}. If it is a "
                "shallow clone, run `git fetch --unshallow`."
            )
        if aside:
            warnings.append(
                f"Left out, as they are not among the first parents of {one_line(branch)}: "
                f"{_listed(aside)}. Choose their branch to see them."
            )
        line, measured = list(subjects), set(hashes)
        ends = [place for place, commit in enumerate(line) if commit in measured]
        if not ends:
            raise InputError(" ".join(["No measured commit is left.", *warnings, _WITHOUT_GIT]))
        names = line[ends[0] : ends[-1] + 1]
        labels = [f"{_shortened(n)} ({one_line(subjects[n], _LONGEST_SUBJECT)})" for n in names]
        place_of = {commit: place for place, commit in enumerate(names)}
        places = {
            name: place_of[commit] for name, commit in commit_of.items() if commit in place_of
        }
        return cls(names, labels, places, warnings)


def _shortened(revision: str) -> str:
    is_hash = len(revision) >= 40 and set(revision) <= set("0123456789abcdef")
    return revision[:_SHORT_HASH] if is_hash else one_line(revision)


def _listed(revisions: list[str]) -> str:
    return listing([_shortened(revision) for revision in revisions])


def _resolved(folder: Path, names: Sequence[str]) -> list[str]:
    """The full hash of each, or "". They go in as input, where none can pass for an option."""
    asked = "".join(f"{one_line(name)}^{{commit}}\n" for name in names)
    answers = _git(folder, "cat-file", "--batch-check=%(objectname) %(objecttype)", given=asked)
    pairs = (answer.rpartition(" ") for answer in answers.splitlines())
    return [commit if kind == "commit" else "" for commit, _, kind in pairs]


def _git(folder: Path, *arguments: str, given: str = "") -> str:
    try:
        return git(folder, "-c", "log.showSignature=false", *arguments, stdin=given)
    except InputError as fault:
        raise InputError(
            f"The commits in {folder} cannot be read ({one_line(fault, 200)}). Set repository to "
            f"the folder of the code that was measured. {_WITHOUT_GIT}"
        ) from None
