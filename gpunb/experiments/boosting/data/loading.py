"""`load_dataset`: picks the reader for a user's file, and decides which columns are its targets."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpunb.display import counted, listing
from gpunb.errors import InputError, suggest, whole_number
from gpunb.experiments.boosting.data import arff, libsvm
from gpunb.experiments.boosting.data.dataset import Dataset, feature_matrix, target_array
from gpunb.experiments.boosting.data.features import (
    LIST_MARK,
    choose_features,
    features_named,
    matrix_of,
    spelling_notes,
)
from gpunb.experiments.boosting.data.targets import from_label_sets, from_numbers, read_labels
from gpunb.inputs.arrays import read_arrays
from gpunb.inputs.delimited import read_delimited
from gpunb.inputs.numbers import number_text
from gpunb.inputs.table_layout import TextFormat
from gpunb.inputs.tables import MOST_TEXT_BYTES, PARQUET, Table, read_parquet
from gpunb.inputs.text import PathLike, existing_file, read_text

_LIBSVM = (".svm", ".libsvm", ".svmlight")
_ARRAY_NAMES = {"X": ("x", "features", "data"), "y": ("y", "targets", "target", "labels")}

Names = str | Sequence[str] | None

_USUAL_TARGETS = {"class", "label", "labels", "tags", "target", "y"}


@dataclass(frozen=True)
class Schema:
    """The columns of an earlier file, which this one is to get."""

    features: list[str] | None = None
    labels: list[str] | None = None  # if its y is a matrix
    target: list[str] = field(default_factory=list)  # otherwise its one column, if that is known
    classes: frozenset[str] = frozenset()  # if they are text
    lacks_labels: bool = False  # its y is a matrix, but of unknown columns

    @classmethod
    def of(cls, like: Any) -> "Schema":
        if like is None:
            return cls()
        if isinstance(like, Dataset):
            if like.y is None or like.y.ndim == 2:
                return cls(like.feature_names, like.target_names or None)
            return cls(like.feature_names, None, like.target_names, _texts(like.y))
        features = getattr(like, "feature_names_in_", getattr(like, "feature_names_", None))
        if features is None:
            raise InputError(
                "like must be a Dataset, or a model that was saved with feature_names."
            )
        if getattr(like, "is_multilabel_", False) or getattr(like, "target_shape_", ()):
            return cls(list(features), like.label_names_, lacks_labels=not like.label_names_)
        return cls(list(features), None, [], _texts(getattr(like, "classes_", [])))


@dataclass(frozen=True)
class Request:
    """What the caller of `load_dataset` asked for."""

    targets: Names
    n_targets: int | None
    drop: Names
    separator: str | None
    like: Schema

    def refuse_columns(self, file: Path) -> None:
        if self.targets or self.n_targets or self.drop:
            raise InputError(
                f"{file} says itself which are its targets. Leave out targets, n_targets and drop."
            )


def _texts(classes: Any) -> frozenset[str]:
    return frozenset(str(name) for name in set(classes) if isinstance(name, str))


def load_dataset(
    path: PathLike,
    targets: Names = None,
    n_targets: int | None = None,
    *,
    drop: Names = None,
    separator: str | None = None,
    like: Any = None,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Read ARFF, LIBSVM, the Extreme Classification format, delimited text, Parquet or npz.

    A column of text becomes a 0/1 column for each value, such as "colour=red". Dates, lists,
    amounts such as "7%", text that hardly repeats and text with over 256 values are refused.
    The index that pandas or R wrote is dropped. A column is dropped as an id if it is named "id";
    or if nine in ten of its values are distinct and it has a name such as "doc_id", or is a first
    column of single words.

    Empty cells, NA, N/A, #N/A, NaN, null, None, ? and - are missing values. Any other text among
    numbers is refused. True and false, yes and no, and an x in a box are 1 and 0. A row without a
    target is refused, unless several targets hold only such marks, where an empty cell is 0.
    Classes stay text if numbers would merge them, as with 007 and 7. Rows of units or totals, and
    rows with too few cells, are refused.

    One target column may hold lists. Lists of 0 and 1, or of real numbers, have a place for each
    target. Lists of words, or of whole numbers that vary in length, name the row's labels.

    In ARFF, only ? is missing, and a nominal is encoded by its declared values; one of just two
    numbers, such as {0,1}, stays one column. Row weights are refused. LIBSVM's features are
    numbered from 1 unless a 0 appears, and its blank lines are skipped.

    Args:
        path: The file. Text may be gzipped, and may hold up to 1 GiB. An npz file holds `X`, `y`,
            and optionally `feature_names` and `label_names`.
        targets: The target columns, as names or patterns such as "tag_*", in any letter case; or
            the path of Mulan's XML label list. None takes those that the file names: for ARFF, the
            XML list beside it (yeast.xml serves yeast-train.arff) or MEKA's -C, whose labels are
            never features. Failing that, it takes the one column named class, label, labels, tags,
            target or y; or, in ARFF or without a header, a last column of text.
        n_targets: Instead of `targets`, how many of the last columns are the targets.
        drop: Names or patterns of columns to leave out.
        separator: What stands between the labels in one target column; "" means one class a row.
            None recognises "|" and lists such as ['a', 'b'], and asks about other marks.
        like: A `Dataset`, or a model that knows its features' names. This file gets the same
            features and labels, and may lack targets. Use it for every file after the first.
        header: Whether the first row of delimited text, below any title, names the columns. None
            finds out, and asks if a row such as 1,2,3 could be either.
        delimiter: The mark between cells, or "tab" or "space". None finds a tab, ;, |, a comma or
            spaces.
        decimal: The decimal mark, "." or ",". None takes it from the columns that are read as
            numbers, and asks about a number such as 1,200 if they do not show it.
        encoding: The text's encoding, such as "cp1251". None reads UTF-8, UTF-16 and UTF-32, and
            anything else as Windows-1252, with a warning.

    Returns:
        A `Dataset`. Its `source` says how the file was understood, and its `notes` what was dropped
        or encoded.

    Raises:
        ValueError: If the file cannot be read or is ambiguous. The message says what to do.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("tagged.csv").write_text("size,tag_a,tag_b\\n1.5,1,0\\n2.5,1,1\\n0.5,0,1\\n")
        >>> data = load_dataset("tagged.csv", targets="tag_*")
        >>> data.feature_names, data.label_names, data.task
        (['size'], ['tag_a', 'tag_b'], 'multilabel')
    """
    file = existing_file(path)
    if targets is not None and n_targets is not None:
        raise InputError("Give targets or n_targets, not both.")
    request = Request(targets, n_targets, drop, separator, Schema.of(like))
    told = TextFormat(header, delimiter, decimal, encoding)
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    if suffix in (".npz", ".npy"):
        return _from_arrays(file, request)
    if suffix in (".xls", ".xlsx", ".ods", ".zip", ".xml", ".json"):
        raise InputError(f"{file} is not a dataset that can be read. Save it as CSV, or unpack it.")
    if suffix in PARQUET:
        return _from_table(read_parquet(file), request, [])
    text = read_text(file, MOST_TEXT_BYTES, told.encoding)
    if suffix == ".arff":
        table, labels = arff.read_arff(text, file)
        if (listed := arff.label_list_beside(file)) and not str(targets).lower().endswith(".xml"):
            labels = _listed_labels(table, listed)
        return _from_table(table, request, labels)
    is_table = suffix in (".csv", ".tsv") or told.delimiter
    if suffix in _LIBSVM or (not is_table and libsvm.looks_like_libsvm(text)):
        request.refuse_columns(file)
        data = from_libsvm(text, str(file), request.like.features, request.like.labels)
        return replace(data, source=f"{file.name}, {counted(data.X.shape[0], 'row')} of LIBSVM")
    return _from_table(read_delimited(text, file, told, mixed=True), request, [])


