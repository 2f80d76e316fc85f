"""Tables that could be misread in silence: each gives its right value, or a question."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunb.experiments.boosting import load_dataset

PETS = pd.DataFrame({"a": [1.5, 2.5, 3.5, 1.25, 0.5], "label": ["dog", "cat", "dog", "cat", "cat"]})
SHUFFLED = PETS.set_axis([4, 0, 3, 1, 2])
MULTI_HOT = [[0, 1, 1], [1, 0, 0], [0, 0, 1]]


def listed(cells, name="labels"):
    return pd.DataFrame({"a": [1.5, 2.5, 3.5], name: cells}).to_csv(index=False)


@pytest.mark.parametrize(
    "text",
    [
        SHUFFLED.to_csv(),
        SHUFFLED.set_axis([40, 7, 311, 12, 95]).to_csv(),
        SHUFFLED.to_csv(index_label=False),  # as R's write.table does
        SHUFFLED.to_csv(quoting=2),  # as R's write.csv does
        SHUFFLED.to_csv(index_label="Unnamed: 0"),
        SHUFFLED.reset_index(names="Unnamed: 0").to_csv(),
        SHUFFLED.to_csv(header=False),
    ],
)
def test_an_index_is_no_feature_in_any_order(write, text):
    data = load_dataset(write(text))
    assert data.X.tolist() == PETS[["a"]].to_numpy().tolist()
    assert data.y.tolist() == PETS.label.tolist()
    assert "index" in data.notes[0]


@pytest.mark.parametrize("options", [{"separator": ","}, {"drop": "labels", "targets": "kind"}])
def test_numbers_do_not_depend_on_labels_or_dropped_columns(write, options):
    text = 'weight,labels,kind\n1.125,"3,10",a\n2.375,"4,12",b\n1.625,"3,11",a\n'
    assert load_dataset(write(text), **options).X[:, 0].tolist() == [1.125, 2.375, 1.625]


@pytest.mark.parametrize(
    "written",
    [
        str,
        lambda row: str([float(x) for x in row]),
        lambda row: str([bool(x) for x in row]),
        lambda row: str(tuple(row)),
        lambda row: str(np.array(row)),
        lambda row: str(np.array(row, float)),
        lambda row: repr(np.array(row, np.float32)),
        lambda row: str(list(np.array(row))),
        lambda row: "{" + ",".join(map(str, row)) + "}",
        lambda row: "{" + ",".join("ft"[x] for x in row) + "}",
    ],
)
def test_lists_of_0_and_1_have_a_place_for_each_label(write, written):
    data = load_dataset(write(listed(list(map(written, MULTI_HOT)))))
    assert (data.task, data.y.tolist()) == ("multilabel", MULTI_HOT)


@pytest.mark.parametrize(
    ("cells", "names", "y"),
    [
        (["[0.5, 2.0]", "[1.5, -1]", "[3, 4e-1]"], ["y1", "y2"], [[0.5, 2], [1.5, -1], [3, 0.4]]),
        (["['b', 'c']", "['a']", "['c']"], ["a", "b", "c"], MULTI_HOT),
        (["['b' 'c']", "['a']", "['c']"], ["a", "b", "c"], MULTI_HOT),
        (['{b,"c, d"}', "{a}", '{"c, d"}'], ["a", "b", "c, d"], MULTI_HOT),
        (["[5, 7]", "[3]", "[7]"], ["3", "5", "7"], MULTI_HOT),
    ],
)
def test_other_lists_are_real_targets_or_name_labels(write, cells, names, y):
    data = load_dataset(write(listed(cells, "y")))
    assert data.target_names == names
    np.testing.assert_allclose(data.y, y)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["[3, 7]", "[2, 5]", "[4, 9]"], "labels by number, or real targets"),
        (["[0.5, 2.5]", "[1.5]", "[3.5, 4.5]"], "line 3.*list of 2 numbers"),
        (["[0.5 ... 2.5]"] * 3, "whole and flat list"),
        (["[[0, 1], [1, 0]]"] * 3, "whole and flat list"),
    ],
)
def test_unclear_lists_are_refused(write, cells, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(write(listed(cells, "y")))


def test_columns_may_be_named_by_wavelengths(write):
    frame = pd.DataFrame(np.random.default_rng(0).random((30, 4)), columns=[400, 450, 520, 600])
    data = load_dataset(write(frame.assign(label=["ash", "oak"] * 15).to_csv(index=False)))
    assert (len(data.y), data.label_names) == (30, ["ash", "oak"])
    assert (
        data.source == "data.csv, 30 rows split at ',', with a header in line 1; targets from label"
    )


def test_a_first_row_that_could_be_a_header_is_asked_about(write):
    file = write("1,2,3\n4,1,0\n2,2,1\n7,3,0\n5,5,1\n")
    with pytest.raises(ValueError, match="Set header to True or False"):
        load_dataset(file, n_targets=1)
    assert load_dataset(file, n_targets=1, header=False).y.tolist() == [3, 0, 1, 0, 1]
    assert load_dataset(file, n_targets=1, header=True).feature_names == ["1", "2"]


def test_the_decimal_mark_can_be_given(write):
    file = write("size;label\n1,250;a\n2,500;b\n")
    with pytest.raises(ValueError, match="Set decimal"):
        load_dataset(file)
    assert load_dataset(file, decimal=",").X[:, 0].tolist() == [1.25, 2.5]
    assert load_dataset(file, decimal=".").X[:, 0].tolist() == [1250, 2500]


def test_the_delimiter_and_the_encoding_can_be_given(write):
    file = write("вес~label\n1.5~кот\n2.5~пёс\n".encode("cp1251"))
    data = load_dataset(file, delimiter="~", encoding="cp1251")
    assert (data.feature_names, data.label_names) == (["вес"], ["кот", "пёс"])


@pytest.mark.parametrize(
    "option", [{"header": 0}, {"delimiter": "ab"}, {"decimal": ";"}, {"encoding": "latin-99"}]
)
def test_a_bad_option_is_named(write, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        load_dataset(write(PETS.to_csv()), **option)


def test_a_word_for_a_gap_is_no_category(write):
    data = load_dataset(write("a,colour,label\n1.5,red,cat\n2.5,NA,dog\n4.5,blue,dog\n"))
    assert data.feature_names == ["a", "colour=blue", "colour=red"]
    assert data.X[1].tolist() == [2.5, 0, 0]


@pytest.mark.parametrize(
    "codes", [["007", "7", "07"], ["1.1", "1.10", "1.2"], [str(2**60 + n) for n in range(3)]]
)
def test_class_codes_stay_apart(write, codes):
    assert load_dataset(write(listed(codes, "class"))).y.tolist() == codes


def test_a_stray_quote_loses_no_row(write):
    text = 'a,note,label\n1.5,"big,x\n2.5,small,y\n3.5,big",x\n4.5,small,y\n'
    with pytest.raises(ValueError, match="line 2, opens a quote"):
        load_dataset(write(text))


def test_text_columns_take_little_more_than_their_result(write):
    codes = np.random.default_rng(0).integers(200, size=(5000, 5))
    frame = pd.DataFrame(codes).add_prefix("c").map("w{}".format).assign(label=codes[:, 0] % 3)
    file = write(frame.to_csv(index=False))
    tracemalloc.start()
    data = load_dataset(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.X.shape == (5000, 1000)
    assert peak < 1.5 * data.X.nbytes


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**16),
    rows=st.integers(12, 40),
    marks=st.sampled_from([",.", ",,", ";.", ";,", "\t.", "\t,", "|.", " ."]),
    quoting=st.sampled_from([0, 1, 2]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    index=st.booleans(),
    shuffled=st.booleans(),
    header=st.booleans(),
)
def test_what_pandas_writes_reads_back_equal_or_is_refused(
    write, seed, rows, marks, quoting, newline, encoding, index, shuffled, header
):
    rng = np.random.default_rng(seed)
    columns = {
        "real": rng.normal(0, 10.0 ** rng.integers(-2, 5), rows).round(rng.integers(1, 6)),
        "count": rng.integers(0, 4, rows),
        "gappy": np.where(np.arange(rows) % 5 == 3, np.nan, rng.random(rows).round(3)),
    }
    frame = pd.DataFrame(columns)[rng.permutation(list(columns))[: rng.integers(1, 4)]]
    frame["label"] = np.resize(["né, ici", 'a "b"', "c"], rows)
    frame = frame.sample(frac=1, random_state=seed) if shuffled else frame
    dialect = {"sep": marks[0], "decimal": marks[1], "quoting": quoting, "lineterminator": newline}
    file = write(frame.to_csv(index=index, header=header, **dialect).encode(encoding))
    options = {"n_targets": 1, "separator": ""}
    try:
        data = load_dataset(file, **options)
    except ValueError:
        if marks[0] == " ":  # A gap between spaces cannot be seen.
            return
        data = load_dataset(file, header=header, delimiter=marks[0], decimal=marks[1], **options)
    np.testing.assert_allclose(data.X, frame.iloc[:, :-1], rtol=1e-6)
    assert data.y.tolist() == frame.label.tolist()
