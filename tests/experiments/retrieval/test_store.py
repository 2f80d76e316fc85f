import gc
import tracemalloc

import numpy as np
import pytest

from gpunb.device.memory import held_gpu_memory
from gpunb.experiments.retrieval import MemoryIndex, store


@pytest.fixture
def held_bytes(device):
    tracemalloc.start()

    def count():
        gc.collect()
        return held_gpu_memory(0) if device == "gpu" else tracemalloc.get_traced_memory()[0]

    yield count
    tracemalloc.stop()


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("dim", "screen"), [(24, True), (768, True), (768, False)])
def test_the_estimate_is_within_a_tenth(device, held_bytes, dim, screen, fixed):
    count = 20_000
    vectors = np.random.default_rng(0).standard_normal((count, dim), np.float32)
    before = held_bytes()
    index = MemoryIndex(dim, device=device, screen=screen, capacity=count if fixed else None)
    index.add(vectors, modality=np.arange(count) % 3, episode=np.arange(count) // 100)
    index.search(vectors[0], hops=2)
    estimate = MemoryIndex.estimate_memory(count, dim, device=device, screen=screen)
    assert estimate.total == pytest.approx(held_bytes() - before, rel=0.1)


def test_what_cannot_fit_is_refused_before_it_is_read(device):
    with pytest.raises(ValueError, match=r"do not fit on .* needed, .* free"):
        MemoryIndex(768, device=device, capacity=10**9)


def test_growth_settles_for_less_room_when_memory_is_short(monkeypatch):
    index = MemoryIndex(24, device="cpu")
    index.add(np.ones((3200, 24)))
    free = MemoryIndex.estimate_memory(3500, 24, device="cpu").total
    monkeypatch.setattr(store, "free_bytes", lambda _: free)
    index.add(np.ones((300, 24)))
    with pytest.raises(ValueError, match=r"3,501 vectors .* do not fit .* set a capacity"):
        index.add(np.ones(24))
    assert len(index.search(np.ones(24), k=9999)) == 3500
