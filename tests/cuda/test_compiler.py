import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpunb
from gpunb.cuda.compiler import SM75_VARIABLE, compile_for, load_module, source_text
from gpunb.experiments.interference.gpu.disassembly import find_disassembler

PACKAGE = Path(gpunb.__file__).parent
SEARCH = PACKAGE / "experiments/retrieval/gpu/search.cu"
ELF = b"\x7fELF"
REGISTERS = re.compile(r"EIATTR_REGCOUNT.*?index@\((\w+)\).*?\.word\s+(0x\w+)", re.S)
BOUND = re.compile(r"EIATTR_MAX_THREADS.*?\.word\s+(0x\w+)", re.S)


def label(path):
    return f"{path.relative_to(PACKAGE).parts[-3:][0]}-{path.name}"


@pytest.mark.parametrize(
    "architecture",
    [75, 90, *(pytest.param(each, marks=pytest.mark.thorough) for each in (80, 89, 120))],
)
@pytest.mark.parametrize("source", sorted(PACKAGE.rglob("*.cu")), ids=label)
def test_every_kernel_compiles_and_fits_the_register_file(source, architecture, tmp_path):
    (tmp_path / "code").write_bytes(code := compile_for(architecture, source))
    assert code.startswith(ELF)
    if architecture not in (75, 89):  # Disassembling is slow.
        return
    listing = subprocess.check_output([find_disassembler(), tmp_path / "code"], text=True)
    registers = dict(REGISTERS.findall(listing))
    kernels = dict(re.findall(r"\.section\s+\.nv\.info\.(\w+)(.*?)(?=\.section\s)", listing, re.S))
    assert kernels
    for name, attributes in kernels.items():
        # A kernel without launch bounds runs in blocks of 512 threads at most.
        threads = int(bound[1], 16) if (bound := BOUND.search(attributes)) else 512
        assert int(registers[name], 16) * threads <= 65_536, name


@pytest.mark.parametrize("header", sorted(PACKAGE.rglob("*.cuh")), ids=label)
def test_every_header_includes_what_it_uses(header):
    assert "#pragma once" in header.read_text()
    assert b".target sm_75" in compile_for(75, header, ptx=True)


def test_a_header_is_written_in_once(tmp_path):
    (tmp_path / "type.cuh").write_text("#pragma once\nstruct Pair { int a; };\n")
    (tmp_path / "use.cuh").write_text('#pragma once\n#include "type.cuh"\n')
    (tmp_path / "all.cu").write_text('#include "use.cuh"\n#include "./type.cuh"\n')
    assert source_text(tmp_path / "all.cu").split() == ["struct", "Pair", "{", "int", "a;", "};"]


@pytest.mark.parametrize(
    ("name", "quads"),
    [("search.cu", quads) for quads in (1, 236, 237, 5001)]
    + [(name, quads) for name in ("screen.cu", "batch.cu") for quads in (16, 236, 768)]
    + [("file_rows.cu", quads) for quads in (1, 768, 5001)],
)
def test_search_fits_the_smallest_card_at_any_dimension(name, quads):
    """The compiler refuses more static shared memory than a block may have."""
    assert compile_for(75, SEARCH.with_name(name), QUADS=quads).startswith(ELF)


def test_an_error_shows_the_compilers_log(tmp_path):
    (tmp_path / "part.cuh").write_text("__global__ void broken() { undeclared(); }\n")
    (tmp_path / "whole.cu").write_text('#include "part.cuh"\n')
    with pytest.raises(RuntimeError, match="undeclared"):
        compile_for(90, tmp_path / "whole.cu")


@pytest.fixture
def source(tmp_path):
    """Two kernels, of which the first writes the architecture that it was built for."""
    (tmp_path / "built.cu").write_text(
        'extern "C" __global__ void built_for(int* out) { *out = __CUDA_ARCH__ + PLUS; }\n'
        'extern "C" __global__ void empty() {}\n'
    )
    return tmp_path / "built.cu"


def test_the_sm75_switch_hands_cupy_the_ptx_for_turing(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(RawModule=dict))
    monkeypatch.delenv(SM75_VARIABLE, raising=False)
    assert set(load_module(source, PLUS=0)) == {"code", "options"}
    monkeypatch.setenv(SM75_VARIABLE, "1")
    ptx = Path(load_module(source, "--maxrregcount=41", PLUS=3)["path"]).read_text()
    assert ".target sm_75" in ptx and re.search(r"\b753;", ptx) and "\0" not in ptx
    assert ptx.count(")\n.maxnreg 41\n") == ptx.count(".entry") == 2


@pytest.mark.gpu
def test_the_card_runs_the_build_that_was_asked_for(source, request):
    card = gpunb.device.resolve_device("gpu")
    out = card.xp.zeros(1, "int32")
    load_module(source, PLUS=0).get_function("built_for")((1,), (1,), (out,))
    if request.config.getoption("--sm75"):
        assert out.item() == 750
    else:  # An NVRTC that is older than the card builds for the newest that it knows.
        major, minor = card.capability
        assert 750 <= out.item() <= 100 * major + 10 * minor
