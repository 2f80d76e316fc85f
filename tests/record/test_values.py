"""What goes into a table comes back from the record, and from its exports."""

import csv
import datetime
import json
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpunb
from gpunb.app.report import write_report
from gpunb.record import format

BIG = 2**62 + 1
NOON = datetime.datetime(2026, 1, 31, 12, 0, 0, 7)
ODD = [
    float("inf"),
    "inf",
    (128, (2, 3)),
    [1, float("-inf")],
    {1: "a", (2, 3): [BIG], "tuple": None},
    1 + 2j,
    Decimal("-0.10"),
    Fraction(1, 3),
    b"\x00raw\xff",
    NOON.date(),
    NOON.time(),
    datetime.timedelta(seconds=-1),
    pd.Timedelta(1, "ns"),
    pd.Timestamp("2026-01-31T09:30:00.000000001+02:00"),
    10**30,
    True,
]


def stored(*results):
    run = gpunb.start_run("values", device="cpu")
    for frame, axes in results:
        run.add("t", pd.DataFrame(frame), **axes)
    return gpunb.load_runs(run.finish().path, lean=True)


def ways(values):
    """As one column, as an axis, and as a frame for each value, where a gap has no column."""
    yield stored(({"x": pd.Series(values, dtype=object)}, {}))
    yield stored(*(({"y": [0]}, {"x": value}) for value in values))
    yield stored(*(({"y": [0]} if value is None else {"x": [value]}, {}) for value in values))


def listed(column):
    return [None if gap else v for v, gap in zip(column.tolist(), column.isna(), strict=True)]


@given(st.lists(st.none() | st.integers(-(2**64), 2**65) | st.floats(allow_nan=False), max_size=3))
def test_numbers_beside_gaps_and_floats(others):
    for runs in ways(values := [BIG, *others]):
        assert listed(runs.table("t")["x"]) == values


@pytest.mark.parametrize("values", [[3, None], [2**64 - 1, None, 0], [-1, None, 2**63]])
def test_whole_numbers_stay_whole(values):
    for runs in ways(values):
        assert repr(listed(runs.table("t")["x"])) == repr(values)


@pytest.mark.parametrize(("whole", "dtype"), [(3, "float64"), (BIG, "Int64")])
def test_a_whole_number_beside_a_column_of_nan(whole, dtype):
    column = stored(({"x": [whole]}, {}), ({"x": [np.nan]}, {})).table("t")["x"]
    assert (column.dtype, listed(column)) == (dtype, [whole, None])


def test_values_that_json_has_no_type_for():
    column, axis, _ = ways([*ODD, None])
    for runs in (column, axis):
        assert repr(listed(runs.table("t")["x"])) == repr([*ODD, None])
    for value in [*ODD, NOON, np.datetime64(NOON, "ns")]:
        assert stored(({"y": [0]}, {"x": value})).table("t")["x"].tolist() == [value]


def test_typed_columns_with_gaps():
    frame = {
        "unsigned": pd.array([2**64 - 1, None], "UInt64"),
        "category": pd.Categorical.from_codes([0, -1], [BIG]),
        "arrow": pd.array([BIG, None], "int64[pyarrow]"),
        "day": pd.array([NOON.date(), None], "date32[pyarrow]"),
    }
    table = stored((frame, {})).table("t")
    assert table.loc[0, list(frame)].tolist() == [2**64 - 1, BIG, BIG, pd.Timestamp("2026-01-31")]
    assert table.loc[1, list(frame)].isna().all()


def test_a_time_without_a_zone_gets_none():
    times = [NOON, NOON.replace(tzinfo=datetime.UTC)]
    assert stored(*(({"x": [time]}, {}) for time in times)).table("t")["x"].tolist() == times


def test_exports_keep_whole_numbers(tmp_path):
    records = []
    for value in (BIG, None):
        run = gpunb.start_run("values", device="cpu", parameters={"seed": value})
        run.add("t", pd.DataFrame({"x": [value]}), at=value)
        records.append(run.finish().path)
    runs, names = gpunb.load_runs(records), ["x", "at", "parameters.seed"]
    rows = list(csv.DictReader(write_report(runs, tmp_path / "t.csv").read_text().splitlines()))
    assert [[row[name] for name in names] for row in rows] == [[str(BIG)] * 3, [""] * 3]
    table = pyarrow.parquet.read_table(write_report(runs, tmp_path / "t.parquet"), columns=names)
    assert table.to_pydict() == {name: [BIG, None] for name in names}


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".md"])
def test_odd_values_can_be_reported(tmp_path, suffix):
    runs = stored(*(({"y": [0.5]}, {"x": value}) for value in ODD))
    path = write_report(runs, tmp_path / f"t{suffix}")
    assert "1/3" in (pd.read_parquet(path).to_csv() if suffix == ".parquet" else path.read_text())


def test_a_type_from_a_later_version_comes_back_in_its_plain_form(tmp_path):
    (record,) = stored(({"y": [0]}, {"x": (1, 2)})).records
    content = json.loads(format.to_text(record).replace('"tuple"', '"novel"'))
    (tmp_path / "r.json").write_text(format.to_text(format.seal(content)))
    assert gpunb.load_runs(tmp_path / "r.json").table("t")["x"].tolist() == [[1, 2]]
