"""A report as Markdown, short enough for a GitHub issue."""

from gpunb.app.report.blocks import Block, Heading, Table, Text
from gpunb.display import markdown_table, markdown_text, one_line

MOST_CHARACTERS = 65_000  # GitHub takes 65,536
_LONGEST_TEXT = 500
_CUT = "The rest does not fit in an issue. The HTML report has more."


def page(blocks: list[Block]) -> str:
    """Tables are shortened until it fits."""
    for rows in (50, 25, 12):
        parts = list(filter(None, (_written(block, rows) for block in blocks)))
        if len(text := "\n\n".join(parts)) < MOST_CHARACTERS:
            return text + "\n"
    end = text.rfind("\n\n", 0, MOST_CHARACTERS - len(_CUT))
    return f"{text[:end]}\n\n{_CUT}\n"


def _written(block: Block, most_rows: int) -> str:
    match block:
        case Heading(text, level):
            return f"#{'#' * level} {markdown_text(one_line(text, _LONGEST_TEXT))}"
        case Text(text):
            return markdown_text(one_line(text, _LONGEST_TEXT))
        case Table():
            shown = block.first(most_rows)
            lines = [
                [one_line(c, _LONGEST_TEXT) for c in row] for row in (shown.header, *shown.rows)
            ]
            return f"{markdown_table(lines)}\n\n{shown.remark}".rstrip()
    return ""  # An issue cannot hold a picture in its text.
