"""One run for a pytest session, with what its tests measured through `gpunb_measure`."""

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpunb.display import one_line, quantity
from gpunb.errors import InputError
from gpunb.record import jupyter
from gpunb.record.run import start_run
from gpunb.timing import Measurement, measure

if TYPE_CHECKING:
    import pytest

_OUR_COLUMNS = {"run_id", "experiment", "source", "device", "variant", "part", "id"}
_Measured = dict[str | None, Measurement]  # by the name that the test gave it


class Recorder:
    """A pytest plugin, which is registered when the first test asks for the fixture."""

    def __init__(self) -> None:
        # pytest's own arguments choose tests, and change nothing in what each measures.
        self._run = start_run("pytest", parameters=jupyter.current_case().get("values", {}))
        self._running: dict[str, tuple[pytest.Item, _Measured]] = {}
        self._lines: list[str] = []

    def measurer(self, test: "pytest.Item") -> Callable[..., Measurement]:
        measured: _Measured = {}
        self._running[test.nodeid] = test, measured

        def gpunb_measure(fn: Any, *, name: str | None = None, **options: Any) -> Measurement:
            if name in measured:
                raise InputError('This test measures twice. Give each call its own name="...".')
            result = measure(fn, **options)
            if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) > 1:
                result.warnings.append("Other tests ran beside this one. Run pytest with -n 0.")
                warnings.warn(result.warnings[-1], stacklevel=2)
            measured[name] = result
            return result

        return gpunb_measure

    def pytest_runtest_logreport(self, report: "pytest.TestReport") -> None:
        """A test may check its result after timing it, so nothing is added until it is over."""
        if not report.passed:
            self._running.pop(report.nodeid, None)
        elif report.when == "teardown" and report.nodeid in self._running:
            test, measured = self._running.pop(report.nodeid)
            for name, result in measured.items():
                axes = _axes(test, result) | ({} if name is None else {"part": name})
                self._run.add(_without_parameters(test), result, **axes)
                label = test.nodeid if name is None else f"{test.nodeid}, {name}"
                self._lines.append(f"{quantity(result.median, 's'):>10}  {result.source}  {label}")
                self._lines += [f"{'':17}{warning}" for warning in result.warnings]

    def pytest_sessionfinish(self, session: "pytest.Session") -> None:
        import pytest

        if session.exitstatus == pytest.ExitCode.INTERRUPTED:
            self._lines = []
        elif self._lines:
            try:
                self._lines.append(f"The record is {self._run.finish().path}")
            except OSError as fault:
                self._lines.append(f"Not saved: {fault}. Set GPUNB_RUNS to another folder.")
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("gpunb: median times")
        for line in self._lines:
            terminalreporter.line(line if line.isprintable() else one_line(line))


def _without_parameters(test: "pytest.Item") -> str:
    case = getattr(test, "callspec", None)
    return test.nodeid.removesuffix(f"[{case.id}]") if case else test.nodeid


def _axes(test: "pytest.Item", result: Measurement) -> dict[str, Any]:
    """Plain parameters are columns. pytest's id stands for the rest, such as arrays."""
    if not (case := getattr(test, "callspec", None)):
        return {}
    taken = _OUR_COLUMNS | set(result.summary())
    axes = {
        f"parameters.{name}" if name in taken else name: value
        for name, value in case.params.items()
        if _is_plain(value)
    }
    return axes if len(axes) == len(case.params) else axes | {"id": case.id}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= 8 and all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
