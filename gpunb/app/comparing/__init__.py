"""`gpunb compare`: a verdict for every benchmark in two sets of stored runs."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import geometric_mean
from typing import Any

from gpunb.app.comparing.matching import Match, Replicas, match_runs
from gpunb.app.comparing.stored_runs import Timing, load_sides
from gpunb.app.comparing.verdict_table import MISSING, Row, VerdictTable
from gpunb.comparison import Cost, stored
from gpunb.comparison.verdict import (
    AMBIGUOUS,
    CONFIDENCE,
    FAST,
    MARGIN,
    SLOW,
    Estimate,
    checked_rule,
    explain,
    obstacle,
)
from gpunb.errors import InputError, real_number
from gpunb.inputs.text import PathLike


@dataclass(frozen=True)
class _Benchmark:
    name: str
    device: str
    base: list[Timing]
    new: list[Timing]

    @property
    def has_samples(self) -> bool:
        return all(timing.typical for timing in self.base + self.new)

    @property
    def cost(self) -> Cost | None:
        """As the base has it, so that a change cannot widen its own margin."""
        return self.base[0].cost

    @property
    def unit(self) -> str:
        return self.cost.unit if self.cost else "s"

    def margin(self, usual: float) -> float:
        return usual if not self.cost or self.cost.margin is None else self.cost.margin

    def estimate(self, noise: float | None) -> Estimate:
        """`noise` is the user's, for times."""
        if self.cost and (noise is None or self.unit != "s"):
            noise = self.cost.noise
        return stored.estimate_change(*self.processes, noise)

    @functools.cached_property
    def processes(self) -> tuple[list[stored.Process], list[stored.Process]]:
        """Base's and new's. A mean is never compared with a trimmed mean."""
        chosen = attrgetter("typical" if self.has_samples else "mean")
        base, new = (list(filter(None, map(chosen, side))) for side in (self.base, self.new))
        return base, new

    def notes(self, estimate: Estimate, any_mode: bool) -> list[str]:
        """Raises if it was timed in different ways, unless `any_mode`."""
        tails = stored.tails_note(*self.processes, estimate)
        notes = [f"{self.name}: {note}" for note in tails]
        base, new = (sorted({timing.mode for timing in side}) for side in (self.base, self.new))
        if len({*base, *new}) == 1:
            return notes
        how = (
            f"the mode of {self.name} is {' or '.join(base)} in base and {' or '.join(new)} in new"
        )
        if not any_mode:
            raise InputError(
                f"The runs are not comparable: {how}. A function that waits for the GPU is timed "
                "by the wall clock. Time both alike, or pass --allow mode."
            )
        return [*notes, f"Allowed to differ: {how}."]


def compare_runs(
    base: PathLike,
    new: PathLike,
    *,
    allow: Sequence[str] = (),
    margin: float = MARGIN,
    confidence: float = CONFIDENCE,
    suite_confidence: float = stored.SUITE_CONFIDENCE,
    noise: float | None = None,
) -> VerdictTable:
    """Give a verdict on each benchmark of two sets of stored runs, as `gpunb compare` does.

    Args:
        base: A notebook, a record, an NVBench JSON file, or a folder of them.
        new: The same, for the version that is judged.
        allow: The fields or groups of fields that may differ, such as "device" or "mode".
        margin: A smaller relative change than this counts as none.
        confidence: Of each benchmark's interval.
        suite_confidence: The chance that none of the verdicts is a false alarm.
        noise: The relative deviation between reruns to assume, if a side has only one run.

    Returns:
        A table with `.rows` and `.notes`, and `.to_text()`, `.to_markdown()` and `.to_list()`.

    Raises:
        InputError: If the runs were made under different conditions that `allow` does not name.

    Example:
        >>> print(compare_runs("results/base", "results/new").to_text())
    """
    margin, alpha = checked_rule(margin, confidence)
    suite_alpha = 1 - real_number("suite_confidence", suite_confidence, 0.5, 0.999999)
    noise = None if noise is None else real_number("noise", noise, 0, 1)
    before, after = load_sides(base, new)
    matches = match_runs(before.runs, after.runs, allow)
    cases = zip(matches, _case_names(matches) if len(matches) > 1 else [""], strict=True)
    benchmarks = [benchmark for match, name in cases for benchmark in _benchmarks(match, name)]
    paired = [benchmark for benchmark in benchmarks if benchmark.base and benchmark.new]
    if not paired:
        sides = [
            next((b.name for b in benchmarks if getattr(b, s)), "nothing") for s in ("base", "new")
        ]
        raise InputError(f"No benchmark is on both sides. Base has {sides[0]}, and new {sides[1]}.")
    estimates = [benchmark.estimate(noise) for benchmark in paired]
    notes = [*before.notes, *after.notes, *(note for match in matches for note in _notes(match))]
    for benchmark, estimate in zip(paired, estimates, strict=True):
        notes += benchmark.notes(estimate, "mode" in allow)
    clock_change = math.expm1(max((estimate.clock_change for estimate in estimates), key=abs))
    if "clocks" in allow:
        estimates = [replace(estimate, clock_change=0) for estimate in estimates]
        notes.append(f"Allowed to differ: the SM clock, by up to {clock_change:+.1%}.")
    elif abs(clock_change) > margin:
        notes.append(
            f"The SM clock differed by up to {clock_change:+.1%}, and the intervals allow for "
            "that. If it is the change being tested, pass --allow clocks."
        )
    margins = [benchmark.margin(margin) for benchmark in paired]
    alphas = stored.suite_alphas(estimates, margins, alpha, suite_alpha)
    rows = [_row(*judged) for judged in zip(paired, estimates, alphas, margins, strict=True)]
    rows += [_missing(lone) for lone in benchmarks if not (lone.base and lone.new)]
    notes += stored.one_run_note(min(len(b.base) for b in paired), min(len(b.new) for b in paired))
    if after.has_failures:
        notes.append("Some of the new runs failed.")
    if not all(benchmark.has_samples for benchmark in paired):
        notes.append("Where sample files were absent, or were not that run's, means were compared.")
    base_clocks, new_clocks = (
        "/".join(sorted({run.clocks for run in side.runs})) for side in (before, after)
    )
    return VerdictTable(
        rows, list(dict.fromkeys(notes)), (base_clocks, new_clocks), after.has_failures
    )


