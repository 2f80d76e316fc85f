"""A report as one HTML file. It has no script, and fetches nothing."""

import base64
import html
from collections.abc import Iterator

from gpunb import charts
from gpunb.app.report.blocks import Block, Charts, Heading, Table, Text
from gpunb.display import one_line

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


def page(blocks: list[Block]) -> str:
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
            yield from map(_picture, map(charts.specification, section.charts))
            yield from _parts(Text(section.omission))


def _picture(spec: dict) -> str:
    """As an image, an SVG can run nothing, whatever text it holds."""
    try:
        content = base64.b64encode(charts.to_svg(spec).encode()).decode()
    except ValueError:
        return _tag("p", "A chart could not be drawn.")
    title = html.escape(one_line(spec.get("title", {}).get("text", "A chart")))
    return f'<img alt="{title}" src="data:image/svg+xml;base64,{content}">'


def _cell(text: str) -> str:
    """Only long text wraps."""
    return f"<td>{_tag('p', text)}</td>" if len(text) > 80 else _tag("td", text)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(one_line(text, _LONGEST_TEXT))}</{name}>"
