"""The host packs bytes that the kernels read, so the compiler is asked whether the two agree."""

from pathlib import Path

import pytest

from gpunb.cuda.compiler import compile_for, source_text
from gpunb.experiments.retrieval import layout

SEARCH = Path(layout.__file__).parent / "gpu/search.cu"
SAME_NAME = ("THREADS", "ROW_BITS", "NO_PARENT", "IDS", "SCORES", "KEYS", "HOPS", "PARENTS")
HEADER = ("STAMP", "MATCHES", "RELATED", "NANOSECONDS")
ON_THE_HOST = {name: getattr(layout, name) for name in SAME_NAME + HEADER} | {
    "COLUMNS": len(layout.COLUMNS),
    "MOST_MERGED_PAGES * CAPACITY": layout.MOST_SORTED_NEIGHBOURS,
    "sizeof(Item)": layout.ITEM_BYTES,
    "sizeof(Rounding)": layout.ROUNDING_BYTES,
    "sizeof(Visit)": layout.SCRATCH_BYTES[-1],
    "sizeof(Row)": layout.ROW.itemsize,
    "sizeof(Request)": layout.REQUEST.size,
    "sizeof(Memory)": layout.STORE_PART.size + layout.SEARCH_PART.size,
}


def compile_asserting(folder, values, dim):
    lines = [f'static_assert({name} == {value}, "{name}");' for name, value in values.items()]
    (folder / "asserting.cu").write_text("\n".join([source_text(SEARCH), *lines]))
    compile_for(75, folder / "asserting.cu", ptx=True, QUADS=layout.width_of(dim) // 4)


@pytest.mark.parametrize("dim", [layout.LONGEST_ARGUMENT_QUERY, layout.LONGEST_ARGUMENT_QUERY + 1])
def test_the_host_and_the_kernels_agree(tmp_path, dim):
    by_dimension = {
        "WIDTH": layout.width_of(dim),
        "CODE_WIDTH": layout.code_width_of(dim),
        "QUERY_IS_ARGUMENT": int(dim <= layout.LONGEST_ARGUMENT_QUERY),
    }
    compile_asserting(tmp_path, ON_THE_HOST | by_dimension, dim)


def test_a_disagreement_is_named(tmp_path):
    with pytest.raises(RuntimeError, match=r'assertion failed with "sizeof\(Row\)"'):
        compile_asserting(tmp_path, {"sizeof(Row)": layout.ROW.itemsize + 16}, 768)
