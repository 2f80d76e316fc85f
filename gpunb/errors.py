"""The errors that gpunb raises on purpose, and the checks of arguments that raise them."""

import difflib
import inspect
import math
import numbers
import types
from collections.abc import Callable, Iterable

_LAZY_FUNCTIONS: dict[str, Callable[[object], bool]] = {
    "a generator": inspect.isgeneratorfunction,
    "a coroutine": inspect.iscoroutinefunction,
    "an asynchronous generator": inspect.isasyncgenfunction,
}
_LAZY_RESULTS: dict[type, str] = {
    types.GeneratorType: "a generator",
    types.CoroutineType: "a coroutine",
    types.AsyncGeneratorType: "an asynchronous generator",
    map: "a lazy map",
    filter: "a lazy filter",
}


class InputError(ValueError):
    """An argument or a file is wrong. It is a ValueError that names the cause and the remedy."""


class DeviceError(InputError):
    """The device that was asked for cannot be used."""


class CellsOutdated(InputError):
    """A run cannot finish until some cells have run again. The message names them."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would bury the instruction."""
        return str(self).splitlines()


class CheckFailed(AssertionError):
    """A run's check was false. Its record has been saved."""


def suggest(word: object, known: Iterable[str], list_all: bool = True) -> str:
    """A sentence offering the nearest known name, or all of them."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(str(word).casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    if not list_all:
        return ""
    return f"Choose from: {', '.join(by_folded.values())}." if by_folded else "There are none."


def require_functions(**functions: object) -> None:
    """Each must be callable without arguments, and run when it is called."""
    for name, function in functions.items():
        if not callable(function):
            raise InputError(
                f"{name} must be a function, not {type(function).__name__}. "
                "Pass `lambda: work(x)`, not `work(x)`."
            )
        for kind, is_kind in _LAZY_FUNCTIONS.items():
            if is_kind(function):
                raise _never_runs(name, kind)
        try:
            inspect.signature(function, follow_wrapped=False).bind()
        except ValueError:  # Some compiled functions have no signature.
            pass
        except TypeError:
            raise InputError(f"{name} must take no arguments. Pass `lambda: work(x)`.") from None


def require_finished(name: str, returned: object) -> None:
    """What a function returned must not be work that has yet to run."""
    for lazy_type, kind in _LAZY_RESULTS.items():
        if isinstance(returned, lazy_type):
            if isinstance(returned, types.CoroutineType):
                returned.close()  # Python would warn that it was never awaited.
            raise _never_runs(name, kind)


def _never_runs(name: str, kind: str) -> InputError:
    return InputError(
        f"{name} returns {kind}, whose body a call does not run. "
        "Pass a function that runs it to the end."
    )


def whole_number(name: str, value: object, minimum: int) -> int:
    """`value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        whole = int(value)
        if whole >= minimum:
            return whole
    raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def real_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float, if it is finite and lies in [low, high]."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        real = float(value)
        if math.isfinite(real) and low <= real <= high:
            return real
    bounds = "" if low == -math.inf else f" of at least {low:g}"
    if high < math.inf:
        bounds = f" from {low:g} to {high:g}"
    raise InputError(f"{name} must be a finite number{bounds}, not {value!r}.")
