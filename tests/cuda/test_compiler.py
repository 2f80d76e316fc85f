from pathlib import Path

import pytest

import gpunb
from gpunb.cuda.compiler import compile_for

PACKAGE = Path(gpunb.__file__).parent
SEARCH = PACKAGE / "experiments/retrieval/gpu/search.cu"
ELF = b"\x7fELF"


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 120])
@pytest.mark.parametrize("source", sorted(PACKAGE.rglob("*.cu")), ids=lambda path: path.name)
def test_every_kernel_compiles(source, architecture):
    assert compile_for(architecture, source).startswith(ELF)


@pytest.mark.parametrize("quads", [1, 240, 241, 5001])
def test_search_fits_the_smallest_card_at_any_dimension(quads):
    assert compile_for(75, SEARCH, QUADS=quads).startswith(ELF)


def test_an_error_shows_the_compilers_log(tmp_path):
    (tmp_path / "part.cuh").write_text("__global__ void broken() { undeclared(); }\n")
    (tmp_path / "whole.cu").write_text('#include "part.cuh"\n')
    with pytest.raises(RuntimeError, match="undeclared"):
        compile_for(90, tmp_path / "whole.cu")
