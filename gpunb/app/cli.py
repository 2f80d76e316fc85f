"""The `gpunb` command. Exit status: 0 fine, 1 a case failed, 2 bad input, 130 interrupted."""

import json
import signal
from pathlib import Path
from typing import Any

import click

from gpunb.app.batch import run_batch
from gpunb.app.plan import cases_for
from gpunb.app.sharing import add_pictures
from gpunb.device import device_info
from gpunb.errors import InputError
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


@main.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
def render(paths: tuple[Path, ...]) -> None:
    """Add missing chart pictures to executed notebooks, or to folders of them."""
    for path in paths:
        for notebook in sorted(path.glob("*.ipynb")) if path.is_dir() else [path]:
            click.echo(f"{notebook}: {add_pictures(notebook)} pictures added")