def _benchmarks(match: Match, prefix: str) -> list[_Benchmark]:
    device = " → ".join(
        dict.fromkeys(str(run.conditions["device.name"]) for run in match.base + match.new)
    )

    def timings(side: Replicas, name: str) -> list[Timing]:
        return [run.timings[name] for run in side if name in run.timings]

    return [
        _Benchmark(
            f"{prefix}: {name}".removeprefix(": "),
            device,
            timings(match.base, name),
            timings(match.new, name),
        )
        for name in dict.fromkeys(name for run in match.base + match.new for name in run.timings)
    ]


def _case_names(matches: list[Match]) -> Iterator[str]:
    """Runs of one experiment are told apart by the conditions that vary within a side."""

    @functools.cache
    def fields(experiment: str, side: str) -> list[str]:
        runs = (run for match in matches for run in getattr(match, side)[:1])
        telling = _telling_fields([run.conditions for run in runs if run.experiment == experiment])
        return [field for field in telling if field != "device.name"]  # It has its own column.

    for match in matches:
        experiment = (match.base or match.new)[0].experiment
        labels = []
        for side in ("base", "new"):
            own = (getattr(match, side) or match.base or match.new)[0].conditions
            labels += [
                f"{field.removeprefix('parameters.')}={own.get(field)}"
                for field in fields(experiment, side)
            ]
        yield " ".join([experiment, *dict.fromkeys(labels)])


def _telling_fields(cases: list[dict[str, Any]]) -> list[str]:
    """Just enough of them to tell the cases apart. Short parameters serve best."""

    def distinct(fields: list[str]) -> int:
        return len({repr([case.get(field) for field in fields]) for case in cases})

    def obscurity(field: str) -> tuple[bool, bool, int]:
        length = max(len(f"{field}{case.get(field)}") for case in cases)
        return field != "device.name", not field.startswith("parameters."), length

    kept = list(dict.fromkeys(field for case in cases for field in case))
    for field in sorted(kept, key=obscurity, reverse=True):
        if distinct(rest := [other for other in kept if other != field]) == distinct(kept):
            kept = rest
    return kept


def _row(benchmark: _Benchmark, estimate: Estimate, alpha: float, margin: float) -> Row:
    base, new = benchmark.processes
    verdict, data = estimate.verdict(margin, alpha), (min(len(base), len(new)), "runs a side")
    before, after = (geometric_mean(process.seconds for process in side) for side in (base, new))
    hint = obstacle(estimate, margin, alpha, *data)[0] if verdict == AMBIGUOUS else ""
    if benchmark.unit != "s":
        hint = {FAST: "lower", SLOW: "higher"}.get(verdict, hint)
    return Row(
        benchmark.name,
        benchmark.device,
        verdict,
        explain(estimate, margin, alpha, *data, "time" if benchmark.unit == "s" else "cost"),
        len(base),
        len(new),
        math.exp(estimate.centre),
        estimate.interval(alpha),
        before if benchmark.unit == "s" else None,
        after if benchmark.unit == "s" else None,
        hint,
        before,
        after,
        benchmark.unit,
    )


def _missing(lone: _Benchmark) -> Row:
    reason = f"It was measured in {'base' if lone.base else 'new'} only."
    return Row(lone.name, lone.device, MISSING, reason, len(lone.base), len(lone.new))


def _notes(match: Match) -> list[str]:
    notes = [f"Allowed to differ: {field} is {how}." for field, how in match.waived.items()]
    if not (match.base and match.new):
        return notes
    base_code, new_code = ({run.code for run in side} for side in (match.base, match.new))
    experiment = match.base[0].experiment
    if {run.identity for run in match.base} & {run.identity for run in match.new}:
        notes.append(f"The same run of {experiment} is on both sides.")
    elif base_code == new_code != {()}:
        notes.append(f"The code under test in {experiment} is identical on both sides.")
    if max(len(base_code), len(new_code)) > 1:
        notes.append(f"One side of {experiment} mixes versions of the code under test.")
    return notes
