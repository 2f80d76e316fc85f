import numpy as np
import pytest

from gpunb.cuda import differences as arrays
from gpunb.cuda.differences import Bounds

BOUNDS = Bounds(rtol=0.01, atol=0.02, slack=0.001, typical=0.5)
TYPES = ["bool", "uint8", "int8", "int16", "uint32", "int64", "uint64", "float16", "float32"]
TYPES += ["float64", "complex64", "complex128"]


def pair(size, kind, other=None):
    rng = np.random.default_rng(size)
    values = rng.uniform(0, 3, size) * (1 + 1j if "complex" in kind else 1)
    return (values * rng.choice([1, 1.005, 1.5], size)).astype(kind), values.astype(other or kind)


def test_the_reference_on_values_worked_by_hand():
    wanted = np.array([1.0, -2.0, 0.0, np.inf, 10.0])
    found = arrays.on_host(np.array([1.0, -2.03, 0.5, np.inf, 11.0]), wanted, BOUNDS)
    assert found[:5] == (2, 2, 1.0, 4, np.inf)
    assert found.mean == pytest.approx((0.029 / 2.5 + 0.499 / 0.5 + 0.999 / 10.5) / 5)
    for odd in (np.nan, -np.inf, 1.0):
        assert arrays.on_host(np.array([odd]), np.array([np.inf]), BOUNDS)[:3] == (1, 0, np.inf)
    assert arrays.on_host(np.array([2**62]), np.array([2**62 + 1]), BOUNDS).wrong == 1


def test_the_reference_counts_places_across_its_chunks():
    got, wanted = np.ones((3, 2**18)), np.ones((3, 2**18))
    got[1, 5], got[2, 7] = 2, 9
    assert arrays.on_host(got, wanted, BOUNDS)[:4] == (2, 2**18 + 5, 8, 2**19 + 7)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("kind", TYPES)
def test_the_kernel_agrees_with_numpy(kind):
    import cupy

    for size, other in [(0, None), (1, None), (257, "complex128"), (1_000_003, None)]:
        got, wanted = pair(size, kind, other)
        for spoilt in (False, True) if size and got.dtype.kind in "fc" else (False,):
            got[-1:] = np.nan if spoilt else got[-1:]
            on_card = cupy.asarray(got), cupy.asarray(wanted)
            expected = arrays.on_host(got, wanted, BOUNDS)
            assert arrays.differences(*on_card, BOUNDS) == pytest.approx(expected, rel=1e-9)
            sizes = arrays.sizes_sampled(on_card[0])
            np.testing.assert_allclose(sizes, arrays.sizes_sampled(got), rtol=1e-12)


def test_identical_means_bit_for_bit(device):
    xp = arrays.resolve_device(device).xp
    x = xp.asarray(np.array([[np.nan, 0.0, 1.0]] * 2, np.float32))
    assert arrays.are_identical(x.T, arrays.copy_of(x.T))
    assert not arrays.are_identical(x[:, 1], -x[:, 1])


@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fn"])
def test_types_that_only_pytorch_has(device, kind):
    torch = pytest.importorskip("torch")
    where = "cuda" if device == "gpu" else "cpu"
    got, wanted = (torch.tensor(x).to(getattr(torch, kind)) for x in pair(1001, "float32"))
    expected = arrays.on_host(got.float().numpy(), wanted.float().numpy(), BOUNDS)
    assert arrays.differences(got.to(where), wanted.to(where), BOUNDS) == pytest.approx(expected)
    assert expected.wrong > 100
