import re
import subprocess
from pathlib import Path

import pytest

import gpunb
from gpunb.cuda.compiler import compile_for
from gpunb.experiments.interference.kernels.disassembly import find_disassembler

PACKAGE = Path(gpunb.__file__).parent
SEARCH = PACKAGE / "experiments/retrieval/gpu/search.cu"
ELF = b"\x7fELF"


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 120])
@pytest.mark.parametrize("source", sorted(PACKAGE.rglob("*.cu")), ids=lambda path: path.name)
def test_every_kernel_compiles(source, architecture):
    assert compile_for(architecture, source).startswith(ELF)


@pytest.mark.parametrize(
    ("name", "quads"),
    [("search.cu", quads) for quads in (1, 240, 241, 5001)]
    + [(name, quads) for name in ("screen.cu", "batch.cu") for quads in (16, 240, 768)],
)
def test_search_fits_the_smallest_card_at_any_dimension(name, quads):
    """The compiler refuses more static shared memory than a block may have."""
    assert compile_for(75, SEARCH.with_name(name), QUADS=quads).startswith(ELF)


@pytest.mark.parametrize("architecture", [75, 89])
@pytest.mark.parametrize("source", sorted(PACKAGE.rglob("*.cu")), ids=lambda path: path.name)
def test_every_block_fits_the_register_file(source, architecture, tmp_path):
    """A kernel without launch bounds runs in blocks of 512 threads at most."""
    (tmp_path / "code").write_bytes(compile_for(architecture, source))
    listing = subprocess.check_output([find_disassembler(), tmp_path / "code"], text=True)
    registers = re.findall(r"EIATTR_REGCOUNT.*?index@\((\w+)\).*?\.word\s+(0x\w+)", listing, re.S)
    ptx = compile_for(architecture, source, ptx=True).decode()
    heads = dict(re.findall(r"\.entry (\w+)([^{]*)", ptx))
    assert heads
    for name, head in heads.items():
        bound = re.search(r"\.maxntid (\d+)", head)
        assert int(dict(registers)[name], 16) * int(bound[1] if bound else 512) <= 65_536, name


def test_an_error_shows_the_compilers_log(tmp_path):
    (tmp_path / "part.cuh").write_text("__global__ void broken() { undeclared(); }\n")
    (tmp_path / "whole.cu").write_text('#include "part.cuh"\n')
    with pytest.raises(RuntimeError, match="undeclared"):
        compile_for(90, tmp_path / "whole.cu")
