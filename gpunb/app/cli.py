"""The `gpunb` command. Exit status: 0 fine, 1 failed or slower, 2 bad input, 130 interrupted."""

import json
import signal
from pathlib import Path
from typing import Any

import click

from gpunb.app.batch import run_batch
from gpunb.app.comparing import compare_runs
from gpunb.app.plan import cases_for
from gpunb.app.sharing import add_pictures
from gpunb.comparison.stored import SUITE_CONFIDENCE
from gpunb.comparison.verdict import CONFIDENCE, MARGIN
from gpunb.device import device_info
from gpunb.errors import InputError, suggest
from gpunb.files import file_stem, runs_folder
from gpunb.inputs.text import as_path
from gpunb.record.run import new_run_id
from gpunb.version import __version__


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            click.echo("Interrupted. The cases that finished are saved.", err=True)
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpunb")
def main() -> None:
    """GPU experiments as notebooks that carry their own evidence."""


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print every field as JSON.")
@click.option("--device", default="auto", help="auto, cpu, gpu, gpu:1 or gpu:<UUID>.")
def info(as_json: bool, device: str) -> None:
    """Describe the device, or say why no GPU can be used and what would mend that."""
    described = device_info(device)
    click.echo(json.dumps(described.to_dict(), indent=2) if as_json else repr(described))


@main.command()
@click.argument("target", default="quick")
@click.option("-f", "presets", multiple=True, metavar="PRESET", help="A preset's file or name.")
@click.option(
    "-p",
    "overrides",
    type=(str, str),
    multiple=True,
    metavar="NAME VALUE",
    help="Set one parameter: 1e-3, true, '[1, 2]' or text.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for the results. By default, a new one in data/runs.",
)
@click.pass_context
def run(
    ctx: click.Context,
    target: str,
    presets: tuple[str, ...],
    overrides: tuple[tuple[str, str], ...],
    out: Path | None,
) -> None:
    """Execute a plan or a notebook, and then the summary.

    TARGET is a .yaml or .ipynb file, or the name of one of gpunb's own. The default is "quick".
    """
    cases = cases_for(target, presets, overrides)
    folder = out or runs_folder() / f"{file_stem(Path(target).stem)}-{new_run_id()}"
    for name in ("SIGTERM", "SIGHUP"):  # Stop as for Ctrl-C, unless nohup has said otherwise.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    outcomes, summary = run_batch(cases, as_path(folder))
    failures = sum(bool(outcome.error) for outcome in outcomes)
    if failures:
        click.echo(f"{failures} of {len(cases)} cases failed.", err=True)
    if summary.error:
        click.echo(f"The summary failed. {summary.error}", err=True)
    click.echo(f"Summary: {summary.path}")
    ctx.exit(1 if failures or summary.error else 0)


@main.command(context_settings={"show_default": True})
@click.argument("base")
@click.argument("new")
@click.option("--json", "form", flag_value="json", help="Print a list of objects.")
@click.option("--markdown", "form", flag_value="markdown", help="Print a table for a pull request.")
@click.option("--allow", multiple=True, metavar="FIELD", help="Let a field or a group differ.")
@click.option(
    "--fail-on",
    multiple=True,
    default=["slow"],
    metavar="VERDICTS",
    help="Exit with 1 on: slow, ambiguous, missing, several with commas, or none.",
)
@click.option("--margin", default=MARGIN, help="A smaller change counts as none.")
@click.option("--confidence", default=CONFIDENCE, help="For each benchmark.")
@click.option("--suite-confidence", default=SUITE_CONFIDENCE, help="That none is a false alarm.")
@click.option(
    "--noise", type=float, help="Relative deviation between reruns, if a side has one run."
)
@click.pass_context
def compare(
    ctx: click.Context,
    base: str,
    new: str,
    form: str | None,
    fail_on: tuple[str, ...],
    **options: Any,
) -> None:
    """Give a verdict on each benchmark of two sets of stored runs.

    BASE and NEW are notebooks, records, NVBench JSON files, or folders of them.
    """
    choices = ("slow", "ambiguous", "missing", "none")
    failing = {word.strip().lower() for words in fail_on for word in words.split(",")}
    for word in failing.difference(choices):
        raise InputError(f"--fail-on cannot be {word!r}. {suggest(word, choices)}")
    report = compare_runs(base, new, **options)
    if form == "json":
        click.echo(json.dumps(report.to_list(), indent=2))
    else:
        click.echo(report.to_markdown() if form == "markdown" else report.to_text())
    broken = report.new_runs_failed and failing != {"none"}
    ctx.exit(int(broken or any(row.verdict.lower() in failing for row in report.rows)))


@main.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
def render(paths: tuple[Path, ...]) -> None:
    """Add missing chart pictures to executed notebooks, or to folders of them."""
    for path in paths:
        for notebook in sorted(path.glob("*.ipynb")) if path.is_dir() else [path]:
            click.echo(f"{notebook}: {add_pictures(notebook)} pictures added")
