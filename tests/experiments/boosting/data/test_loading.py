import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from gpunb.experiments.boosting import load_dataset
from gpunb.experiments.boosting.data import dataset

TAGGED = """id,size,colour,tag_a,tag_b
7,1.5,red,1,0
9,,blue,0,0
4,-2.25,red,1,1
5,NA,,0,1
"""
FEATURES = [[1.5, 0, 1], [np.nan, 1, 0], [-2.25, 0, 1], [np.nan, 0, 0]]
MARKS = [[1, 0], [0, 0], [1, 1], [0, 1]]
ARFF = """% A comment
@RELATION 'two labels'
@ATTRIBUTE size REAL
@attribute 'the colour' {red, 'dark, blue', "50%"}  % another
@attribute b {0,1}
@attribute a {0,1}
@data
"""
XML = '<labels xmlns="urn:labels"><label name="a"><label name="b"/></label></labels>'


@pytest.mark.parametrize(
    "saved",
    [
        TAGGED,
        TAGGED.replace("\n", "\r\n").encode("utf-8-sig"),
        TAGGED.replace(",", "\t").encode("utf-16"),
        TAGGED.replace(",", ";").replace(".", ","),
        "My tags,,,,\n\n" + TAGGED.replace("\n9", "\n,,,,\n9") + "\n\n",
        TAGGED.replace(",1,0", ",TRUE,FALSE")
        .replace(",0,0", ",FALSE,FALSE")
        .replace(",1,1", ",TRUE,TRUE")
        .replace(",0,1", ",FALSE,TRUE"),
        TAGGED.replace(",0", ",").replace(",1,", ",x,").replace(",1\n", ",x\n"),
    ],
)
def test_a_taggers_table_however_it_was_saved(write, saved):
    data = load_dataset(write(saved), targets="TAG_*")
    np.testing.assert_array_equal(data.X, FEATURES)
    assert (data.y.tolist(), data.task, data.label_names) == (
        MARKS,
        "multilabel",
        ["tag_a", "tag_b"],
    )
    assert data.feature_names == ["size", "colour=blue", "colour=red"]
    assert "'id' was dropped" in repr(data)


def test_parquet_gzip_and_npz(write, tmp_path):
    table = pd.read_csv(write(TAGGED))
    table.to_parquet(tmp_path / "wide.parquet")
    lists = table.iloc[:, :3].assign(tags=[["tag_a"], [], ["tag_b", "tag_a"], ["tag_b"]])
    lists.to_parquet(tmp_path / "lists.parquet")
    lists.to_csv(tmp_path / "lists.csv", index=False)
    np.savez(tmp_path / "arrays.npz", X=FEATURES, Y=MARKS, label_names=["tag_a", "tag_b"])
    write(gzip.compress(TAGGED.encode()), "packed.csv.gz")
    for name in ("wide.parquet", "packed.csv.gz", "lists.parquet", "lists.csv", "arrays.npz"):
        data = load_dataset(tmp_path / name, n_targets=2 if name[0] in "wp" else None)
        np.testing.assert_array_equal(data.X, FEATURES)
        assert (data.y.tolist(), data.label_names) == (MARKS, ["tag_a", "tag_b"])


def test_labels_in_one_column_are_never_silently_one_class(write):
    text = 'x,tags\n0.5,a\n1.5,\n2.5,"b{0}a"\n3.5,b\n'
    assert load_dataset(write(text.format(" | "))).y.tolist() == MARKS
    for mark in ",; ":
        with pytest.raises(ValueError, match="one class, or several labels"):
            load_dataset(write(text.format(mark)))
        assert load_dataset(write(text.format(mark)), separator=mark).y.tolist() == MARKS
    numbered = text.format("|").replace(",a", ",3").replace('"b|a"', "7|3").replace(",b", ",7")
    assert load_dataset(write(numbered)).y.tolist() == MARKS
    cities = load_dataset(write("x,class\n1.5,New York\n2.5,Oslo\n3.5,None\n"))
    assert cities.y.tolist() == ["New York", "Oslo", "None"]


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("a,b,c,class\nNA,,2.5,p\n1.5,2,3,q\n4,5,6,p\n7,8,9,q\n", ["a", "b", "c"], 4),
        ("a,tags\n0.5,1|2\n0.6,1\n0.7,2\n0.8,3\n", ["a"], 4),
        ("d1,,3,x|y\nd2,.6,2,x\nd3,.7,3,y\nd4,.1,3,y\n", ["column2", "column3"], 4),
        ("Made by,Ann\na,b,class\n-,-,\n1.5,2,p\n2.5,3,q\n3.5,3,q\n", ["a", "b"], 3),
        ("text,label\nhi,label\nfoo,q\nfoo,p\n", ["text=foo", "text=hi"], 3),
        (",c,class\n0,red,p\n1,red,q\n2,red,p\n", ["c=red"], 3),
        ("a,class\ninf,p\n2.5,q\n3.5,p\n4.5,q\n", ["a"], 4),
        ("0,1,cat\n1,0,dog\n1,1,cat\n0,0,dog\n", ["column1", "column2"], 4),
        ("2019,2020,2021,class\n5,6,7,p\n1,2,3,q\n4,4,4,p\n", ["2019", "2020", "2021"], 3),
        ("red,p\nblue,q\nred,q\nblue,p\n", ["column1=blue", "column1=red"], 4),
        ("id,n,tags\n" + "sold in 2019 for 1500,3,a|b\n" * 4, ["n"], 4),
        ("id,c,tags\n" + "x y,red,a|b\n" * 4, ["c=red"], 4),
    ],
)
def test_no_row_is_lost_or_made_of_the_header(write, text, names, rows):
    data = load_dataset(write(text))
    assert (data.feature_names, len(data.y)) == (names, rows)


