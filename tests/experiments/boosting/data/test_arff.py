"""ARFF means what its header declares, whatever the values look like."""

import pytest

from gpunb.experiments.boosting import load_dataset


@pytest.fixture
def load(write):
    def load(feature, target, rows):
        head = f"@relation r\n@attribute f {feature}\n@attribute class {target}\n@data\n"
        return load_dataset(write(head + rows, "data.arff"))

    return load


@pytest.mark.parametrize(
    "levels",
    [
        ["2", "3", "4", "5more"],
        ["1", "2", "3"],
        ["none", "|10_20|", "|20_40|"],
        ["2020-01-01", "2021-01-01"],
        ["10%", "20%"],
        ["NA", "-", "null"],
        ["007", "7"],
    ],
)
def test_a_declared_nominal_is_one(load, levels):
    quoted = [f"'{level}'" for level in levels]
    rows = "".join(f"{level},{level}\n" for level in quoted)
    data = load(*["{" + ",".join(quoted) + "}"] * 2, rows * 2)
    assert data.feature_names == [f"f={level}" for level in levels]
    assert data.X.argmax(axis=1).tolist() == list(range(len(levels))) * 2
    assert list(map(str, data.y)) == levels * 2


def test_only_a_bare_question_mark_is_a_gap(load):
    data = load("{'?',a}", "{+,-}", "'?',+\n?,-\na,-\n")
    assert (data.X.tolist(), data.y.tolist()) == ([[1, 0], [0, 0], [0, 1]], ["+", "-", "-"])
    with pytest.raises(ValueError, match="line 5, gives 'f' the value 'NA'"):
        load("real", "{a,b}", "NA,a\n")


@pytest.mark.parametrize("between", [",", " , ", " ", "\t", ",\t"])
def test_quotes_escapes_and_blanks(load, between):
    cells = [r"'it\'s, so'", r'"a \"b\" % c"', r"'x\\y'"]
    rows = "".join(f"{n}{between}{cell}\n" for n, cell in enumerate(cells))
    data = load("real", "{" + between.join(cells) + "}", rows)
    assert data.y.tolist() == ["it's, so", 'a "b" % c', "x\\y"]
    assert data.X[:, 0].tolist() == [0, 1, 2]