def from_libsvm(
    text: str, origin: str, features: list[str] | None = None, labels: list[str] | None = None
) -> Dataset:
    """Features and labels are named by the file's own numbers."""
    read = libsvm.parse_libsvm(text, origin)
    indices = range(read.first_index, read.features.shape[1])
    if features and not all(name.isdecimal() for name in features):
        raise InputError(f"{origin} numbers its features, but `like` has names for them.")
    chosen = np.array(features or indices, np.int64)
    read.features.resize(read.features.shape[0], max(indices.stop, chosen.max(initial=0) + 1))
    if not len(chosen):
        raise InputError(f"{origin} has no features.")
    X, names = feature_matrix(read.features[:, chosen]), list(map(str, chosen))
    if not (labels or read.label_count) and all(len(row) == 1 for row in read.labels):
        return Dataset(X, target_array(np.array(read.labels)), names, ["label"])
    found = range(read.label_count or 0) or sorted({x for row in read.labels for x in row})
    if not found and not features:
        raise InputError(f"No row of {origin} has a label.")
    label_sets = [list(map(number_text, row)) for row in read.labels]
    y, labels, notes = from_label_sets(label_sets, labels or list(map(number_text, found)))
    return Dataset(X, y if found else None, names, labels, notes)


def _from_table(table: Table, request: Request, stated: list[str]) -> Dataset:
    """`stated` are the targets that the file itself names."""
    dropped, like = set(_matching(table, request.drop, "drop")), request.like
    kept = [name for name in table.names if name not in dropped]
    chosen = [name for name in _targets(table, kept, request, stated) if name not in dropped]
    if not chosen and not like.features:
        raise _unknown_targets(table)
    if like.features:
        features = features_named(table, like.features)
        chosen = [] if all(table.gaps(name).all() for name in chosen) else chosen
    else:
        taken = {*chosen, *stated}  # A label that was not asked for would give the others away.
        features = choose_features(table, [name for name in kept if name not in taken])
    separator = "" if like.classes else request.separator
    found = None
    if len(chosen) == 1:
        found = read_labels(table, chosen[0], separator, like.labels, features.numeric)
    numeric = [] if found else list(filter(table.holds_numbers, chosen))
    numbers, count = table.numbers(features.numeric + numeric), len(features.numeric)
    y, labels, notes = None, like.labels or [], list[str]()
    if chosen:
        y, labels, notes = found or from_numbers(table, chosen, numeric, numbers[:, count:])
        _require_labels(table.origin, labels, like)
        for text in set(y) - like.classes if like.classes else ():
            if LIST_MARK in text and chosen[0] not in table.declared:
                raise InputError(f"{table.origin} has {str(text)!r}, but `like` one class a row.")
    notes += table.notes + features.notes
    notes += [f"Dropped as asked: {listing(sorted(dropped))}."] * bool(dropped)
    source = f"{table.describe()}; targets from {listing(chosen) or 'no column'}"
    X = matrix_of(features, numbers[:, :count], table)
    dataset = Dataset(X, y, features.names, labels, notes, source)
    return replace(dataset, notes=notes + spelling_notes(dataset.label_names))


