"""The kernels against NumPy, and the limits that only a GPU has."""

import numpy as np
import pytest

from gpunb.device.memory import count_gpu_allocations
from gpunb.experiments.retrieval import MemoryIndex

pytestmark = pytest.mark.gpu


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("count", "dim", "k", "hops"),
    [(1, 5, 1, 1), (33, 5, 40, 1), (4225, 768, 10, 2), (2049, 961, 1025, 1), (280_001, 61, 33, 3)],
)
def test_kernels_match_numpy(count, dim, k, hops):
    rng = np.random.default_rng(0)
    # Four entries of ±1 make every cosine exact in float32, so the engines must agree on every id.
    vectors = np.zeros((count + 1, dim), np.float32)
    vectors[:, :3] = rng.choice([-1, 1], (count + 1, 3))
    vectors[np.arange(count + 1), rng.integers(3, dim, count + 1)] = 1
    facts = {"timestamp": rng.uniform(0, 100, count), "modality": rng.integers(0, 3, count)}
    options = {"k": k, "hops": hops, "now": 100, "decay_per_second": 0.01, "modality": [0, 1]}
    cpu, gpu = MemoryIndex(dim, device="cpu"), MemoryIndex(dim, device="gpu")
    for index in (cpu, gpu):
        index.add(vectors[1:], **facts)
    expected = cpu.search(vectors[0], **options).merged(limit=count).to_frame()
    for hits in (gpu.search(vectors[0], **options), gpu.search_in_stages(vectors[0], **options)[0]):
        found = hits.merged(limit=count).to_frame()
        assert found.drop(columns="score").equals(expected.drop(columns="score"))
        np.testing.assert_allclose(found["score"], expected["score"], rtol=1e-12)


@pytest.mark.parametrize(
    "neighbours", [2048, pytest.param(2049, marks=pytest.mark.sanitize), 9001, 32_768, 32_769]
)
def test_neighbours_come_in_order_however_many_there_are(neighbours):
    vectors = np.random.default_rng(0).standard_normal((neighbours + 3, 8), np.float32)
    index = MemoryIndex(8, device="gpu")
    index.add(vectors, timestamp=0.0)
    hits = index.search(vectors[0], k=3, hops=len(vectors), hop_factor=0.9)
    related = hits.related
    assert sorted([*hits.ids, *related.ids]) == list(range(len(vectors)))
    assert len(set(related.scores)) < neighbours  # Ties are what a merge can get wrong.
    assert (np.lexsort((related.ids, -related.scores)) == np.arange(neighbours)).all()


@pytest.mark.parametrize("dim", [768, 961])
def test_queries_and_single_changes_allocate_nothing(dim):
    vectors = np.random.default_rng(0).standard_normal((10_000, dim), np.float32)
    index = MemoryIndex(dim, device="gpu", capacity=10_000)
    assert count_gpu_allocations(lambda: index.add(vectors)) > 0

    def searches():
        for k, hops in ((10, 0), (10, 2), (3000, 4)):
            index.search(vectors[k], k=k, hops=hops)

    assert count_gpu_allocations(searches) == 0
    assert count_gpu_allocations(lambda: index.remove(index.add(vectors[0], episode=1))) == 0


def test_cupy_input():
    import cupy

    vectors = np.random.default_rng(0).standard_normal((50, 48))
    index = MemoryIndex(24, device="gpu")
    on_gpu = cupy.asfortranarray(cupy.asarray(vectors, np.float16))[:, ::2]
    index.add(on_gpu, timestamp=cupy.arange(50), modality=cupy.ones(50, int))
    assert index.search(on_gpu[17], modality="audio").ids[0] == 17
    on_cpu = MemoryIndex(24, device="cpu")
    on_cpu.add(on_gpu)
    assert on_cpu.search(on_gpu[17]).ids[0] == 17


def test_running_out_of_memory_loses_nothing():
    import cupy

    index = MemoryIndex(768, device="gpu")
    index.add(np.eye(768)[:5])
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    previous = pool.get_limit()
    pool.set_limit(size=pool.total_bytes() + 2**24)
    try:
        with pytest.raises(ValueError, match="do not fit"):
            index.add(np.ones((50_000, 768), np.float32))
    finally:
        pool.set_limit(size=previous)
    assert index.search(np.eye(768)[3]).ids.tolist() == [3, 0, 1, 2, 4]


def test_more_than_two_billion_values():
    import cupy

    dim, count = 4099, 540_000
    assert dim * count > 2**31
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.runtime.memGetInfo()[0] < 7 * dim * count:
        pytest.skip("needs 15 GB of free GPU memory")
    rng = np.random.default_rng(0)
    vectors = cupy.ones((count, dim), np.float16)
    rows = [0, 2**31 // dim - 1, 2**31 // dim, 2**31 // dim + 1, count - 1]
    needles = rng.standard_normal((len(rows), dim)).astype(np.float16)
    vectors[rows] = cupy.asarray(needles)
    index = MemoryIndex(dim, device="gpu")
    index.add(vectors)
    for row, needle in zip(rows, needles, strict=True):
        for hits in (index.search(needle, k=1), index.search_in_stages(needle, k=1)[0]):
            assert (hits.ids[0], hits.scores[0]) == (row, pytest.approx(1, abs=1e-6))
    np.testing.assert_allclose(np.corrcoef(index.vectors(rows[-1])[0], needles[-1]), 1, atol=1e-6)
    del index, vectors
    cupy.get_default_memory_pool().free_all_blocks()
