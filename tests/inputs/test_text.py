import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.inputs.text import read_text
from gpunb.inputs.yaml_text import Bare, parse_yaml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_it_is_saved(tmp_path, encoding, newline):
    (tmp_path / "f").write_text("café: 1\nb: 2\n", encoding, newline=newline)
    assert read_text(tmp_path / "f", 100) == "café: 1\nb: 2\n"


def test_a_code_page_is_a_guess_and_says_so(tmp_path):
    (tmp_path / "f").write_text("café", "cp1252")
    with pytest.warns(UserWarning, match="read as Windows-1252. If 'café' looks wrong"):
        assert read_text(tmp_path / "f", 100) == "café"
    (tmp_path / "f").write_text("はい、いいえ", "shift_jis")
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read_text(tmp_path / "f", 100)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f", b"x" * 101, "over the limit"),
        ("f.gz", gzip.compress(b"x" * 10_000), "over the limit"),
        ("f.gz", gzip.compress(b"abc")[:-6], "cannot be read"),
        ("f", b"PK\3\4\0abcdefgh", "not a text file"),
    ],
    ids=["long", "long once unpacked", "cut short", "binary"],
)
def test_unreadable_text(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / name, 100)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "plan.yaml").touch()
    with pytest.raises(ValueError, match=r"Did you mean 'plan\.yaml'"):
        read_text(tmp_path / "plan.yml", 100)


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-3", 0.001), ("010", 10), ("10_000", 10_000), ("no", "no"), ("1:30", "1:30"), ("~", None)],
)
def test_bare_values(text, value):
    assert parse_yaml(f"a: {text}", "f")["a"].guess() == value


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers())
def test_any_number_as_python_writes_it(number):
    assert Bare(repr(number)).guess() == number


@given(st.text("ab1:-[]{},&*!|>'\"#%@` \n\t?<", max_size=20))
def test_any_text_parses_or_is_refused_by_name(text):
    try:
        assert isinstance(parse_yaml(text, "f.yaml"), str | list | dict | None)
    except ValueError as error:
        assert "f.yaml" in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\na: 2", "line 2: a is set twice"),
        ("a: [1\nb: 2", "line 2"),
        ("a: &a [*a]", "refers to itself"),
        (
            "x0: &x0 1\n" + "".join(f"x{i + 1}: &x{i + 1} [*x{i}, *x{i}]\n" for i in range(60)),
            "more than",
        ),
    ],
    ids=["twice", "unclosed", "circular", "exploding"],
)
def test_bad_yaml(text, message):
    with pytest.raises(ValueError, match=message):
        parse_yaml(text, "f")


def test_merged_mappings():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "f")["b"] == {"x": "1", "y": "3"}


def test_a_tab_whose_width_matters_is_refused():
    assert parse_yaml("a:\n    b: 1\n\tc: 2", "it") == {"a": {"b": "1", "c": "2"}}
    with pytest.raises(ValueError, match="line 3, is indented with a tab"):
        parse_yaml("a:\n  b:\n\tc: 2", "it")
