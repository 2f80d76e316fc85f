"""What `gpunb run` does with its arguments."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from gpunb.app.running.batch import run_batch
from gpunb.app.running.case import Case
from gpunb.app.running.cluster import Cluster
from gpunb.app.running.folder import FolderFull, ResultFolder
from gpunb.app.running.plan import cases_for
from gpunb.app.running.resume import FINISHED, standings
from gpunb.app.running.roster import ClusterLost, Roster
from gpunb.app.running.sites import Site, ThisMachine
from gpunb.device.selection import visible_cards
from gpunb.display import counted, one_line
from gpunb.errors import DeviceError, InputError
from gpunb.files import file_stem, runs_folder
from gpunb.inputs.text import as_path
from gpunb.record.run import new_run_id


@dataclass(frozen=True)
class Request:
    target: str
    presets: Sequence[str] = ()
    overrides: Sequence[tuple[str, str]] = ()
    out: Path | None = None
    resume: bool = False
    dry_run: bool = False
    gpu: str | None = None
    scheduler: str | None = None


def run_request(request: Request) -> int:
    """Returns the exit status."""
    cases = cases_for(request.target, request.presets, request.overrides)
    folder = ResultFolder(_folder_for(request))
    try:
        with _site_for(request) as site:
            try:
                site.check(cases, folder.path)
            except DeviceError:  # A plan may be looked over before its machine is rented.
                if not request.dry_run or visible_cards():
                    raise
            if request.resume and not folder.path.is_dir():
                click.echo(f"There is nothing to resume in {folder.path}, so every case runs.")
            found = standings(cases, folder, site) if request.resume else [""] * len(cases)
            if request.dry_run:
                _list(cases, found)
                return 0
            return _run(cases, found, folder, site)
    except KeyboardInterrupt:
        ending, status = "Interrupted.", 130
    except (ClusterLost, FolderFull) as error:
        ending, status = f"Stopped. {error}", 1
    advice = f"The cases that finished are in {folder.path}. Add --resume to run the rest."
    click.echo(f"{ending} {advice}", err=True)
    return status


def _run(cases: list[Case], found: list[str], folder: ResultFolder, site: Site) -> int:
    pending = [case for case, standing in zip(cases, found, strict=True) if standing != FINISHED]
    skipped = len(cases) - len(pending)
    already = f", {skipped:,} of them finished already and skipped" if skipped else ""
    click.echo(f"{counted(len(cases), 'case')}{already}. Results go to {folder.path}")
    for change in list(dict.fromkeys(s for s in found if s not in ("", FINISHED)))[:5]:
        click.echo(f"Some run again, since {one_line(change)}. Their earlier results stay.")
    outcomes, summary = run_batch(pending, folder, site, skipped)
    failures = sum(bool(outcome.error) for outcome in outcomes)
    if failures:
        click.echo(f"{failures} of {len(cases)} cases failed. --resume runs them again.", err=True)
    if summary.error:
        click.echo(f"The summary failed. {one_line(summary.error)}", err=True)
    click.echo(f"Summary: {summary.path}")
    return 1 if failures or summary.error else 0


def _list(cases: list[Case], found: list[str]) -> None:
    for number, (case, standing) in enumerate(zip(cases, found, strict=True), 1):
        values = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in case.parameters.items())
        details = [" ".join(values), case.timeout and f"timeout {case.timeout:g} s", standing]
        said = "; ".join(str(detail) for detail in details if detail)
        click.echo(one_line(f"[{number}/{len(cases)}] {case.label}{': ' * bool(said)}{said}"))
    pending = len(cases) - found.count(FINISHED)
    click.echo(f"{counted(pending, 'case')} would run.")


def _folder_for(request: Request) -> Path:
    if request.out:
        return as_path(request.out)
    stem = file_stem(Path(request.target).stem)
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
        with contextlib.closing(Roster(request.scheduler, click.echo)) as roster:
            yield Cluster(roster)