def test_labels_and_categories_are_read_as_they_were_written(write):
    file = write("a;tags\n5;1,2\n6;3,10\n7;2\n")
    assert load_dataset(file, separator=",").label_names == ["1", "10", "2", "3"]
    with pytest.raises(ValueError, match="one class, or several labels"):
        load_dataset(file)
    first = load_dataset(write("n,c,class\n.5,01,yes\n.6,x,no\n.7,y,maybe\n.8,z,no\n"))
    second = load_dataset(write("n,c,class\n.5,01,yes\n.5,1,no\n"), like=first)
    assert (second.X[:, 1].tolist(), second.y.tolist()) == ([1, 0], ["yes", "no"])
    with pytest.raises(ValueError, match="one class a row"):
        load_dataset(write("n,c,class\n.5,01,yes|no\n.5,1,no\n"), like=first)
    codes = load_dataset(write(f"n,class\n.5,{2**60}\n.6,{2**60 + 1}\n"))
    assert len(codes.label_names) == 2


def test_two_spellings_of_a_label(write):
    with pytest.warns(UserWarning, match="kept apart"):
        data = load_dataset(write("n,class\n.5,café\n.6,cafe\u0301\n.7,Café\n"))
    assert (data.label_names, "kept apart" in data.notes[0]) == (["Café", "café"], True)


def test_a_table_without_numbers(write):
    data = load_dataset(write("cap;class\nflat;safe\nbell;deadly\nflat;safe\n"))
    assert (data.X.tolist(), data.y[1]) == ([[0, 1], [1, 0], [0, 1]], "deadly")


