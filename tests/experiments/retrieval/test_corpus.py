"""Users' files of embeddings, through the shared readers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.experiments.retrieval.corpus import from_file, load_corpora
from gpunb.experiments.retrieval.embeddings import read_embeddings

VECTORS = np.array([[0.5, -1.25, 3.0], [1.5, 0.125, -2.5], [1234.5, 1e-05, 0.75]])
FRAME = pd.DataFrame(VECTORS)
NAMED = FRAME.add_prefix("e").assign(id=[7, 3, 9], text=["a, b", 'c "d"', "e\nf"], year=2026)
LISTS = pd.DataFrame({"text": list("abc"), "embedding": VECTORS.tolist()})
PLAIN = FRAME.to_csv(index=False, header=False)

TEXTS = {
    "no header": PLAIN,
    "pandas' defaults": FRAME.to_csv(),
    "numbers as header": FRAME.to_csv(index=False),
    "row numbers, no header": FRAME.to_csv(header=False),
    "header from 1": "1,2,3\n" + PLAIN,
    "other columns": NAMED.to_csv(index=False),
    "decimal commas": NAMED.to_csv(sep=";", decimal=",", index=False),
    "quoted decimal commas": NAMED.to_csv(decimal=",", index=False),
    "tabs": NAMED.to_csv(sep="\t", index=False),
    "title and gaps": "Vectors, March\n\n"
    + FRAME.add_prefix("e").to_csv().replace("\n", "\n,,,\n"),
    "trailing commas": PLAIN.replace("\n", ",\n"),
    "thousands": PLAIN.replace("1234.5", '"1,234.5"').replace("-1", "\u22121"),
    "words and spaces": "cat 0.5 -1.25 3\ndog  1.5 0.125 -2.5 \nfox 1234.5 1e-05 0.75\n",
    "savetxt": "# x y z\n" + PLAIN.replace(",", " "),
    "lists": LISTS.to_csv(),
    "arrays": LISTS.assign(embedding=list(VECTORS)).to_csv(index=False),
}


def read(tmp_path, text, columns=""):
    (tmp_path / "v.csv").write_text(text, "utf-8")
    return read_embeddings(tmp_path / "v.csv", columns).found


@pytest.mark.parametrize("form", TEXTS)
def test_csv_as_people_save_it(tmp_path, form):
    np.testing.assert_array_equal(read(tmp_path, TEXTS[form])["vectors"], VECTORS)


@given(
    st.integers(2, 80), st.integers(2, 6), st.sampled_from([",.", ";.", ";,", "\t,", "|.", " ."]),
    st.booleans(), st.booleans(),
)  # fmt: skip
def test_any_dialect(tmp_path, rows, dim, marks, header, index):
    vectors = np.random.default_rng(rows).standard_normal((rows, dim))
    frame = pd.DataFrame(vectors).add_prefix("v").rename_axis("id")
    text = frame.to_csv(sep=marks[0], decimal=marks[1], header=header, index=index and rows > 2)
    np.testing.assert_allclose(read(tmp_path, text)["vectors"], vectors, rtol=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table of numbers"),
        ("a,b\n", "no table of numbers"),
        (PLAIN.replace("0.125", "n/a"), "line 2, column 'column2', holds 'n/a'"),
        (PLAIN.replace("0.125", ""), "line 2, column 'column2', is empty"),
        (PLAIN.replace("0.125", "inf"), "finite"),
        (PLAIN.replace("0.125", "0.1,0.2"), "line 2, has more cells"),
        (PLAIN.replace("0.125", "1,2,3,4"), "line 2"),
        (PLAIN[:-6], "line 3, column 'column3', is empty"),
        ("a;b\n1,234;2,345\n3,456;4,567\n", "could be either"),
        ("0.5,0.1,4\n0.2,0.3,9\n0.7,0.6,4\n", "may be an id or a label"),
        ("id,a,b\nx,0.5,0.1\ny,0.2,0.3\nTotal,0.7,0.4\n", "row of totals"),
        ("e0,e1,timestamp\n0.5,0.1,46035.4\n", "spreadsheet's day number"),
        ("e0,e1,timestamp\n0.5,0.1,1768296600000\n", "milliseconds"),
        ("a,b,t\n0.5,0.1,1.7000000005e9\n0.2,0.3,1.8e9\n", "'t' .* far larger"),
        ("x,y,f1,f2\n0.5,0.1,0.2,0.3\n", "but also x to y"),
        ("a,a\n0.5,0.1\n", "two columns named 'a'"),
        ("e0,e1,timestamp\n0.5,0.1,01/02/2026\n", "line 2.*01/02/2026.*2026-01-31"),
        ('v\n"[1, 2]"\n"[1, 2]"\n"[1]"\n', "line 4.*list of 2 numbers"),
    ],
)
def test_an_unclear_csv_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("columns", ["column1:column2", "column[12]"])
def test_columns_can_be_chosen(tmp_path, columns):
    assert read(tmp_path, "0.5,0.1,4\n0.2,0.3,9\n", columns)["vectors"].tolist() == [
        [0.5, 0.1],
        [0.2, 0.3],
    ]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("frame", [NAMED, LISTS], ids=["columns", "lists"])
def test_what_is_known_of_each_memory(tmp_path, frame, suffix):
    frame = frame.assign(
        Timestamp=pd.to_datetime([0, 60, 86400], unit="s"),
        importance=[1, 2, 0.5],
        modality=["text", "Image", "audio"],
    )
    getattr(frame, f"to_{suffix}")(tmp_path / f"v.{suffix}")
    found = read_embeddings(tmp_path / f"v.{suffix}").found
    np.testing.assert_array_equal(found["vectors"], VECTORS)
    assert (found["timestamp"].tolist(), found["importance"].tolist()) == (
        [0, 60, 86400],
        [1, 2, 0.5],
    )
    assert set(from_file(tmp_path / f"v.{suffix}", 1, 0).modalities) < {0, 1, 2}


def test_numpy_files(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(VECTORS.astype(">f8")))
    np.savez(
        tmp_path / "b.npz", X=VECTORS, queries=VECTORS[:1], texts=np.array(["a", None], object)
    )
    held_out, given_queries = (
        from_file(tmp_path / "a.npy", 9, 0),
        from_file(tmp_path / "b.npz", 9, 0),
    )
    assert sorted(np.vstack([held_out.vectors, held_out.queries]).tolist()) == VECTORS.tolist()
    assert (len(given_queries), len(given_queries.queries)) == (3, 1)


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("v.npy", lambda path: np.save(path, np.array([{}])), "Python objects"),
        ("v.npy", lambda path: np.save(path, np.ones(3)), r"shape \(3,\)"),
        ("v.npy", lambda path: path.write_bytes(b""), "cannot be read"),
        ("v.npz", lambda path: np.savez(path, a=VECTORS, b=VECTORS), "Which array"),
        ("v.npz", lambda path: np.savez(path, a=VECTORS, queries=np.ones((1, 2))), "one dimension"),
        ("v.parquet", lambda path: path.write_text("a,b"), "as Parquet"),
        ("v.pt", lambda path: path.touch(), r"\.npy, \.npz"),
    ],
)
def test_unusable_files(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        read_embeddings(tmp_path / name)


def test_a_bad_vector_is_named_by_its_row_in_the_file(tmp_path):
    np.save(tmp_path / "v.npy", np.ones((200, 3)) * (np.arange(200) != 150)[:, None])
    with pytest.raises(ValueError, match=r"Row 150 .*v\.npy.* zero vector"):
        from_file(tmp_path / "v.npy", 20, 0)


def test_a_file_is_swept_up_to_its_whole_size():
    corpora = load_corpora("sample", sizes=[5000, 100], dim=8, n_queries=7, seed=0)
    assert [(len(corpus), corpus.dim, len(corpus.queries)) for corpus in corpora] == [
        (100, 384, 7),
        (1200, 384, 7),
    ]


WIDE = "importance,e0,e1,e2,e3,e4\n" + "0.5,0.1,0.2,0.3,0.4,0.6\n" * 6


@pytest.mark.parametrize("cell", ["#N/A", ""])
def test_gaps_in_the_first_rows_are_refused_like_any_others(tmp_path, cell):
    with pytest.raises(ValueError, match="line 2, column 'e0'"):
        read(tmp_path, WIDE.replace("\n", f"\n0.5{f',{cell}' * 5}\n", 1))
    with pytest.raises(ValueError, match="line 1, column 'column1'"):
        read(tmp_path, "#N/A,#N/A,#N/A\n" + PLAIN)


def test_a_title_of_several_cells_is_not_taken_for_the_header(tmp_path):
    found = read(tmp_path, "Export,model,v2,final,,\n" + WIDE)
    assert (found["vectors"].shape, found["importance"].tolist()) == ((6, 5), [0.5] * 6)
    with pytest.raises(ValueError, match="two rows that could be its header"):
        read(tmp_path, "Export,of,the,model,v2,final\n" + WIDE)


def test_a_row_of_units_is_passed_over(tmp_path):
    found = read(tmp_path, WIDE.replace("\n", "\nw,m,m,m,m,m\n", 1))
    assert (found["vectors"].shape, len(found["importance"])) == ((6, 5), 6)


@pytest.mark.parametrize("cell", ["[-1,5 2 0,25]", "[-1,5; 2; 0,25]", "[-1,5, 2, 0,25]"])
def test_lists_with_decimal_commas(tmp_path, cell):
    found = read(tmp_path, "text,embedding\n" + f'a,"{cell}"\n' * 3)
    assert found["vectors"].tolist() == [[-1.5, 2, 0.25]] * 3


def test_dates_without_marks_are_days_apart(tmp_path):
    found = read(tmp_path, "timestamp,e0,e1\n20260131,.5,.1\n20260201,.2,.3\n")
    assert found["timestamp"].tolist() == [1_769_817_600, 1_769_904_000]


@pytest.mark.parametrize("written", [tuple, np.array, lambda row: "{" + str(row)[1:-1] + "}"])
def test_a_column_named_embedding_is_never_passed_over(tmp_path, written):
    cells = [str(written(row)) for row in VECTORS.tolist()]
    frame = pd.DataFrame({"price": [1.5, 2.5, 7.25], "rating": [4.5, 3.5, 2.5], "embedding": cells})
    np.testing.assert_array_equal(read(tmp_path, frame.to_csv(index=False))["vectors"], VECTORS)
    with pytest.raises(ValueError, match="column 'embedding'"):
        read(tmp_path, frame.assign(embedding="AAECAw==").to_csv(index=False))


def test_a_stray_quote_loses_no_row(tmp_path):
    text = 'text,e0,e1\nplain,0.1,0.2\n"Hello,0.3,0.4\nmiddle,0.5,0.6\nbye",0.7,0.8\nend,0.9,0.1\n'
    with pytest.raises(ValueError, match="line 3, opens a quote"):
        read(tmp_path, text)


def test_a_corpus_takes_the_options_and_says_what_it_understood(tmp_path):
    (tmp_path / "v.csv").write_text("имя~e0~e1\nж~1,250~2,500\nя~1,250~2,500\n", "cp1251")
    told = {"header": True, "delimiter": "~", "decimal": ",", "encoding": "cp1251"}
    (corpus,) = load_corpora(str(tmp_path / "v.csv"), sizes=[], dim=0, n_queries=1, seed=0, **told)
    assert corpus.vectors.tolist() == [[1.25, 2.5]]
    assert "2 rows split at '~', with a header in line 1; vectors from e0, e1" in repr(corpus)
    assert corpus.notes == ["Not used: имя.", "Held out as queries: 1 of its 2 rows."]


def test_a_word_of_glove_may_be_a_quote(tmp_path):
    words = ["the", ",", '"', "null", '"so', "#"]
    text = "".join(f"{word} 0.5 -0.25 {row}.5\n" for row, word in enumerate(words))
    assert read(tmp_path, text)["vectors"][:, 2].tolist() == [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]


def test_a_list_may_be_very_long(tmp_path):
    vectors = np.random.default_rng(0).random((3, 8192))
    text = pd.DataFrame({"id": [4, 2, 9], "embedding": vectors.tolist()}).to_csv(index=False)
    np.testing.assert_array_equal(read(tmp_path, text)["vectors"], vectors)
