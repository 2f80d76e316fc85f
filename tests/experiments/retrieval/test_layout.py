"""The host packs bytes that the kernels read, so the compiler is asked whether the two agree."""

import numpy as np
import pytest

from gpunb.cuda.compiler import compile_for, source_text
from gpunb.cuda.structs import struct_type
from gpunb.experiments.retrieval import layout
from gpunb.experiments.retrieval.search import LOG_OWN_FACTOR, Request, pack_request

SEARCH = layout.KERNELS / "search.cu"
SAME_NAME = (
    "THREADS",
    "ROW_BITS",
    "NO_PARENT",
    "LISTED",
    "IDS",
    "SCORES",
    "KEYS",
    "HOPS",
    "PARENTS",
)
HEADER = ("STAMP", "MATCHES", "RELATED", "NANOSECONDS", "SURVIVORS")
ON_THE_HOST = {name: getattr(layout, name) for name in SAME_NAME + HEADER} | {
    "COLUMNS": len(layout.COLUMNS),
    "MOST_MERGED_PAGES * CAPACITY": layout.MOST_SORTED_NEIGHBOURS,
    "sizeof(Item)": layout.ITEM_BYTES,
    "sizeof(Rounding)": layout.ROUNDING_BYTES,
    "sizeof(Visit)": layout.SCRATCH_BYTES[-1],
    "sizeof(Row)": layout.ROW.itemsize,
    "sizeof(Request)": layout.REQUEST.size,
    "sizeof(Memory)": layout.STORE_PART.size + layout.SEARCH_PART.size,
    "__INTADDR__(&((Memory*)0)->query)": layout.STORE_PART.size,
}
C_TYPES = {"<f8": "double", "<f4": "float", "<i8": "i64", "<u8": "u64", "<i4": "int"}
SAME = """
template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;
"""


def compile_asserting(folder, values, dim):
    lines = [f'static_assert({name} == {value}, "{name}");' for name, value in values.items()]
    (folder / "asserting.cu").write_text("\n".join([source_text(SEARCH), SAME, *lines]))
    compile_for(75, folder / "asserting.cu", ptx=True, QUADS=layout.width_of(dim) // 4)


@pytest.mark.parametrize("dim", [layout.LONGEST_ARGUMENT_QUERY, layout.LONGEST_ARGUMENT_QUERY + 1])
def test_the_host_and_the_kernels_agree(tmp_path, dim):
    by_dimension = {
        "WIDTH": layout.width_of(dim),
        "CODE_WIDTH": layout.code_width_of(dim),
        "sizeof(Tile)": layout.tile_bytes_of(dim),
        "QUERY_IS_ARGUMENT": int(dim <= layout.LONGEST_ARGUMENT_QUERY),
    }
    compile_asserting(tmp_path, ON_THE_HOST | by_dimension, dim)


def test_every_field_has_the_compilers_offset_and_type(tmp_path):
    claims = {}
    for name in ("Request", "Row"):
        for field, (kind, offset) in struct_type(name, SEARCH).fields.items():
            claims[f"__INTADDR__(&(({name}*)0)->{field})"] = offset
            in_c = "const int*" if field == "listed" else C_TYPES[kind.str]
            claims[f"SAME<decltype({name}::{field}), {in_c}>"] = 1
    compile_asserting(tmp_path, claims, 768)


@pytest.mark.parametrize("flag", ["weighs_importance", "keep_keys", "exceeds_l2"])
def test_each_value_of_a_request_reaches_the_field_of_its_name(flag):
    """The host packs by position, for speed. No two values here are alike."""
    values = {
        "now": 0.1,
        "decay": 0.2,
        "log_common_weight": 0.3,
        "log_hop_factor": 0.4,
        "inverse_norm": 0.5,
        "since": 0.6,
        "until": 0.7,
        "first_member": 2**40,
        "modality_mask": 6,
        "episode": -1,
        "weighs_importance": flag == "weighs_importance",
    }
    request = Request(query=None, k=20, hops=9 * (flag == "keep_keys"), size=70, **values)
    buffer = bytearray(layout.REQUEST.size)
    pack_request(
        buffer, request, offset=3, hops=4, exceeds_l2=flag == "exceeds_l2", stamp=5, listed=8
    )
    (packed,) = np.frombuffer(buffer, struct_type("Request", SEARCH))
    values |= {"log_own_factor": LOG_OWN_FACTOR, "count": 70, "k": 20 - 3, "offset": 3, "hops": 4}
    values |= {"listed": 8}
    values |= {"stamp": 5, "keep_keys": flag == "keep_keys", "exceeds_l2": flag == "exceeds_l2"}
    assert dict(zip(packed.dtype.names, packed.tolist(), strict=True)) == values


def test_a_disagreement_is_named(tmp_path):
    with pytest.raises(RuntimeError, match=r'assertion failed with "sizeof\(Row\)"'):
        compile_asserting(tmp_path, {"sizeof(Row)": layout.ROW.itemsize + 16}, 768)