def _targets(table: Table, kept: list[str], request: Request, stated: list[str]) -> list[str]:
    like = request.like
    features = set(like.features or ())
    others = [name for name in kept if name not in features]
    wanted = like.labels or like.target
    if present := set(wanted).intersection(others):
        if absent := set(wanted) - present:
            raise InputError(f"{table.origin} has some of the targets, but not {min(absent)!r}.")
        return wanted
    if isinstance(request.targets, str | Path) and str(request.targets).lower().endswith(".xml"):
        return _listed_labels(table, existing_file(request.targets))
    if request.n_targets is not None:
        return _last_columns(kept, request.n_targets)
    chosen = _matching(table, request.targets, "targets") or stated
    if chosen or not like.features:
        return chosen or _evident_target(table, kept)
    encoded = {name.partition("=")[0] for name in like.features}
    return _evident_target(table, [name for name in others if name not in encoded])


def _require_labels(file: Path, labels: list[str], like: Schema) -> None:
    if like.lacks_labels:
        raise InputError(
            f"{file} has targets, but the model has no label_names to order them by. "
            "Save it with label_names, or drop the targets."
        )
    if like.labels and labels != like.labels:
        raise InputError(f"The targets of {file} are not those of `like`, in their order.")


def _listed_labels(table: Table, file: Path) -> list[str]:
    """In the order of the columns, as Mulan has them."""
    listed = set(arff.read_label_list(file))
    if absent := listed.difference(table.names):
        raise InputError(f"{file} lists {min(absent)!r}, which {table.origin} lacks.")
    return [name for name in table.names if name in listed]


