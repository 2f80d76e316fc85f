"""How results show themselves in a terminal and in a notebook. Users' text stays text."""

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

_SUFFIX_UNITS = {
    "_bytes_per_second": (" bandwidth", "B/s"),
    "_hz": ("", "Hz"),
    "_watts": ("", "W"),
}
_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "µ"))
# An underscore within a word is no markup. A leading sign starts a list.
_MARKUP = re.compile(r"[\\`*\[\]<>|#$~&!\u2060]|(?<![^\W_])_|_(?![^\W_])|^[-+](?![\d.])")
# GitHub finds mentions, references, links and emoji after escapes; a word joiner breaks them.
_GITHUB_ACTS_ON = re.compile(r"@(?=\w)|#(?=\d)|:(?=//|[a-z+-][\w+-]*:)|\b(www(?=\.)|GH(?=-\d))")


class Described(ABC):
    """A result that shows as a title over a table of facts."""

    @abstractmethod
    def describe(self) -> tuple[str, dict[str, str]]: ...

    def __repr__(self) -> str:
        title, rows = self.describe()
        width = max(map(len, rows), default=0)
        return "\n".join([title, *(f"  {key:<{width}}  {text}" for key, text in rows.items())])

    def _repr_html_(self) -> str:
        title, rows = self.describe()
        cell = '<td style="text-align:left; min-width:10em">{}</td>'.format
        body = "".join(
            f"<tr>{cell(html.escape(key))}{cell(html.escape(text))}</tr>"
            for key, text in rows.items()
        )
        return f"<p><b>{html.escape(title)}</b></p><table>{body}</table>"


def listing(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f", … {names[-1]}" if len(names) > most else "")


def quantity(value: float, unit: str) -> str:
    """Three significant digits with an SI prefix: 3.35 TB/s, 12.0 µs."""
    rounded = float(f"{value:.3g}")
    if rounded == 0:
        return f"0 {unit}"
    scales = [pair for pair in _PREFIXES if unit != "s" or pair[0] <= 1]
    scale, prefix = next((pair for pair in scales if abs(rounded) >= pair[0]), (1e-9, "n"))
    scaled = rounded / scale
    digits = f"{scaled:,.0f}" if abs(scaled) >= 100 else f"{scaled:#.3g}"
    return f"{digits} {prefix}{unit}"


def byte_size(count: int) -> str:
    for scale, unit in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def labelled(key: str, value: Any) -> tuple[str, str]:
    """A field whose name ends in its unit, as a person would write it."""
    if isinstance(value, list):
        value = ", ".join(value) or "none"
    elif value is not None and key.endswith("_bytes"):
        key, value = key.removesuffix("_bytes"), byte_size(value)
    for suffix, (noun, unit) in _SUFFIX_UNITS.items():
        if value is not None and key.endswith(suffix):
            key, value = key.removesuffix(suffix) + noun, quantity(value, unit)
    return key.replace("_", " "), "unknown" if value is None else str(value)


def one_line(text: object, longest: int | None = None) -> str:
    """Without the colour codes and control characters that a terminal would act on."""
    printable = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]", "", str(text))
    line = " ".join(printable.split())
    return f"{line[: longest - 1]}…" if longest and len(line) > longest else line


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def numbered(label: str, texts: Iterable[str]) -> dict[str, str]:
    """Rows for `describe`: "warning 1", "warning 2" and so on."""
    return {f"{label} {number}": text for number, text in enumerate(texts, 1)}


def markdown_text(text: object) -> str:
    """Put text on one line, with nothing in it that Markdown, HTML, MathJax or GitHub acts on.

    Args:
        text: Anything, such as a name from a stranger's record.

    Returns:
        Markdown that shows the text as it is.

    Example:
        >>> markdown_text("*not bold*")
    """
    joined = _GITHUB_ACTS_ON.sub("\\g<0>\u2060", one_line(text))
    return _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", joined)


def markdown_table(lines: list[list[str]]) -> str:
    """The first line is the header."""
    header, *rows = ([markdown_text(cell) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows))
