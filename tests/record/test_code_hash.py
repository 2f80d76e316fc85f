import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.record.code_hash import c_hash, python_hash
from gpunb.record.provenance import describe_part

PYTHON = b"""
class Tile:
    def area(self, /, side=0, *, unit=None) -> str:
        return f"{side * side:>{8}.1f} {unit!r}" if side else [False, "", b"", ..., {**{}}]
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        (b"Tile:", b'Tile:\n    """A square."""  # of floats', False),
        (b"(self, /,", b"(\n  self,   /,", False),
        (b"side=0", b"side=False", True),
        (b"side=0", b"side=0.0", True),
        (b"unit=None", b"unit", True),
        (b'"", b""', b'None, b""', True),
        (b"{unit!r}", b"{unit!r}# ", True),
    ],
)
def test_what_counts_in_python(old, new, matters):
    assert (python_hash(PYTHON) != python_hash(PYTHON.replace(old, new))) == matters


def test_the_hash_is_the_same_under_every_python():
    assert python_hash(PYTHON)[:16] == "0bf7dc2da0c99339"


@pytest.mark.parametrize("source", [b'"""TEXT"""\nrun(__doc__)', b"%%writefile a\n# TEXT"])
def test_text_that_may_be_used_counts_in_full(source):
    assert python_hash(source) != python_hash(source.replace(b"TEXT", b"other"))


@given(st.text("ab/*'\" ", max_size=12))
def test_a_comment_in_c_never_counts_and_a_string_always_does(text):
    code = 'int a;{}\nchar c = \'"\'; puts("http://{}");\n'.format
    quoted = text.replace('"', '\\"') + "x"
    assert c_hash(code(f" // {text}\n", "").encode()) == c_hash(code("", "").encode())
    assert c_hash(code("", quoted).encode()) != c_hash(code("", "").encode())


def test_a_subject_covers_the_headers_that_it_includes_but_not_its_charts(project, tmp_path):
    package = shutil.copytree(project / "gpunb", tmp_path / "gpunb")

    def hash_after(name, line):
        with (package / name).open("a") as file:
            print(line, file=file)
        return describe_part(package / "experiments/retrieval")["source_hash"]

    before = hash_after("experiments/retrieval/index.py", "")
    assert hash_after("experiments/retrieval/realtime/present.py", "WIDTH = 1") == before
    assert hash_after("cuda/stamps.cuh", "// a remark") == before
    assert hash_after("cuda/stamps.cuh", "#define CLOCK 1") != before
