"""A kernel that is known to be right or wrong, beside its reference."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Versions(NamedTuple):
    """What `compare` is given. Without `inputs`, the two functions close over their arrays."""

    base: Callable[..., Any]
    new: Callable[..., Any]
    inputs: tuple[Any, ...] | None = None
    backward: bool = False


class Example(NamedTuple):
    """`make` gives fresh `Versions` each time, so that no check sees what another left behind."""

    name: str
    library: str
    is_right: bool
    make: Callable[[], Versions]


class Examples(list[Example]):
    """Collects a library's examples. A function's docstring is its example's name."""

    def __init__(self, library: str) -> None:
        self._library = library

    def right(self, make: Callable[[], Versions]) -> None:
        self.append(Example(str(make.__doc__).rstrip("."), self._library, True, make))

    def wrong(self, make: Callable[[], Versions]) -> None:
        self.append(Example(str(make.__doc__).rstrip("."), self._library, False, make))
