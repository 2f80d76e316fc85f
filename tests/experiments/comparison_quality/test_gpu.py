import pytest

from gpunb.experiments.comparison_quality.gpu import BUILDS, Benchmarks, compile_build


def test_each_option_changes_the_code():
    assert len({compile_build(build, 90) for build in BUILDS}) == len(BUILDS)


@pytest.fixture(scope="module")
def bench():
    """Small, since filling its buffers is slow under racecheck."""
    return Benchmarks(600_008)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("build", BUILDS)
def test_kernels_match_numpy(bench, build):
    module = bench.load(build)
    for function in ("stream", "gather", "multiply_add", "cosine"):
        for count in (4, 252, 1028, 600_004):
            assert bench.matches_reference(module, function, count), (function, count)
