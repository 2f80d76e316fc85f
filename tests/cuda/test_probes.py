import time

import numpy as np
import pytest

from gpunb.cuda import probes

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]


@pytest.mark.parametrize("size", [16, 16 * 511, 16 * 513, 16 * 3_000_001])
def test_reader_reads_every_word(size):
    import cupy

    reader = probes.Reader(size)
    words = np.random.default_rng(size).integers(0, 2**32, size // 4, np.uint32)
    reader.words[:] = cupy.asarray(words)
    reader()
    assert reader.checksum.item() == np.bitwise_xor.reduce(words)


def test_spin_lasts_as_long_as_asked():
    import cupy

    probes.spin(0)
    started = time.perf_counter()
    probes.spin(0.05)
    cupy.cuda.Device().synchronize()
    assert time.perf_counter() - started > 0.0499


def test_blocker_gives_up_if_never_released():
    import cupy

    blocker = probes.Blocker()
    blocker.hold(0.01)
    cupy.cuda.Device().synchronize()
    assert blocker.gave_up
