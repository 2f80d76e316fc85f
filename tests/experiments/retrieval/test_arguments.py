"""Arrays as they really come, and errors that leave the index as it was."""

import numpy as np
import pandas as pd
import pytest

from gpunb.experiments.retrieval import MemoryIndex

VECTORS = np.random.default_rng(0).integers(-9, 9, (40, 24)).astype(np.float32)

FORMS = {
    "float16": lambda x: x.astype(np.float16),
    "float64": lambda x: x.astype(np.float64),
    "long double": lambda x: x.astype(np.longdouble),
    "int8": lambda x: x.astype(np.int8),
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: x[..., ::-1].copy()[..., ::-1],
    "swapped": lambda x: x.astype(">f4"),
    "lists": lambda x: x.tolist(),
    "pandas": lambda x: pd.DataFrame(np.atleast_2d(x)),
    "nullable": lambda x: pd.DataFrame(np.atleast_2d(x)).convert_dtypes(),
    "a column of arrays": lambda x: pd.Series(list(np.atleast_2d(x))),
    "huge float32": lambda x: x * np.float32(1e37),
    "tiny float32": lambda x: x * np.float32(2**-140),
    "huge float64": lambda x: x.astype(float) * 1e300,
    "tiny float64": lambda x: x.astype(float) * 1e-300,
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_same_answer(device, form):
    plain, other = MemoryIndex(24, device=device), MemoryIndex(24, device=device)
    plain.add(VECTORS)
    other.add(FORMS[form](VECTORS))
    expected, found = plain.search(VECTORS[3]), other.search(FORMS[form](VECTORS[3]))
    np.testing.assert_array_equal(found.ids, expected.ids)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)


def spoiled(value, columns=slice(1)):
    vectors = VECTORS.astype(float)
    vectors[37, columns] = value
    return vectors


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        (spoiled(np.nan), {}, "Row 37 of vectors contains NaN"),
        (spoiled(-np.inf), {}, "Row 37 .* infinity"),
        (spoiled(0, slice(None)), {"episode": "new"}, "Row 37 .* zero vector"),
        (VECTORS.T, {}, "dimension 24"),
        ([[1, 2], [3]], {}, "array of numbers"),
        (VECTORS * 1j, {}, "real numbers"),
        (VECTORS, {"timestamp": [1, 2]}, "one for each of the 40"),
        (VECTORS, {"timestamp": np.nan}, "timestamp of row 0"),
        (VECTORS, {"timestamp": "today"}, "timestamp must hold real numbers"),
        (VECTORS, {"importance": -1}, "at least 0"),
        (VECTORS, {"modality": "imag"}, "Did you mean 'image'"),
        (VECTORS, {"modality": 16}, "0 to 15"),
        (VECTORS, {"episode": 1.5}, "whole number or a string"),
        (VECTORS, {"episode": 2.0**60}, "whole number or a string"),
        (VECTORS[:2], {"episode": [[1], [2, 3]]}, "whole numbers or strings"),
        (VECTORS[:2], {"timestamp": pd.to_datetime([None, "2026-01-01"])}, "timestamp of row 0"),
        (VECTORS, {"novelty_threshold": 95}, "from -1 to 1"),
        (spoiled(np.nan), {"novelty_threshold": 0.9}, "Row 37 of vectors contains NaN"),
        (spoiled(np.nan)[35:], {}, "Row 2 of vectors contains NaN"),
        (spoiled(np.nan)[37], {}, "Row 0 of vectors contains NaN"),
        (np.zeros(24), {}, "zero vector"),
        (VECTORS[0], {"timestamp": np.nan}, "timestamp of row 0"),
        (VECTORS[0], {"importance": np.inf}, "at least 0"),
        (VECTORS[0], {"modality": 16}, "0 to 15"),
    ],
)
@pytest.mark.parametrize("capacity", [None, 9])
def test_a_bad_add_changes_nothing(device, capacity, vectors, options, message):
    index, untouched = (MemoryIndex(24, device=device, capacity=capacity) for _ in range(2))
    for each in (index, untouched):
        each.add(VECTORS[:9], timestamp=0)
    with pytest.raises(ValueError, match=message):
        index.add(vectors, **options)
    assert len(index.search(VECTORS[20], k=99)) == len(index) == 9
    for each in (index, untouched):
        assert each.add(VECTORS[9:11], timestamp=1).tolist() == [9, 10]
    np.testing.assert_array_equal(index.edges(), untouched.edges())
    assert index.search(VECTORS[9]).to_frame().equals(untouched.search(VECTORS[9]).to_frame())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": spoiled(np.nan)[37]}, "query contains NaN"),
        ({"query": np.zeros(24)}, "query is a zero vector"),
        ({"query": VECTORS}, "one vector"),
        ({"k": 0}, "k must be"),
        ({"k": 2.5}, "k must be"),
        ({"hops": -1}, "hops must be"),
        ({"decay_per_second": -1.0}, "at least 0"),
        ({"decay_per_second": "1e-3"}, "finite number"),
        ({"now": float("nan")}, "now must be"),
        ({"hop_factor": 0.0}, "hop_factor"),
        ({"modality": "video"}, "Unknown modality"),
    ],
)
def test_a_bad_search_is_refused_even_by_an_empty_index(device, options, message):
    with pytest.raises(ValueError, match=message):
        MemoryIndex(24, device=device).search(**{"query": VECTORS[0], **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be"),
        ({"capacity": 2**31}, "holds 1,073,741,824"),
        ({"screen": "no"}, "True or False"),
        ({"links": "ring"}, "must be a list"),
        ({"links": ["bridge"]}, "Did you mean 'bridges'"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MemoryIndex(24, device="cpu", **options)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([5, 0], "Memory 0 was removed or evicted"),
        ([5, 40], "Memory 40 never existed"),
        (-1, "never existed"),
        (2**34 + 5, "never existed"),
        (5.5, "whole number"),
        (np.ones(39, bool), "whole number"),
        ([[5]], "whole number"),
    ],
)
def test_bad_ids_change_nothing(ids, message):
    index = MemoryIndex(24, device="cpu", capacity=39)
    index.add(VECTORS)
    before = index.memories()
    for change in (index.remove, index.vectors, lambda ids: index.set_importance(ids, 2)):
        with pytest.raises(ValueError, match=message):
            change(ids)
    assert index.memories().equals(before)


def test_a_bad_query_of_a_batch_is_named(device):
    with pytest.raises(ValueError, match="Row 37 of queries contains NaN"):
        MemoryIndex(24, device=device).search_batch(spoiled(np.nan))


@pytest.mark.parametrize(
    ("labels", "form"),
    [
        ([2**60 + 1, 2**60 + 2, None], lambda labels: pd.Series(labels, dtype="Int64")),
        ([2**63 + 1, 2**63 + 2, -1], list),
        (["a", None, "b"], pd.Categorical),
    ],
)
def test_episode_labels_stay_distinct(labels, form):
    index = MemoryIndex(24, device="cpu")
    index.add(VECTORS[:3], episode=form(labels))
    assert index.memories(dict.fromkeys(range(3)).keys())["episode"].tolist() == labels


def test_an_unknown_option_of_a_batch_is_named():
    with pytest.raises(TypeError, match="Did you mean 'hops'"):
        MemoryIndex(24, device="cpu").search_batch(VECTORS, hop=1)
