"""`gpunb report`: stored runs as one page of HTML or Markdown, or as a CSV or Parquet table."""

from pathlib import Path

from gpunb.app.report import export
from gpunb.app.report.contents import blocks_of
from gpunb.app.report.page import html_page, markdown_page
from gpunb.errors import InputError
from gpunb.files import write_atomically
from gpunb.inputs.text import PathLike, as_path
from gpunb.record import Runs

_PAGES = {".html": html_page, ".htm": html_page, ".md": markdown_page}
_TABLES = {".csv": export.to_csv, ".parquet": export.to_parquet}


def write_report(runs: Runs, out: PathLike, *, table: str | None = None) -> Path:
    """The suffix of `out` chooses the form. `table` names the one to export; by default, all."""
    path = checked_target(out, table)
    suffix = path.suffix.lower()
    if not runs.records and (suffix in _TABLES or not runs.problems):
        why = (f"{name}: {problem}" for name, problem in list(runs.problems.items())[:3])
        raise InputError(" ".join(["No run was found.", *why]))
    if suffix in _TABLES:
        content = _TABLES[suffix](export.long_table(runs, table))
    else:
        content = _PAGES[suffix](list(blocks_of(runs, with_charts=suffix != ".md"))).encode()
    write_atomically(path, content)
    return path


def checked_target(out: PathLike, table: str | None) -> Path:
    path = as_path(out)
    if path.is_dir() or path.suffix.lower() not in _PAGES | _TABLES:
        raise InputError(f"{path} must be a file that ends in .html, .md, .csv or .parquet.")
    if table and path.suffix.lower() in _PAGES:
        raise InputError("A page shows every table. To export one, write a .csv or .parquet file.")
    return path
