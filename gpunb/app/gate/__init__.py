"""`gpunb gate`: runs a command on a commit and on the working tree, and judges the difference."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpunb.app.comparing import compare_runs
from gpunb.app.comparing.verdict_table import VerdictTable
from gpunb.app.gate import checkouts
from gpunb.app.gate.own_code import project_modules, require_own_code
from gpunb.app.gate.side import Side
from gpunb.app.running.execution import command
from gpunb.app.running.execution.process import execute, scratch_folder
from gpunb.app.running.execution.this_machine import ThisMachine, card_for
from gpunb.app.running.plan import commands
from gpunb.app.running.plan.case import Attempt, Case, Place
from gpunb.app.running.plan.expansion import cases_for
from gpunb.app.running.progress import Progress, say
from gpunb.app.running.resume.folder import ResultFolder
from gpunb.comparison.stored import SUITE_CONFIDENCE
from gpunb.comparison.verdict import AMBIGUOUS, CONFIDENCE, MARGIN, checked_rule
from gpunb.display import counted, one_line
from gpunb.errors import InputError, real_number, whole_number
from gpunb.files import runs_folder
from gpunb.git import REPOSITORY_VARIABLES
from gpunb.inputs.text import as_path

BUDGET_SECONDS = 90.0
LEAST_REPEATS = 3
_NAMES = ("base", "new")


class SideFailed(Exception):
    """A side's command failed. If that is the base, the change itself may be sound."""

    def __init__(self, text: str, is_new: bool) -> None:
        super().__init__(text)
        self.status = 1 if is_new else 2


@dataclass(frozen=True)
class Gate:
    """The options of the command."""

    base: str
    words: Sequence[str]
    setup: str | None = None
    share: Sequence[str] = ()
    repeats: int = LEAST_REPEATS
    budget: float = BUDGET_SECONDS
    timeout: float | None = None
    out: Path | None = None
    gpu: str | None = None
    allow: Sequence[str] = ()
    margin: float = MARGIN
    confidence: float = CONFIDENCE
    suite_confidence: float = SUITE_CONFIDENCE


def run_gate(gate: Gate) -> VerdictTable:
    """Progress goes to the standard error, so that the verdicts alone can be piped."""
    for name in REPOSITORY_VARIABLES:  # In a git hook, the command's git would follow them too.
        os.environ.pop(name, None)
    _check_options(gate)
    tree = checkouts.repository_here()
    commit = checkouts.commit_named(gate.base, tree)
    shared = [_shared_path(name, tree) for name in gate.share]
    with checkouts.workspace() as workspace:
        # Paths of one length give both sides the same layout in memory.
        sides = [Side(name, tree, workspace / str(n)) for n, name in enumerate(_NAMES)]
        results = ResultFolder(as_path(gate.out) if gate.out else workspace / "runs")
        checkouts.check_out(tree, commit, sides[0].copy)
        unwanted = [workspace, results.path.resolve(), runs_folder().resolve()]
        checkouts.copy_working_tree(tree, sides[1].copy, unwanted)
        for side in sides:
            for path in shared:
                checkouts.share(path, tree, side.copy)
            side.current.mkdir(parents=True, exist_ok=True)
            side.make_environment()
        cases = [_case(gate, side) for side in sides]
        card_for(cases[0], gate.gpu)  # A wrong --gpu is refused before a long build.
        results.prepare(cases)
        for side in sides if gate.setup else ():
            _set_up(gate, side, workspace / "setup")
        for side, case in zip(sides, cases, strict=True):
            program = command.program_of(case, Place.here(case, results.path))
            require_own_code(side, {program: Path(program).name}, set())
        table = _measure(gate, list(zip(sides, cases, strict=True)), results)
    about = f"The base is {gate.base} ({commit[:10]}), and new is the working tree."
    return replace(table, notes=[*_undecided(table), *table.notes, about])


def _check_options(gate: Gate) -> None:
    if not gate.words:
        raise InputError("Give a command after `--`: gpunb gate main -- pytest tests/perf")
    whole_number("--repeats", gate.repeats, 2)
    real_number("--budget", gate.budget, 0)
    real_number("--timeout", 1 if gate.timeout is None else gate.timeout, 0.001)
    checked_rule(gate.margin, gate.confidence)
    real_number("--suite-confidence", gate.suite_confidence, 0.5, 0.999999)
    if gate.out and any(any(as_path(gate.out).glob(f"{name}/*")) for name in _NAMES):
        raise InputError(f"{gate.out} holds the runs of an earlier gate. Give --out a new folder.")


