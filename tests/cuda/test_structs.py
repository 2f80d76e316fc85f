"""`struct_type` either agrees with the compiler or refuses."""

import random
import re

import numpy as np
import pytest

from gpunb.cuda.compiler import compile_for
from gpunb.cuda.structs import struct_packer, struct_type

NUMBERS = [
    *("bool", "float", "double", "size_t", "signed char", "unsigned char", "char unsigned"),
    *("short", "short int", "unsigned short", "int", "signed", "unsigned", "unsigned int"),
    *("long", "long long", "long long int", "unsigned long long", "long unsigned long int"),
    *("u64", "Count", "Real"),
]
ALIASES = "typedef unsigned long long u64;\ntypedef u64 Count;\nusing Real = float;\n"
GAPS = [" ", "\n  ", "\t", "  // int old; }\n", " /* double\n older; */ "]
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
    fields, lines = [], []
    for _ in range(rng.randint(1, 6)):
        base = rng.choice(earlier if earlier and rng.random() < 0.2 else NUMBERS)
        declarators = []
        for _ in range(rng.choice([1, 1, 2, 3])):
            fields.append(f"f{len(fields)}")
            pointer = rng.choice([" "] * 6 + ["* ", " *", "**", " * __restrict__ "])
            lengths = rng.choice([""] * 4 + ["[1]", "[3]", " [2][ 5 ]"])
            declarators.append(pointer + fields[-1] + lengths)
        lines.append(rng.choice(["", "", "volatile "]) + base + ",".join(declarators) + ";")
    aligned = rng.choice(["", "", "__align__(32) ", "alignas(32) "])
    body = "".join(rng.choice(GAPS) + line for line in lines)
    return f"struct {aligned}{name}{rng.choice(GAPS)}{{{body}{rng.choice(GAPS)}}};\n", fields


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
    ("declaration", "named"),
    [
        *(
            (declaration, declaration)
            for declaration in (
                *("int flags : 3;", "int n = 4;", "int n[COUNT];", "int n[010];", "int n[];"),
                *("static int n;", "static int* n;", "typedef int* P;", "int& n;", "int f();"),
                *("void (*f)(int);", "alignas(16) int n;", "Pair<int> n;", "int a, b c;"),
                *("int n __attribute__((aligned(8)));", "FIELDS;", "unsigned int;"),
            )
        ),
        ("float4 n;", "float4"),
        ("char n;", "char"),
        ("long double n;", "long double"),
        ("Missing *a, b;", "Missing"),
        ("union { int a; float b; };", "union"),
        ("struct { int a; } inner;", "struct {"),
        ("__device__ int f() { return 1; }", "__device__"),
        ("\n#if WIDE\n int n;\n#endif\n", "#if"),
        ("private: int n;", "private"),
    ],
)
def test_a_declaration_that_cannot_be_read_is_named(source, declaration, named):
    path = source(f"struct Job {{\n  int first;\n  {declaration}\n  int last;\n}};")
    with pytest.raises(ValueError, match=f"struct Job of structs.cu: .*`{re.escape(named)}"):
        struct_type("Job", path)


@pytest.mark.parametrize(
    "text",
    [
        "struct Jobs { int n; };",
        "// struct Job { int n; };",
        "struct Job {};",
        "struct Job { int n; MORE };",
        "struct Job { int n; Job next; };",
        "struct Base { int n; }; struct Job : Base { int m; };",
        "struct __align__(WIDE) Job { int n; };",
        "struct Job { short n; int m; } __attribute__((packed));",
        "#pragma pack(1)\nstruct Job { short n; int m; };",
        "#if A\nstruct Job { int n; };\n#else\nstruct Job { short n; };\n#endif",
        "#if A\ntypedef int T;\n#else\ntypedef short T;\n#endif\nstruct Job { T n; };",
        "template <class T> struct Job { T n; };",
    ],
)
def test_a_definition_that_cannot_be_read_is_refused(source, text):
    with pytest.raises(ValueError, match="Cannot read struct Job"):
        struct_type("Job", source(text))


def test_a_packer_writes_what_the_type_reads(source):
    path = source(
        "struct __align__(16) Job { bool a; double b; unsigned short c; int d, e, *f; float g; };"
        "struct Many { int values[2]; };"
    )
    values = (True, 0.1, 65_535, -1, 2, 2**63, 0.5)
    packed = struct_packer("Job", path).pack(*values)
    assert np.frombuffer(packed, struct_type("Job", path)).tolist() == [values]
    with pytest.raises(ValueError, match=r"Many\.values is an array"):
        struct_packer("Many", path)
