"""The parts of a report's page, which hold plain text, and their forms in HTML and Markdown."""

import base64
import html
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpunb import charts
from gpunb.app.summary import Section
from gpunb.display import markdown_table, markdown_text, one_line

_LONGEST_TEXT = 2000
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>gpunb report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 90em; margin: 2em auto; padding: 0 1em;
       color: #1a1a1a; background: white; overflow-wrap: break-word }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
h3 { margin-bottom: 0 }
img { max-width: 100%; margin: 0.6em 1.5em 0.6em 0; vertical-align: top }
div { max-height: 32em; overflow: auto; margin: 0.8em 0 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 0.25em 0.9em; text-align: left; vertical-align: top; white-space: nowrap }
td p { margin: 0; width: 48em; white-space: normal }
th { position: sticky; top: 0; background: #e8eef3 }
tr:nth-child(odd) td { background: #f7f7f7 }
</style>
</head>
<body>
BODY
</body>
</html>
"""

MOST_CHARACTERS = 65_000  # GitHub takes 65,536
_LONGEST_MARKDOWN = 500
_CUT = "The rest does not fit in an issue. The HTML report has more."


@dataclass(frozen=True)
class Heading:
    text: str
    level: int


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    total: int = 0  # of rows, if there are more than these

    def first(self, count: int) -> "Table":
        return replace(self, rows=self.rows[:count], total=max(self.total, len(self.rows)))

    @property
    def remark(self) -> str:
        cut = self.total > len(self.rows)
        return f"These are the first {len(self.rows):,} of {self.total:,} rows." if cut else ""


@dataclass(frozen=True)
class Charts:
    section: Section


Block = Heading | Text | Table | Charts


def html_page(blocks: list[Block]) -> str:
    """It has no script, and fetches nothing."""
    return _PAGE.replace("BODY", "\n".join(part for block in blocks for part in _parts(block)))


def _parts(block: Block) -> Iterator[str]:
    match block:
        case Heading(text, level):
            yield _tag(f"h{level}", text)
        case Text(text) if text:
            yield _tag("p", text)
        case Table(header, rows):
            lines = [[_tag("th", cell) for cell in header]]
            lines += [list(map(_cell, row)) for row in rows]
            body = "\n".join(f"<tr>{''.join(line)}</tr>" for line in lines)
            yield f'<div tabindex="0"><table>\n{body}\n</table></div>'
            yield from _parts(Text(block.remark))
        case Charts(section) if section.charts and not charts.can_draw():
            yield _tag("p", "Charts need vl-convert-python, which was not installed.")
        case Charts(section):
            yield from map(_picture, section.specifications)
            yield from _parts(Text(section.omission))


def _picture(spec: dict) -> str:
    """As an image, an SVG can run nothing, whatever text it holds."""
    try:
        content = base64.b64encode(charts.to_svg(spec).encode()).decode()
    except ValueError:
        return _tag("p", "A chart could not be drawn.")
    title = spec.get("title", "A chart")
    text = html.escape(one_line(title["text"] if isinstance(title, dict) else title))
    return f'<img alt="{text}" src="data:image/svg+xml;base64,{content}">'


def _cell(text: str) -> str:
    """Only long text wraps."""
    return f"<td>{_tag('p', text)}</td>" if len(text) > 80 else _tag("td", text)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(one_line(text, _LONGEST_TEXT))}</{name}>"


def markdown_page(blocks: list[Block]) -> str:
    """Tables are shortened until it fits in a GitHub issue."""
    for rows in (50, 25, 12):
        parts = list(filter(None, (_written(block, rows) for block in blocks)))
        if len(text := "\n\n".join(parts)) < MOST_CHARACTERS:
            return text + "\n"
    end = text.rfind("\n\n", 0, MOST_CHARACTERS - len(_CUT))
    return f"{text[:end]}\n\n{_CUT}\n"


def _written(block: Block, most_rows: int) -> str:
    match block:
        case Heading(text, level):
            return f"#{'#' * level} {markdown_text(one_line(text, _LONGEST_MARKDOWN))}"
        case Text(text):
            return markdown_text(one_line(text, _LONGEST_MARKDOWN))
        case Table():
            shown = block.first(most_rows)
            lines = [
                [one_line(c, _LONGEST_MARKDOWN) for c in row] for row in (shown.header, *shown.rows)
            ]
            return f"{markdown_table(lines)}\n\n{shown.remark}".rstrip()
    return ""  # An issue cannot hold a picture in its text.
