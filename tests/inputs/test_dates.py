import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.experiments.boosting import load_dataset
from gpunb.experiments.retrieval.embeddings import read_embeddings
from gpunb.inputs.dates import is_date, read_dates

FORMS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S.000Z",
    "%Y/%m/%d %H:%M:%S",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%Y %H:%M:%S",
    "%-m/%-d/%Y %-I:%M:%S %p",
    "%d-%b-%Y %H:%M:%S",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%A, %B %-d, %Y at %I:%M:%S%p",
]
TELLING = datetime.datetime(2026, 1, 31, 0, 30)


def seconds_in(tmp_path, *cells):
    (tmp_path / "t.csv").write_text(
        "x;y;timestamp\n" + "".join(f"0.5;1.5;{cell}\n" for cell in cells)
    )
    return read_embeddings(tmp_path / "t.csv").found["timestamp"].tolist()


@given(
    st.sampled_from(FORMS),
    st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2200, 1, 1)),
)
def test_every_spelling_gives_the_same_moment(form, moment):
    moments = [moment.replace(microsecond=0), TELLING]
    seconds, doubts = read_dates([each.strftime(form) for each in moments])
    assert seconds.tolist() == [each.replace(tzinfo=datetime.UTC).timestamp() for each in moments]
    assert not any(cells.any() for cells in doubts.values())


def test_zones_fractions_and_dates_that_need_no_order(tmp_path):
    assert seconds_in(tmp_path, "1970-01-01 02:00+02:00", "1970-01-01T00:00:01,25Z") == [0, 1.25]
    assert seconds_in(tmp_path, "19700101T000100Z", "1970-01-01T0100+0100") == [60, 0]
    assert seconds_in(tmp_path, "1970-01-01T01", "1970-02") == [3600, 31 * 86400]
    assert seconds_in(tmp_path, "2.1.1970", "1st Feb 1970") == [86400, 31 * 86400]
    assert seconds_in(tmp_path, "01/01/1970", "02/02/1970") == [0, 32 * 86400]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/01/2026", "01/02/2026"], "line 3.*whether the day or the month is first"),
        (["31/01/2026", "01/31/2026"], "line 3.*day first"),
        (["01.31.2026"], "line 2.*day first"),
        (["31/01/26"], "line 2.*four digits"),
        (["2026-01-31 09:30Z", "2026-01-31 09:30"], "line 3.*time zone"),
        (["2026-01-31", "2026-02-30"], "line 3.*2026-02-30"),
        (["2026-01-31 13:00 PM"], "line 2"),
        (["2026-01-31 09:30 EST"], "line 2"),
        (["2026-01-31", ""], "line 3.*is empty"),
    ],
)
def test_an_unclear_date_is_refused_with_its_line(tmp_path, cells, cause):
    with pytest.raises(ValueError, match=cause):
        seconds_in(tmp_path, *cells)


def test_words_and_versions_are_no_dates():
    assert not any(
        map(is_date, ["may", "March 3", "1.2.3", "10.0.0.1", "10.1.20.5", "market 1 2026"])
    )


@pytest.mark.parametrize(
    "day", ["31 Jan 2026", "1/2/26 9 AM", "2026-01-31 09:30:00 EST", "2026-01-01 (Thu)"]
)
def test_a_dataset_takes_no_date_for_a_category(tmp_path, day):
    (tmp_path / "d.csv").write_text("x,day,y\n" + f"1.5,{day},0\n" * 3)
    with pytest.raises(ValueError, match="holds dates"):
        load_dataset(tmp_path / "d.csv", targets="y")
