"""Names as people type them, matched to the names that are known."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from gpunb.errors import InputError


def spelled_as(word: str, known: Collection[str]) -> str:
    """The one known name that differs from it only in case or Unicode form; or else the word."""
    if word in known:
        return word
    alike = [name for name in known if folded(name) == folded(word)]
    return alike[0] if len(alike) == 1 else word


def with_known_keys(mapping: dict[str, Any], known: Collection[str], origin: str) -> dict[str, Any]:
    respelled: dict[str, Any] = {}
    for key, value in mapping.items():
        if (name := spelled_as(key, known)) in respelled:
            raise InputError(f"{origin}: {name} is set twice. Keep one.")
        respelled[name] = value
    return respelled


def repeated_names(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
