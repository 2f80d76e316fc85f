"""What `gpunb run` does: it runs a plan's cases into a folder, and then their summary."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpunb import charts
from gpunb.app.running.dask.cluster import Cluster
from gpunb.app.running.dask.connection import ClusterLost, Workers
from gpunb.app.running.execution.process import Chore, execute, scratch_folder
from gpunb.app.running.execution.this_machine import ThisMachine, machine_lock
from gpunb.app.running.plan.case import Case, Outcome, Place
from gpunb.app.running.plan.expansion import cases_for
from gpunb.app.running.plan.parameters import declared_by
from gpunb.app.running.progress import Progress, say
from gpunb.app.running.resume.folder import (
    FINISHED,
    FolderFull,
    ResultFolder,
    resume_status,
    save_marked,
)
from gpunb.app.sharing import add_pictures
from gpunb.device.selection import visible_cards
from gpunb.display import counted, one_line
from gpunb.errors import DeviceError, InputError
from gpunb.files import bundled, file_stem, runs_folder
from gpunb.inputs.notebooks import read_notebook
from gpunb.inputs.text import as_path
from gpunb.record.loading import marks_of
from gpunb.record.run import new_run_id

_LONGEST_FAULT = 500

Site = ThisMachine | Cluster  # where cases run


@dataclass(frozen=True)
class Request:
    target: str | None  # None if `words` are a whole command
    presets: Sequence[str] = ()
    overrides: Sequence[tuple[str, str]] = ()
    out: Path | None = None
    resume: bool = False
    dry_run: bool = False
    gpu: str | None = None
    scheduler: str | None = None
    words: Sequence[str] = ()  # what followed `--`
    repeats: str | None = None
    timeout: str | None = None


def run_request(request: Request) -> int:
    """Returns the exit status."""
    settings = {"repeats": request.repeats, "timeout": request.timeout}
    cases = cases_for(request.target, request.presets, request.overrides, request.words, **settings)
    folder = ResultFolder(_folder_for(request))
    try:
        with _site_for(request) as site:
            try:
                site.check(cases, folder.path)
            except DeviceError:  # A plan may be looked over before its machine is rented.
                if not request.dry_run or visible_cards():
                    raise
            if request.resume and not folder.path.is_dir():
                say(f"There is nothing to resume in {folder.path}, so every case runs.")
            found = [""] * len(cases)
            if request.resume:
                found = resume_status(cases, folder, site.digests)
            if request.dry_run:
                _list(cases, found)
                return 0
            return _run(cases, found, folder, site)
    except KeyboardInterrupt:
        ending, status = "Interrupted.", 130
    except (ClusterLost, FolderFull) as error:
        ending, status = f"Stopped. {error}", 1
    advice = f"The cases that finished are in {folder.path}. Add --resume to run the rest."
    say(f"{ending} {advice}", err=True)
    return status


def _run(cases: list[Case], found: list[str], folder: ResultFolder, site: Site) -> int:
    pending = [case for case, status in zip(cases, found, strict=True) if status != FINISHED]
    skipped = len(cases) - len(pending)
    folder.prepare(pending)
    already = f", {skipped:,} of them finished already and skipped" if skipped else ""
    say(f"{counted(len(cases), 'case')}{already}. Results go to {folder.path}")
    for change in list(dict.fromkeys(s for s in found if s not in ("", FINISHED)))[:5]:
        say(f"Some run again, since {one_line(change)}. Their earlier results stay.")
    outcomes, summary = run_batch(pending, folder, site, skipped)
    failures = sum(bool(outcome.error) for outcome in outcomes)
    if failures:
        say(f"{failures} of {len(cases)} cases failed. --resume runs them again.", err=True)
    if summary.error:
        say(f"The summary failed. {one_line(summary.error)}", err=True)
    say(f"Summary: {summary.path}")
    return 1 if failures or summary.error else 0


def _list(cases: list[Case], found: list[str]) -> None:
    for number, (case, status) in enumerate(zip(cases, found, strict=True), 1):
        values = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in case.parameters.items())
        details = [" ".join(values), case.timeout and f"timeout {case.timeout:g} s", status]
        said = "; ".join(str(detail) for detail in details if detail)
        say(one_line(f"[{number}/{len(cases)}] {case.label}{': ' * bool(said)}{said}"))
    pending = len(cases) - found.count(FINISHED)
    say(f"{counted(pending, 'case')} would run.")


def _folder_for(request: Request) -> Path:
    if request.out:
        return as_path(request.out)
    stem = file_stem(Path(request.target or request.words[0]).stem)
    pattern = f"{stem}-{'[0-9]' * 8}T{'[0-9]' * 6}-{'[0-9a-f]' * 8}"
    earlier = [path for path in runs_folder().glob(pattern) if path.is_dir()]
    return max(earlier) if request.resume and earlier else runs_folder() / f"{stem}-{new_run_id()}"


@contextlib.contextmanager
def _site_for(request: Request) -> Iterator[Site]:
    if request.gpu is not None and not request.gpu.strip():
        raise InputError("--gpu is empty. Give a card's index or UUID.")
    if request.scheduler is None:
        yield ThisMachine(request.gpu)
    elif request.gpu:
        raise InputError("On a cluster each case takes a free card. Leave out --gpu.")
    else:
        with contextlib.closing(Workers(request.scheduler, say)) as workers:
            yield Cluster(workers)


def run_batch(
    cases: list[Case], folder: ResultFolder, site: Site, skipped: int = 0
) -> tuple[list[Outcome], Outcome]:
    """A failed case does not stop the others. Returns their outcomes, and the summary's."""
    outcomes, undrawn = [], list[Path]()

    def catch_up() -> None:
        """A case's charts are drawn while the next kernel starts."""
        while undrawn:
            _draw(undrawn.pop(0), progress)

    with contextlib.closing(Progress(cases, skipped)) as progress:
        for case, attempt in site.run(cases, folder.path, progress, catch_up):
            outcomes.append(folder.save(case, attempt))
            if attempt.interrupted:
                raise KeyboardInterrupt
            progress.ended(case, outcomes[-1], attempt.seconds)
            undrawn.append(outcomes[-1].path)
        progress.now("summary")
        summary = _summarise(folder.path, progress, catch_up)
        catch_up()
        return outcomes, summary