def test_a_second_file_gets_the_columns_of_the_first(write):
    first = load_dataset(write(TAGGED), targets="tag_*")
    second = load_dataset(write("tag_b,colour,size,tag_a\n1,red,3,0\n0,pink,4,0\n"), like=first)
    assert (second.X.tolist(), second.y.tolist()) == ([[3, 0, 1], [4, 0, 0]], [[0, 1], [0, 0]])
    assert "such as 'pink'" in second.notes[0]
    assert load_dataset(write("size,colour\n1.5,red\n"), like=first).y is None
    with pytest.raises(ValueError, match="no column 'colour'"):
        load_dataset(write("size,other\n1.5,2\n"), like=first)
    first = load_dataset(write("1,2 1:1 3:1\n5 2:1\n", "a.txt"))
    second = load_dataset(write("5 1:2 9:1\n", "b.txt"), like=first)
    assert (second.X.tolist(), second.y.tolist()) == ([[2, 0, 0]], [[0, 0, 1]])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TAGGED, {}, "Which columns"),
        (TAGGED, {"targets": "tag_c"}, "Did you mean"),
        (TAGGED[:-5], {"n_targets": 2}, "line 5, is cut short"),
        ("a,c,tags\n.5,red,x|y\n.6,x\n.7,red,y\n.8,red,y\n", {}, "line 3, is cut short"),
        ("id,a,b\n1,1.5,1\n2,2,1\n3,3,0\n,6.5,2\n", {"n_targets": 1}, "line 5, .* totals"),
        ("c,n,class\nred,unknown,p\n" + "red,2,q\n" * 4, {}, "line 2, column 'n'"),
        ('n,c,class\n1,"a,p\n2,b,q\n3,"c,p\n' + "4,b,q\n" * 4, {}, "line 2, opens a quote"),
        ("n,class\n.5,p\n.6,q\n.7,?\n", {}, "line 4, column 'class', has no target"),
        ("n,a,b\n.5,1,?\n.6,1,1\n", {"n_targets": 2}, "line 2, column 'b', has no target"),
        ("a,n,class\n7%,1,p\n8%,2,q\n9%,2,q\n", {}, "amounts such as '7%'"),
        (TAGGED + "```\n", {"n_targets": 2}, "line 6, holds only '```'"),
        (TAGGED, {"n_targets": 5}, "only 5 columns"),
        (TAGGED, {"targets": "size"}, "line 3, column 'size', has no target"),
        (TAGGED, {"targets": ["colour", "tag_a"]}, "'colour' .* holds text"),
        (TAGGED.replace("NA", "3").replace("1.5", "big"), {"n_targets": 2}, "line 2.*'big'"),
        ("x,day,y\n" + "1.5,2024-01-31,0\n" * 3, {"targets": "y"}, "'day' .* dates.*drop='day'"),
        (
            "x,note,class\n" + "".join(f"{n}.5,a {n},p\n" for n in range(20)),
            {},
            "'note' .* 20 diff",
        ),
    ],
)
def test_what_is_wrong_with_a_table_is_named(write, text, options, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(write(text), **options)


@pytest.mark.parametrize(
    "rows",
    [
        "1.5, red, 0, 1\n\n?,'dark, blue',1,0 % why\n0,\"50%\",0,0\n",
        "{0 1.5,3 1}\n{0 ?, 1 'dark, blue', 2 1}\n{1 \"50%\"}\n",
    ],
)
def test_arff_dense_and_sparse(write, rows):
    listed = write(XML, "things.xml")
    meka = ARFF.replace("two labels", "things: -C -2")
    for data in (
        load_dataset(write(ARFF + rows, "things-train.arff")),
        load_dataset(write(ARFF + rows, "other.arff"), targets=str(listed)),
        load_dataset(write(meka + rows, "meka.ARFF")),
    ):
        np.testing.assert_array_equal(data.X, [[1.5, 1, 0, 0], [np.nan, 0, 1, 0], [0, 0, 0, 1]])
        assert (data.y.tolist(), data.label_names) == ([[0, 1], [1, 0], [0, 0]], ["b", "a"])


def test_a_label_that_was_not_asked_for_is_no_feature(write):
    write(XML, "things.xml")
    data = load_dataset(write(ARFF + "1,red,0,1\n2,red,1,0\n", "things.arff"), targets="a")
    assert "b" not in data.feature_names


def test_what_a_sparse_arff_row_leaves_out_is_the_first_value(write):
    text = "@relation r\n@attribute x {-1,1}\n@attribute class {no,yes}\n@data\n{}\n{0 1,1 yes}\n"
    data = load_dataset(write(text, "signs.arff"))
    assert (data.X.tolist(), data.y.tolist()) == ([[-1], [1]], ["no", "yes"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.arff", ARFF + "1,red,0\n", "line 8, has 3 values for 4"),
        ("a.arff", ARFF + "1,pink,0,1\n", "line 8, gives 'the colour' the value 'pink'"),
        ("a.arff", ARFF + "{0 1,3", "line 8, is cut short"),
        ("a.arff", ARFF + "{4 1}", "past 3"),
        ("a.arff", ARFF + "1,red,0,1,{5}", "weight"),
        ("a.arff", ARFF, "no rows"),
        ("a.txt", "3 4 2\n0 1:1\n1 2:1\n", "announces 3 rows, but has 2"),
        ("a.txt", "2 4 2\n0 1:1\n1 4:1\n", "line 3, repeats an index, or has one past 3"),
        ("a.txt", "2 4 2\n0 1:1\n2 3:1\n", "line 3, has a label outside"),
        ("a.txt", "0 1:1\n1 2:1\n1 2:\n", "line 3"),
        ("a.txt", "0 1:1\n1 99999999999:1\n", "past"),
        ("a.xlsx", "PK", "Save it as CSV"),
    ],
)
def test_what_is_wrong_with_a_sparse_file_is_named(write, name, text, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(write(text, name))


def test_extreme_classification_rows_may_be_empty(write):
    data = load_dataset(write("4 3 2\n0 0:1.5\n 1:2\n\n1,0\n", "rows.txt"))
    assert data.X.tolist() == [[1.5, 0, 0], [0, 2, 0], [0, 0, 0], [0, 0, 0]]
    assert data.y.tolist() == [[1, 0], [0, 0], [0, 0], [1, 1]]


def test_a_large_sparse_file_stays_sparse(write, monkeypatch):
    monkeypatch.setattr(dataset, "MOST_DENSE_CELLS", 3)
    data = load_dataset(write("0,1 1:1\n1 3:2\n", "rows.svm"))
    assert (sparse.issparse(data.X), sparse.issparse(data.y), data.task) == (1, 1, "multilabel")


@given(
    arrays(np.float32, (6, 3), elements=st.floats(-(2.0**24), 2.0**24, width=32)),
    arrays(np.uint8, (6, 2), elements=st.integers(0, 1)),
)
def test_every_format_gives_back_what_was_written(write, tmp_path, X, y):
    X[0], y[0] = (0.5, -1.5, 2.5), 1
    table = pd.DataFrame(X.astype(float), columns=list("uvw")).assign(a=y[:, 0], b=y[:, 1])
    head = "@relation r\n" + "".join(f"@attribute {name} real\n" for name in table) + "@data\n"
    pairs = (
        ",".join(f"{i} {v!r}" for i, v in enumerate(row) if v) for row in table.values.tolist()
    )
    for file in (
        write(table.to_csv(index=False)),
        write(table.to_csv(index=False, sep=";", decimal=","), "european.csv"),
        write(head + table.to_csv(index=False, header=False), "dense.arff"),
        write(head + "".join(f"{{{row}}}\n" for row in pairs), "sparse.arff"),
    ):
        data = load_dataset(file, n_targets=2)
        assert (data.X.tolist(), data.y.tolist()) == (X.tolist(), y.tolist())
    dump_svmlight_file(X, y, str(tmp_path / "rows.svm"), multilabel=True)
    data, written = load_dataset(tmp_path / "rows.svm"), X.any(axis=1) | y.any(axis=1)
    assert (data.X.tolist(), data.y.tolist()) == (X[written].tolist(), y[written].tolist())


@given(st.sampled_from(["a.arff", "a.svm", "a.csv"]), st.data())
def test_a_spoilt_file_loads_or_is_refused_cleanly(write, name, data):
    text = {"a.arff": ARFF + "1,red,0,1\n{0 2,2 1}\n", "a.svm": "2 4 2\n0,1 1:1\n1 2:1\n"}.get(
        name, TAGGED
    )
    place = data.draw(st.integers(0, len(text)))
    text = text[:place] + data.draw(st.text(",'\"{}%:| \n09e-", max_size=3)) + text[place + 2 :]
    try:
        loaded = load_dataset(write(text, name), n_targets=None if name == "a.svm" else 2)
    except ValueError as error:
        assert name in str(error) or "n_targets" in str(error)
    else:
        assert loaded.X.shape[0] == loaded.y.shape[0]


@pytest.mark.parametrize(
    ("name", "n_targets", "shape"),
    [
        ("delicious-test.xc.txt", None, (3185, 500, 983)),
        ("emotions.arff", None, (593, 72, 6)),
        ("enb.arff", 2, (768, 8, 2)),
        ("uci-yeast-multiclass.data", None, (1484, 8, 10)),
        ("yeast-test.arff", None, (917, 103, 14)),
        ("yeast_test.libsvm.txt", None, (917, 103, 14)),
    ],
)
def test_published_files(outside_data, name, n_targets, shape):
    data = load_dataset(outside_data / "tables" / name, n_targets=n_targets)
    assert (*data.X.shape, len(data.label_names)) == shape


def test_two_formats_of_one_published_dataset_agree(outside_data):
    for pair in (
        ("tables/delicious-test.xc.txt", "delicious/delicious-test.arff"),
        ("tables/yeast_test.libsvm.txt", "tables/yeast-test.arff"),
    ):
        first, second = (load_dataset(outside_data / name) for name in pair)
        assert np.array_equal(first.X, second.X) and np.array_equal(first.y, second.y)


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_point_that_may_mark_thousands_is_refused(write, delimiter):
    text = "price;q;label\n1.200;2;a\n950;3;b\n800;1;a\n".replace(";", delimiter)
    with pytest.raises(ValueError, match=r"line 2, column 'price', holds '1\.200'.*thousands"):
        load_dataset(write(text))
    assert load_dataset(write(text.replace("2" + delimiter, "2,5" + delimiter))).X[0, 0] == 1200
    assert load_dataset(write(text.replace("950", "9.5"))).X[0, 0] == np.float32(1.2)


@pytest.mark.parametrize("totals", ["Gesamt,11,14,9", "x,11,14,9.0001"])
def test_totals_are_known_by_their_sums(write, totals):
    text = "name,p,q,y\na,1,7,1.5\nb,5,2,2.5\nc,3,4,3.5\nd,2,1,1.5\n"
    with pytest.raises(ValueError, match="line 6, looks like a row of totals"):
        load_dataset(write(f"{text}{totals}\n"), drop="name")


def test_a_class_called_average_is_no_row_of_totals(write):
    data = load_dataset(write("label,n\naverage,1\ngood,2\naverage,7\n"))
    assert data.y.tolist() == ["average", "good", "average"]


def test_a_file_without_targets_has_rows_but_no_task(write):
    first = load_dataset(write("n,m,label\n1,4,a\n2,3,b\n"))
    data = load_dataset(write("n,m\n5,6\n8,2\n", "new.csv"), like=first)
    assert data.rows([1]).X.tolist() == [[8, 2]]
    with pytest.raises(ValueError, match="no targets"):
        _ = data.task
