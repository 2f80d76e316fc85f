import pytest

from gpunb.experiments.scheduling import kernel_of, learn_gpu, trace, will_overlap
from gpunb.experiments.scheduling.overlap import overlap_share

KIB = 2**10


def kernel(blocks=132, threads=256, **more):
    return {"blocks": blocks, "threads": threads, "duration": 0.01} | more


def test_kernels_that_fit_need_no_change():
    found = will_overlap([kernel(), kernel(duration=0.002)], "H100")
    assert (found.overlaps, found.share, found.seconds) == (True, 1, 0.01)
    assert not found.waits and found.to_frame()["change"].tolist() == ["none"]


@pytest.mark.parametrize(
    ("kernels", "wait", "change"),
    [
        ([kernel(stream=0), kernel(stream=0)], "before it in its stream", "a stream of its own"),
        ([kernel(), kernel(local=4 * KIB)], "pool of local memory", "once beforehand"),
        ([kernel(), kernel(shared=40 * KIB)], "keeps its split", "a carve-out of 100%"),
        ([kernel(), kernel(shared=40 * KIB)], "keeps its split", "launch K1 first"),
        ([kernel(registers=168), kernel(registers=96)], "registers that K0", "K0 to 160 registers"),
        (
            [kernel(shared=110 * KIB), kernel(shared=120 * KIB)],
            "shared memory",
            "K0 to 108,544 bytes",
        ),
        ([kernel(5280), kernel(duration=0.05)], "from block 1,056 on", "K0 in 924 blocks"),
        ([kernel(5280), kernel(1, duration=0.02)], "K1 waits for warp", "K1 a priority of -5"),
        ([kernel(264, 512, registers=128), kernel(132, 512)], "registers", "K0 to 96 registers"),
        ([kernel(5280)] * 3, "warp slots", "352 blocks, 352 blocks, 352 blocks"),
        (
            [kernel(stream=0), kernel(stream=0, shared=40 * KIB)],
            "in its stream",
            "of its own and launch K1 first",
        ),
    ],
)
def test_it_says_why_not_and_finds_the_smallest_change(kernels, wait, change):
    found = will_overlap(kernels, "H100")
    assert not found.overlaps and wait in " ".join(found.waits)
    assert change in repr(found) and (found.changes["share"] >= 0.5).all()


def test_fewer_blocks_do_the_same_work():
    found = will_overlap([kernel(5280), kernel(5280)], "H100")
    assert found.seconds == pytest.approx(0.1) and (found.changes["seconds"] > 0.0999).all()


def test_names_stay_text_and_sizes_have_limits():
    found = will_overlap([kernel(stream=0, name="<b>{0}"), kernel(stream=0)], "H100")
    assert "&lt;b&gt;{0}" in found._repr_html_()
    for kernels in ([kernel()], [kernel()] * 9, [kernel(30_000)] * 2):
        with pytest.raises(ValueError, match="2 to 8 kernels with up to 50,000 blocks"):
            will_overlap(kernels, "H100")
    with pytest.raises(ValueError, match=r"takes a cupy\.RawKernel"):
        kernel_of(print, blocks=1, threads=1, duration=1)


@pytest.mark.gpu
def test_a_compiled_kernel_gives_its_needs():
    import cupy

    source = """extern "C" __global__ void turn(float* x) {
      __shared__ float held[999];
      held[threadIdx.x] = x[threadIdx.x];
      __syncthreads();
      x[threadIdx.x] = held[998 - threadIdx.x];
    }"""
    compiled = cupy.RawKernel(source, "turn")
    launch = {"blocks": (4, 3), "threads": (16, 16), "duration": 1, "shared": 4, "stream": 2}
    found = kernel_of(compiled, **launch)
    assert (found["blocks"], found["threads"], found["shared"]) == ((4, 3), (16, 16), 4000)
    assert found["registers"] == compiled.num_regs and "carveout" not in found
    compiled.preferred_shared_memory_carveout = 50
    assert kernel_of(compiled, **launch)["carveout"] == 50


@pytest.mark.gpu
def test_the_advice_holds_on_the_card():
    gpu = learn_gpu()
    kernels = [kernel(gpu.sms), kernel(8, shared=40_000)]
    advice = repr(will_overlap(kernels, gpu))
    assert "launch K1 first" in advice and "a carve-out of 100%" in advice
    changed = kernels[::-1], [each | {"carveout": 100} for each in kernels]
    assert overlap_share(trace(kernels)) < 0.1 < 0.9 < min(map(overlap_share, map(trace, changed)))
