"""The parts of a page. They hold plain text, which each writer escapes in its own way."""

from dataclasses import dataclass, replace

from gpunb.app.summary import Section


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
