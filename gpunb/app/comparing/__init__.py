"""`gpunb compare`: a verdict for every benchmark in two sets of stored runs."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import geometric_mean
from typing import Any

from gpunb.app.comparing.matching import Match, Replicas, match_runs
from gpunb.app.comparing.stored_runs import StoredRun, Timing, load_sides
from gpunb.app.comparing.unnamed import with_lasting_names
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
from gpunb.display import counted
from gpunb.errors import InputError, real_number
from gpunb.inputs.text import PathLike
from gpunb.record.labels import stem_of

_MOST_NAMED = 20


@dataclass(frozen=True)
class _Benchmark:
    name: str
    case: str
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

    def noise(self, given: float | None) -> float | None:
        """The user gives one for times only."""
        return self.cost.noise if self.cost and (given is None or self.unit != "s") else given

    @functools.cached_property
    def sides(self) -> stored.Sides:
        """A mean is never compared with a trimmed mean."""
        chosen = attrgetter("typical" if self.has_samples else "mean")
        base, new = (list(filter(None, map(chosen, side))) for side in (self.base, self.new))
        return stored.Sides.of(base, new)

    def notes(self, noise: float | None, any_mode: bool) -> list[str]:
        """Raises if it was timed in different ways, unless `any_mode`."""
        notes = [f"{self.name}: {note}" for note in self.sides.notes(self.noise(noise))]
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
    (base_runs, new_runs), naming_notes = with_lasting_names([before.runs, after.runs])
    matches = match_runs(base_runs, new_runs, allow)
    cases = zip(matches, _case_names(matches) if len(matches) > 1 else [""], strict=True)
    benchmarks = [benchmark for match, name in cases for benchmark in _benchmarks(match, name)]
    paired = [benchmark for benchmark in benchmarks if benchmark.base and benchmark.new]
    if not paired:
        sides = [
            next((b.name for b in benchmarks if getattr(b, s)), "nothing") for s in ("base", "new")
        ]
        raise InputError(f"No benchmark is on both sides. Base has {sides[0]}, and new {sides[1]}.")
    estimates, spell_notes = _estimates(paired, noise)
    notes = [*before.notes, *after.notes, *naming_notes]
    notes += [note for match in matches for note in _notes(match)]
    notes += [note for benchmark in paired for note in benchmark.notes(noise, "mode" in allow)]
    notes += [*spell_notes, *_untimed_note(matches)]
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
    rows = [_row(*each, noise) for each in zip(paired, estimates, alphas, margins, strict=True)]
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


def _estimates(paired: list[_Benchmark], noise: float | None) -> tuple[list[Estimate], list[str]]:
    """Slow spells belong to a machine, so benchmarks timed alike in the same runs share them."""

    def suite_of(benchmark: _Benchmark) -> tuple[str, str, bool]:
        return benchmark.case, benchmark.device, benchmark.sides.base[0].on_host

    suites = defaultdict(list)
    for benchmark in paired:
        # Without samples, a spread may as well be the benchmark's own.
        if benchmark.has_samples and not benchmark.cost:
            suites[suite_of(benchmark)].append(benchmark.sides)
    shared = {suite: stored.shared_unsteadiness(members) for suite, members in suites.items()}
    estimates, widest = [], 0.0
    for benchmark in paired:
        own_noise, lent = benchmark.noise(noise), shared.get(suite_of(benchmark), 0.0)
        estimates.append(benchmark.sides.estimate(own_noise, lent))
        if own_noise is None and lent > 2 * benchmark.sides.base[0].usual_noise:
            widest = max(widest, lent)
    note = (
        "Most benchmarks were unsteady within a run, so the others' intervals also allow for "
        f"reruns that vary by up to {widest:.1%}. Take more runs, or pass --noise."
    )
    return estimates, [note] if widest else []


def _untimed_note(matches: list[Match]) -> list[str]:
    """A benchmark that only one side timed has a row, as MISSING. These have none."""
    names = []
    for match in matches:
        runs = match.base + match.new
        timed = {stem_of(name) for run in runs for name in run.timings}
        names += [name for run in runs for name in run.untimed if name not in timed]
    if not (names := list(dict.fromkeys(names))):
        return []
    listing = "; ".join(names[:_MOST_NAMED]) + "; and others" * (len(names) > _MOST_NAMED)
    return [
        f"{counted(len(names), 'benchmark')} left out, as skipped, failed or not measured on "
        f"either side: {listing}."
    ]


def _benchmarks(match: Match, prefix: str) -> list[_Benchmark]:
    device = " → ".join(
        dict.fromkeys(str(run.conditions["device.name"]) for run in match.base + match.new)
    )

    def timings(side: Replicas, name: str) -> list[Timing]:
        return [run.timings[name] for run in side if name in run.timings]

    return [
        _Benchmark(
            f"{prefix}: {name}".removeprefix(": "),
            prefix,
            device,
            timings(match.base, name),
            timings(match.new, name),
        )
        for name in dict.fromkeys(name for run in match.base + match.new for name in run.timings)
    ]


def _case_names(matches: list[Match]) -> Iterator[str]:
    """Runs of one experiment are told apart by the conditions that vary within a side."""
    cases: dict[tuple[str, str], list[StoredRun]] = defaultdict(list)
    for match in matches:
        for side in ("base", "new"):
            for run in getattr(match, side)[:1]:
                cases[run.experiment, side].append(run)

    @functools.cache
    def fields(experiment: str, side: str) -> list[str]:
        telling = _telling_fields([run.conditions for run in cases[experiment, side]])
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
    kept = [field for field in kept if distinct([field]) > 1]
    count = distinct(kept)
    for field in sorted(kept, key=obscurity, reverse=True):
        if distinct(rest := [other for other in kept if other != field]) == count:
            kept = rest
    return kept


def _row(
    benchmark: _Benchmark, estimate: Estimate, alpha: float, margin: float, noise: float | None
) -> Row:
    base, new, sides = benchmark.base, benchmark.new, benchmark.sides
    verdict, data = estimate.verdict(margin, alpha), (min(len(base), len(new)), "runs a side")
    before, after = (geometric_mean(p.seconds for p in side) for side in (sides.base, sides.new))
    reason = explain(estimate, margin, alpha, *data, "time" if benchmark.unit == "s" else "cost")
    hint = obstacle(estimate, margin, alpha, *data)[0] if verdict == AMBIGUOUS else ""
    if benchmark.unit != "s":
        hint = {FAST: "lower", SLOW: "higher"}.get(verdict, hint)
    return Row(
        benchmark.name,
        benchmark.device,
        verdict,
        " ".join([reason, *sides.notes(benchmark.noise(noise))]),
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
