"""The `gpunb` command. Exit status: 0 fine, 1 failed or slower, 2 bad input, 130 interrupted."""

import json
import signal
from collections import Counter
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import click

from gpunb.app.comparing import compare_runs
from gpunb.app.comparing.verdict_table import VerdictTable
from gpunb.app.gate import BUDGET_SECONDS, LEAST_REPEATS, Gate, SideFailed, run_gate
from gpunb.app.history import code_is_slower, history_of_runs, to_list, to_text
from gpunb.app.running.batch import Request, run_request
from gpunb.app.running.plan.expansion import is_target
from gpunb.app.running.plan.project import lay_out
from gpunb.app.running.resume.folder import FolderFull
from gpunb.app.sharing import add_pictures
from gpunb.app.verify import CAVEAT, verify
from gpunb.comparison.stored import SUITE_CONFIDENCE
from gpunb.comparison.verdict import CONFIDENCE, MARGIN
from gpunb.device import device_info
from gpunb.display import counted, one_line
from gpunb.errors import InputError, suggest
from gpunb.inputs.text import as_path
from gpunb.record import load_runs
from gpunb.record.loading import files_in, is_notebook
from gpunb.version import __version__


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # as from `| head`; click ends quietly
            raise
        except (InputError, OSError, FolderFull) as error:
            click.echo(f"Error: {one_line(error)}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


class _TakesWords(click.Command):
    """What follows `--` arrives untouched as `words`. click would mix it with its own arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.params["words"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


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


@main.command(cls=_TakesWords)
@click.argument("target", required=False)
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
@click.option(
    "--resume",
    is_flag=True,
    help="Skip the cases that finished in that folder, by default the target's latest.",
)
@click.option("--dry-run", is_flag=True, help="List the cases, and run nothing.")
@click.option("--gpu", metavar="INDEX|UUID", help="Show the cases this card alone.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the cases on this Dask cluster.")
@click.option("--repeats", metavar="N", help="Run each case so many times.")
@click.option("--timeout", metavar="SECONDS", help="Fail a case that takes longer.")
@click.pass_context
def run(ctx: click.Context, target: str | None, words: list[str], **options: Any) -> None:
    """Execute a plan, a notebook, a script or a command, and then the summary.

    TARGET is a .yaml, .ipynb or .py file, or the name of one of gpunb's own. The default is
    "quick". After `--` come a script's arguments, or in place of TARGET a whole command.
    """
    if target is None and (not words or (len(words) == 1 and is_target(words[0]))):
        target, words = next(iter(words), "quick"), []
    _stop_on_signals()
    ctx.exit(run_request(Request(target, words=words, **options)))


def _stop_on_signals() -> None:
    for name in ("SIGTERM", "SIGHUP"):  # Stop as for Ctrl-C, unless nohup has said otherwise.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)


def _verdict_options(command: Any) -> Any:
    options = [
        click.option("--json", "form", flag_value="json", help="Print a list of objects."),
        click.option(
            "--markdown", "form", flag_value="markdown", help="Print a table for a pull request."
        ),
        click.option(
            "--allow", multiple=True, metavar="FIELD", help="Let a field or a group differ."
        ),
        click.option(
            "--fail-on",
            multiple=True,
            default=["slow"],
            metavar="VERDICTS",
            help="Exit with 1 on: slow, ambiguous, missing, several with commas, or none.",
        ),
        click.option("--margin", default=MARGIN, help="A smaller change counts as none."),
        click.option("--confidence", default=CONFIDENCE, help="For each benchmark."),
        click.option(
            "--suite-confidence", default=SUITE_CONFIDENCE, help="That none is a false alarm."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _failing(fail_on: tuple[str, ...]) -> set[str]:
    choices = ("slow", "ambiguous", "missing", "none")
    failing = {word.strip().lower() for words in fail_on for word in words.split(",")}
    for word in failing.difference(choices):
        raise InputError(f"--fail-on cannot be {word!r}. {suggest(word, choices)}")
    return failing


def _print_verdicts(table: VerdictTable, form: str | None, failing: set[str]) -> int:
    """Returns the exit status."""
    if form == "json":
        click.echo(json.dumps(table.to_list(), indent=2))
    else:
        click.echo(table.to_markdown() if form == "markdown" else table.to_text())
    broken = table.new_runs_failed and failing != {"none"}
    return int(broken or any(row.verdict.lower() in failing for row in table.rows))


@main.command(context_settings={"show_default": True})
@click.argument("base")
@click.argument("new")
@_verdict_options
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
    failing = _failing(fail_on)
    ctx.exit(_print_verdicts(compare_runs(base, new, **options), form, failing))


@main.command(cls=_TakesWords, context_settings={"show_default": True})
@click.argument("base")
@click.option("--setup", metavar="TEXT", help="A shell command that builds each side first.")
@click.option(
    "--share",
    multiple=True,
    metavar="PATH",
    help="Give both sides the working tree's file or folder.",
)
@click.option("--repeats", default=LEAST_REPEATS, help="The least number of runs a side.")
@click.option("--budget", default=BUDGET_SECONDS, help="Add repeats up to so many seconds in all.")
@click.option("--timeout", type=float, help="Fail a run or a set-up that takes more seconds.")
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), help="Keep the runs in this folder."
)
@click.option("--gpu", metavar="INDEX|UUID", help="Show the command this card alone.")
@_verdict_options
@click.pass_context
def gate(ctx: click.Context, form: str | None, fail_on: tuple[str, ...], **options: Any) -> None:
    """Run a command on the commit BASE and on the working tree, and give verdicts.

    Each side runs in a temporary copy. The command must record runs, as a test does with the
    gpunb_measure fixture: gpunb gate origin/main -- pytest tests/perf
    """
    failing = _failing(fail_on)
    _stop_on_signals()
    try:
        table = run_gate(Gate(**options))
    except SideFailed as failure:
        click.echo(failure, err=True)
        ctx.exit(failure.status)
    ctx.exit(_print_verdicts(table, form, failing))


@main.command(context_settings={"show_default": True})
@click.argument("paths", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print an object for each benchmark.")
@click.option("--branch", metavar="NAME", help="Follow this branch in place of the current one.")
@click.option("--include-modified", is_flag=True, help="Count runs with uncommitted changes.")
@click.option(
    "--fail-on",
    type=click.Choice(["slow", "none"], case_sensitive=False),
    default="slow",
    help="Exit with 1 if a commit made something slower.",
)
@click.option("--margin", default=MARGIN, help="A smaller change counts as none.")
@click.option("--confidence", default=CONFIDENCE, help="That no change is a false alarm.")
@click.pass_context
def history(
    ctx: click.Context, paths: tuple[str, ...], as_json: bool, fail_on: str, **options: Any
) -> None:
    """Order stored runs by commit, and find where each benchmark changed.

    PATHS are notebooks, records or folders of them. Run it in the repository that they measured.
    """
    runs = load_runs(*paths, lean=True)
    for name, why in runs.problems.items():
        click.echo(one_line(f"{name}: {why}", 500), err=True)
    found = history_of_runs(runs, **options)
    click.echo(json.dumps(to_list(found), indent=2) if as_json else to_text(found))
    for warning in found.warnings if as_json else ():
        click.echo(warning, err=True)
    ctx.exit(int(fail_on == "slow" and code_is_slower(found)))


@main.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--out", required=True, metavar="FILE", help="Ends in .html, .md, .csv or .parquet.")
@click.option("--table", metavar="NAME", help="Export this table alone.")
def report(paths: tuple[str, ...], out: str, table: str | None) -> None:
    """Write one page about stored runs, or export their tables.

    PATHS are notebooks, records or folders of them. Nothing in them is executed.
    """
    from gpunb.app.report import checked_target, write_report  # Altair is slow to import.

    checked_target(out, table)
    runs = load_runs(*paths, lean=True)
    path = write_report(runs, out, table=table)
    for name, why in runs.problems.items():
        click.echo(one_line(f"{name}: {why}", 500), err=True)
    click.echo(f"{runs.describe()[0]}: {path}")


@main.command("verify")
@click.argument("paths", nargs=-1, required=True)
@click.pass_context
def verify_command(ctx: click.Context, paths: tuple[str, ...]) -> None:
    """Say whether a record is whole, and whether its notebook's source is what ran.

    PATHS are notebooks, records or folders of them. Nothing in them is executed.
    """
    found = []
    for findings in verify(list(map(as_path, paths))):
        click.echo(f"{findings}\n", err=findings.is_bad_input)
        found.append(findings)
    if not found:
        raise InputError(f"There is no record in {', '.join(paths)}. A summary holds none.")
    passed = sum(findings.passed for findings in found)
    if len(found) > 1:
        click.echo(f"{passed:,} of {len(found):,} files passed.")
    click.echo(CAVEAT)
    ctx.exit(2 if any(findings.is_bad_input for findings in found) else int(passed < len(found)))


@main.command()
@click.argument("folder", type=click.Path(file_okay=False))
def init(folder: str) -> None:
    """Copy gpunb's notebooks and parameters into FOLDER. No file is overwritten."""
    fates = dict(lay_out(as_path(folder)))
    for file in (file for file, fate in fates.items() if fate == "differs"):
        click.echo(f"Kept your {file}, which differs from gpunb's.")
    written = counted(Counter(fates.values())["written"], "file")
    click.echo(f"Wrote {written}. In {folder}, try `gpunb run`, or open notebooks/your_code.ipynb.")


@main.command()
@click.argument("name")
@click.option("--from", "source", metavar="PATH", help="A folder, an archive or a mirror's URL.")
def data(name: str, source: str | None) -> None:
    """Download, verify and prepare the dataset NAME, such as delicious, in data/cache."""
    datasets = entry_points(group="gpunb.datasets")
    if name.lower() not in datasets.names:
        raise InputError(f"No dataset is called {name!r}. {suggest(name, sorted(datasets.names))}")
    click.echo(datasets[name.lower()].load()(source))


@main.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
def render(paths: tuple[Path, ...]) -> None:
    """Add missing chart pictures to executed notebooks, or to folders of them."""
    for path in paths:
        for notebook in filter(is_notebook, files_in(path)) if path.is_dir() else [path]:
            click.echo(f"{notebook}: {add_pictures(notebook, is_patient=True)} pictures added")
