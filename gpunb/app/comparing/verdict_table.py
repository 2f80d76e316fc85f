"""What `gpunb compare` found, as text, Markdown or JSON."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from gpunb.comparison.cost import in_unit
from gpunb.comparison.verdict import describe_interval
from gpunb.display import markdown_table, markdown_text, one_line

MISSING = "MISSING"
_NOTES_AT_EACH_END = 15
_HEADER = ["benchmark", "device", "base", "new", "change", "interval", "runs", "verdict"]


@dataclass(frozen=True)
class Row:
    name: str
    device: str
    verdict: str
    reason: str
    base_runs: int
    new_runs: int
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    base_seconds: float | None = None
    new_seconds: float | None = None
    hint: str = ""  # what keeps it AMBIGUOUS, in a few words
    base_value: float | None = None  # in `unit`, which only for a cost is other than seconds
    new_value: float | None = None
    unit: str = "s"

    def cells(self) -> list[str]:
        numbers = [""] * 4
        if self.ratio and self.interval:
            numbers = [
                one_line(in_unit(v or 0, self.unit)) for v in (self.base_value, self.new_value)
            ]
            numbers += [f"{self.ratio - 1:+.2%}", describe_interval(self.interval)]
        names = [one_line(text) for text in (self.name, self.device)]
        verdict = f"{self.verdict}: {self.hint}" if self.hint else self.verdict
        return [*names, *numbers, f"{self.base_runs}, {self.new_runs}", verdict]


@dataclass(frozen=True)
class VerdictTable:
    rows: list[Row]
    notes: list[str]
    clocks: tuple[str, str]  # on each side: locked, steady, varying or unknown
    new_runs_failed: bool

    def to_list(self) -> list[dict[str, Any]]:
        notes = self.notes
        if len(notes) > 2 * _NOTES_AT_EACH_END + 1:  # Every row repeats them.
            more = f"{len(notes) - 2 * _NOTES_AT_EACH_END:,} more notes are in the text output."
            notes = [*notes[:_NOTES_AT_EACH_END], more, *notes[-_NOTES_AT_EACH_END:]]
        return [asdict(row) | {"notes": notes} for row in self.rows]

    def to_text(self) -> str:
        lines = [_HEADER, *(row.cells() for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*table, "", *self._remarks()])

    def to_markdown(self) -> str:
        table = markdown_table([_HEADER, *(row.cells() for row in self.rows)])
        return "\n".join([table, "", *(f"- {markdown_text(text)}" for text in self._remarks())])

    def _remarks(self) -> list[str]:
        counts = Counter(row.verdict for row in self.rows)
        tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
        return [f"{tally}.", *map(one_line, self.notes)]