def _from_arrays(file: Path, request: Request) -> Dataset:
    arrays = {name.lower(): array for name, array in read_arrays(file).items()}
    X, y = (
        next((arrays[n] for n in names if n in arrays), None) for names in _ARRAY_NAMES.values()
    )
    X = next(iter(arrays.values())) if len(arrays) == 1 else X
    if X is None or X.ndim != 2 or not X.size or X.dtype.kind not in "fiub":
        raise InputError(f"{file} needs a matrix of numbers named X. It has {list(arrays)}.")
    features = _names(arrays, "feature_names", X.shape[1], "column")
    if y is None:
        return _from_table(Table(pd.DataFrame(X, columns=features), file), request, [])
    request.refuse_columns(file)
    is_usable = y.dtype.kind in "iubUS" or (y.dtype.kind == "f" and np.isfinite(y).all())
    if not is_usable or y.ndim not in (1, 2) or len(y) != len(X) or not y.size:
        raise InputError(
            f"y in {file} must be finite numbers or str, with a row for each of X's {len(X):,}. "
            f"It is {y.dtype} of shape {y.shape}."
        )
    if y.dtype.kind in "US" and y.size > len(y):
        raise InputError(f"y in {file} is a matrix of text. Save one class a row, or 0 and 1.")
    labels = _names(arrays, "label_names", y.size // len(y), "target")
    _require_labels(file, labels, request.like)
    y = target_array(y.astype(str) if y.dtype.kind == "S" else np.array(y))
    if request.like.features:
        table = Table(pd.DataFrame(X, columns=features), file)
        chosen = features_named(table, features := request.like.features)
        X = matrix_of(chosen, table.numbers(chosen.numeric), table)
    pickled = [key for key in arrays if key.endswith("_names") and arrays[key].dtype == object]
    notes = [f"{key} holds Python objects, and was not read. Save it as str." for key in pickled]
    source = f"{file.name}, {counted(len(X), 'row')}"
    return Dataset(feature_matrix(X), y, features, labels, notes, source)


def _names(arrays: dict[str, np.ndarray], key: str, count: int, stem: str) -> list[str]:
    if key in arrays and arrays[key].shape == (count,):
        return arrays[key].astype(str).tolist()
    return [f"{stem}{number}" for number in range(1, count + 1)]


def _matching(table: Table, wanted: Names, option: str) -> list[str]:
    """In the order asked for. Each of `wanted` is a name or a pattern; text may list several."""
    if isinstance(wanted, str):
        wanted = [wanted] if wanted in table.names else wanted.split(",")
    if not isinstance(wanted, Sequence | None) or not all(isinstance(w, str) for w in wanted or ()):
        raise InputError(f'{option} must be names or patterns, such as ["a", "b"] or "tag_*".')
    known, chosen = set(table.names), []
    for word in (word for word in wanted or () if word.strip()):
        pattern = word.strip().casefold()
        found = [word] if word in known else [n for n in table.names if n.casefold() == pattern]
        found = found or [n for n in table.names if fnmatch.fnmatchcase(n.casefold(), pattern)]
        if not found:
            hint = suggest(word, table.names, list_all=False)
            raise InputError(
                f"{option}: no column of {table.origin} matches {word!r}. "
                f"{hint or f'Its columns are {listing(table.names, 12)}.'}"
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def _last_columns(names: list[str], count: object) -> list[str]:
    if (count := whole_number("n_targets", count, 1)) >= len(names):
        raise InputError(f"n_targets is {count}, but there are only {len(names)} columns.")
    return names[-count:]


def _evident_target(table: Table, names: list[str]) -> list[str]:
    """A column with a name such as "class"; or, where names say nothing, a last one of text."""
    usual = [name for name in names if name.casefold() in _USUAL_TARGETS]
    if len(usual) == 1 and (usual[0].casefold() != "y" or "x" not in map(str.casefold, names)):
        return usual
    last = [] if table.has_header else names[-1:]
    return [name for name in last if name in table.declared or not table.holds_numbers(name)]


def _unknown_targets(table: Table) -> InputError:
    return InputError(
        f"Which columns of {table.origin} are the targets? Give their names or a pattern as "
        f"targets, or n_targets for the last ones. Its columns are {listing(table.names, 12)}."
    )