def _shared_path(name: str, tree: Path) -> Path:
    path = Path(os.path.abspath(as_path(name)))  # noqa: PTH100 (It may be a link.)
    if tree not in path.parents or ".git" in path.relative_to(tree).parts or not path.exists():
        raise InputError(f"--share {name} must be a file or a folder inside {tree}.")
    return path


def _case(gate: Gate, side: Side) -> Case:
    program, *arguments = gate.words
    (case,) = cases_for(None, words=[side.program(program), *map(side.word, arguments)])
    return replace(case, timeout=gate.timeout, variant=side.variant())


def _set_up(gate: Gate, side: Side, results: Path) -> None:
    say(f"Setting up {side.name}.", err=True)
    case = Case(
        "setup",
        commands.command(["sh", "-c", gate.setup or ""]),
        {},
        0,
        gate.timeout,
        side.variant(),
    )
    with scratch_folder() as scratch:
        attempt = execute(case, Place.here(case, results), scratch, lambda: None)
    _require_success(attempt, side, "The set-up")


def _measure(gate: Gate, pairs: list[tuple[Side, Case]], results: ResultFolder) -> VerdictTable:
    """Looks at the verdicts whenever the repeats have doubled, and when the budget is spent."""
    modules = project_modules([side for side, _ in pairs])
    machine, spent, done, wanted = ThisMachine(gate.gpu), 0.0, 0, gate.repeats
    for look in itertools.count(1):
        while done < wanted and (done < gate.repeats or spent + spent / done <= gate.budget):
            for side, case in pairs[:: -1 if done % 2 else 1]:
                attempt = _run(replace(case, repeat=done), machine, results)
                _require_success(attempt, side, "The command")
                require_own_code(side, attempt.loaded, modules)
                _require_results(results.path / side.name, side)
                spent += attempt.seconds
            done += 1
            say(f"{counted(done, 'run')} a side in {spent:.0f} s.", err=True)
        table = compare_runs(*(results.path / name for name in _NAMES), **_rule(gate, look))
        if (
            all(row.verdict != AMBIGUOUS for row in table.rows)
            or spent + spent / done > gate.budget
        ):
            break
        wanted *= 2
    return table


def _rule(gate: Gate, look: int) -> dict[str, Any]:
    """Each look could raise a false alarm, so they share the chance: 1/2, 1/6, 1/12 and so on."""
    levels = {"confidence": gate.confidence, "suite_confidence": gate.suite_confidence}
    shared = {name: min(1 - (1 - x) / (look * (look + 1)), 0.999999) for name, x in levels.items()}
    return {"allow": gate.allow, "margin": gate.margin, **shared}


def _run(case: Case, machine: ThisMachine, results: ResultFolder) -> Attempt:
    with contextlib.closing(Progress([case], err=True)) as progress:
        ((_, attempt),) = machine.run([case], results.path, progress, lambda: None)
    outcome = results.save(case, attempt)
    return replace(attempt, error=outcome.error)


def _require_success(attempt: Attempt, side: Side, what: str) -> None:
    if attempt.interrupted:
        raise KeyboardInterrupt
    if attempt.error:
        lines = [f"  | {_printable(line)}" for line in command.last_lines(attempt.notebook)]
        lines.append(f"{what} failed on the {side.name} side. {one_line(attempt.error, 500)}")
        lines.append(
            "Each side runs in a copy without the files that git ignores. --setup builds them, and "
            "--share copies them, or benchmarks that the base lacks."
        )
        raise SideFailed("\n".join(lines), side.name == "new")


def _printable(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" "))] + one_line(line, 300)


def _require_results(folder: Path, side: Side) -> None:
    if not any(folder.rglob("*.json")):
        raise SideFailed(
            f"The command recorded nothing on the {side.name} side. A test must call the "
            "gpunb_measure fixture, and a script gpunb.start_run() and run.finish().",
            side.name == "new",
        )


def _undecided(table: VerdictTable) -> Iterator[str]:
    rows = [row for row in table.rows if row.verdict == AMBIGUOUS]
    for row in rows:
        worst = row.interval[1] - 1 if row.interval else 1e6
        size = f"of up to {worst:.1%}" if worst < 1e5 else "of any size"
        hiding = f"A slowdown {size} may be hiding." if worst > 0 else "It is no slower."
        yield f"Undecided: {row.name}. {hiding}"
    if rows:
        yield "To decide more, raise --budget or --margin."
