"""`struct_type` either agrees with the compiler or refuses."""

import random
import re

import numpy as np
import pytest

from gpunb.cuda.compiler import compile_for
from gpunb.cuda.structs import struct_packer, struct_type

NUMBERS = ["short", "int", "unsigned", "i64", "u64", "float", "double"]
ALIASES = "typedef unsigned long long u64;\ntypedef long long i64;\n"
GAPS = ["\n  ", "\n\n\t", "  // int old; }\n"]
# Overloading makes the compiler name each field's kind, in NumPy's letters.
KINDS = """
template <class T> __device__ constexpr char kind(T*, decltype(T(1) / 2)* = 0) {
  return T(0.5) == T(2) ? 'b' : T(0.5) != 0 ? 'f' : T(-1) < T(0) ? 'i' : 'u';
}
template <class T> __device__ constexpr char kind(T**) { return 'u'; }
__device__ constexpr char kind(...) { return 'V'; }
template <class T> struct Bare { using type = T; };
template <class T> struct Bare<volatile T> : Bare<T> {};
template <class T> struct Bare<T&> : Bare<T> {};
template <class T> struct Bare<T*> { using type = void*; };
template <class T> struct Bare<T* __restrict__> : Bare<T*> {};
#define KIND(value) kind((Bare<decltype(value)>::type*)0)
"""


def random_struct(rng, name, earlier):
    """Its source, and the names of its fields."""
    fields = [f"f{number}" for number in range(rng.randint(1, 6))]
    body = "".join(
        rng.choice(["", "", "volatile "])
        + rng.choice(earlier if earlier and rng.random() < 0.2 else NUMBERS)
        + rng.choice([" ", " ", " ", "* "])
        + f"{field}{rng.choice(['', '', '[1]', '[3]'])};{rng.choice(GAPS)}"
        for field in fields
    )
    return f"struct {name} {{\n{body}\n}};\n", fields


def claims_about(name, layout):
    yield f"sizeof({name}) == {layout.itemsize}"
    for field, (kind, offset) in layout.fields.items():
        member = f"(({name}*)0)->{field}"
        yield f"__INTADDR__(&{member}) == {offset}"
        yield f"sizeof({member}) == {kind.itemsize}"
        for depth, length in enumerate(kind.shape):
            array = member + "[0]" * depth
            yield f"sizeof({array}) / sizeof({array}[0]) == {length}"
        yield f"KIND({member}{'[0]' * kind.ndim}) == '{kind.base.kind}'"


@pytest.fixture
def source(tmp_path):
    def write(text):
        (tmp_path / "aliases.cuh").write_text(ALIASES)
        (tmp_path / "structs.cu").write_text(f'#include "aliases.cuh"\n{text}')
        return tmp_path / "structs.cu"

    return write


@pytest.mark.parametrize("seed", range(4))
def test_random_structs_have_the_compilers_offsets_sizes_and_signs(source, seed):
    rng, names = random.Random(seed), [f"S{i}" for i in range(40)]
    made = {name: random_struct(rng, name, names[: min(i, 8)]) for i, name in enumerate(names)}
    text = "".join(definition for definition, _ in made.values())
    path, claims = source(text), []
    for name, (_, fields) in made.items():
        layout = struct_type(name, path)
        assert list(layout.names) == fields
        claims += claims_about(name, layout)
    checks = "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    assert compile_for(75, source(text + KINDS + checks), ptx=True)


@pytest.mark.parametrize(
    "declaration",
    [
        *("int a, b;", "long long n;", "int a; int b;", "unsigned short n;", "unsigned int;"),
        *("int flags : 3;", "int n = 4;", "int n[COUNT];", "int n[010];", "int n[];"),
        *("static int n;", "static int* n;", "typedef int* P;", "int& n;", "int f();"),
        *("void (*f)(int);", "alignas(16) int n;", "Pair<int> n;", "FIELDS;", "/* int n; */"),
        *("float4 n;", "char n;", "union { int a; float b; };", "#if WIDE", "Aligned n;"),
    ],
)
def test_a_declaration_that_cannot_be_read_is_named(source, declaration):
    aligned = "struct __align__(8) Aligned {\n  int a;\n  int b;\n};\n"
    path = source(f"{aligned}struct Job {{\n  int first;\n  {declaration}\n  int last;\n}};")
    with pytest.raises(ValueError, match=f"`{re.escape(declaration)}` in struct Job of structs.cu"):
        struct_type("Job", path)


@pytest.mark.parametrize(
    "text",
    [
        "struct Jobs {\n int n;\n};",
        "// struct Job {\n// int n;\n// };",
        "struct Job : Base {\n int m;\n};",
        "struct __align__(WIDE) Job {\n int n;\n};",
        "struct __align__(16) Job {\n int n;\n};",
        "struct Job {\n short n;\n int m;\n} __attribute__((packed));",
        "#if A\nstruct Job {\n int n;\n};\n#else\nstruct Job {\n short n;\n};\n#endif",
    ],
)
def test_a_definition_that_cannot_be_read_is_refused(source, text):
    with pytest.raises(ValueError, match="truct Job"):
        struct_type("Job", source(text))


def test_a_packer_writes_what_the_type_reads(source):
    fields = "short a;\ndouble b;\nunsigned c;\nconst unsigned char* d;\nfloat e;\n"
    path = source(f"struct Job {{\n{fields}}};\nstruct Many {{\nint values[2];\n}};")
    values = (-1, 0.1, 2**32 - 1, 2**63, 0.5)
    packed = struct_packer("Job", path).pack(*values)
    assert np.frombuffer(packed, struct_type("Job", path)).tolist() == [values]
    with pytest.raises(ValueError, match="Many holds an array"):
        struct_packer("Many", path)