def _draw(path: Path, progress: Progress) -> None:
    """Says why pictures are missing, if any are. The notebook stays whole regardless."""
    try:
        if charts.can_draw() and path.exists():
            add_pictures(path)
    except InputError as fault:
        progress.say(one_line(fault, _LONGEST_FAULT))
    except OSError as fault:
        progress.say(f"{path}: its pictures could not be saved: {fault.strerror}.")


def _summarise(folder: Path, progress: Progress, meanwhile: Chore) -> Outcome:
    case = Case("summary", declared_by(bundled("notebooks") / "summary.ipynb"), {})
    path = _summary_path(folder)
    name = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    try:
        # Of two batches in one folder, the summary that is saved last must have been read last.
        with machine_lock(name, progress.tick), scratch_folder() as scratch:
            place = Place.here(case, folder)
            result = execute(case, place, scratch, progress.tick, meanwhile=meanwhile)
            if result.interrupted:
                raise KeyboardInterrupt
            outcome = save_marked(result.notebook, path, result.error)
            _draw(path, progress)
            return outcome
    except OSError as error:
        return Outcome(path, f"It could not be saved: {error.strerror}.")


def _summary_path(folder: Path) -> Path:
    """A notebook of that name that `gpunb run` did not write is the user's own."""
    path = folder / "summary.ipynb"
    with contextlib.suppress(InputError):
        if "error" not in marks_of(read_notebook(path)):
            return folder / "summary-of-runs.ipynb"
    return path
