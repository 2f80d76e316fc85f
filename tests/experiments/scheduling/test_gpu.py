import dataclasses
import itertools
import os
import re

import numpy as np
import pytest

from gpunb.cuda.compiler import compile_for
from gpunb.errors import DeviceError
from gpunb.experiments.scheduling import learn_gpu, simulate, trace
from gpunb.experiments.scheduling.gpu import launcher
from gpunb.experiments.scheduling.gpu.launcher import LAUNCH_GAP
from gpunb.experiments.scheduling.gpu.tracing import in_fresh_process
from gpunb.experiments.scheduling.gpu_spec import H100, PRESETS
from gpunb.experiments.scheduling.study.questions import QUESTIONS


def kernel(blocks=1, threads=32, **more):
    return {"blocks": blocks, "threads": threads, "duration": 0.005} | more


def registers_in(cubin):
    """From the ELF attribute EIATTR_REGCOUNT, which holds a symbol and the count."""
    return re.search(rb"\x04\x2f\x08\x00....(.)\x00\x00\x00", cubin, re.DOTALL)[1][0]


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 120])
def test_a_probe_compiles_to_the_registers_that_were_asked(architecture):
    for registers in (24, 41, 128, 255):
        flags, defines = launcher.build_of(registers, 100, launcher.OWN_REGISTERS[0])
        assert (
            registers_in(compile_for(architecture, launcher.SOURCE, flags=flags, **defines))
            == registers
        )


@pytest.mark.parametrize("name", ["RTX2080TI", "H100"])
def test_learning_recovers_the_card_that_the_simulator_plays(pretend, name):
    played = dataclasses.replace(PRESETS[name], channels=4, most_kernels=100)
    learned = learn_gpu(device=pretend(played))
    assert (learned.release_spread or 0) == pytest.approx(played.release_spread or 0, rel=0.2)
    assert vars(learned) == vars(played) | {"release_spread": learned.release_spread}


def delay_second_kernels(monkeypatch, is_late, *, host_notices):
    launch, numbers = launcher.launch, itertools.count()

    def delayed(kernels, cluster=1):
        found = launch(kernels, cluster)
        if len(kernels) == 2 and kernels[0].carveout == 0 and is_late(next(numbers)):
            found.stamps["start"][kernels[0].blocks :] += 10**6
            found.returned[1] += 1e-3 * host_notices
        return found

    monkeypatch.setattr(launcher, "launch", delayed)


@pytest.mark.parametrize("name", ["RTX2080TI", "H100"])
def test_learning_outlasts_delays_that_the_host_does_not_notice(pretend, monkeypatch, name):
    played = PRESETS[name]
    card = pretend(played)
    delay_second_kernels(monkeypatch, lambda number: number % 17 == 0, host_notices=False)
    learned = learn_gpu(device=card)
    assert (learned.carveout_per_tpc, learned.tpcs) == (played.carveout_per_tpc, played.tpcs)


def test_learning_gives_up_on_a_host_that_always_stalls(pretend, monkeypatch):
    card = pretend(H100)
    delay_second_kernels(monkeypatch, lambda number: True, host_notices=True)
    with pytest.raises(DeviceError, match="the host stalls"):
        learn_gpu(device=card)


def test_a_trace_starts_where_the_simulator_does_whatever_ran_before(pretend):
    card = pretend(H100)
    for blocks in (13, 1, 40, 140, 140):
        kernels = [kernel(blocks), kernel(30)]
        traced = trace(kernels, device=card)
        assert traced["sm"].equals(simulate(kernels, H100, launch_gap=LAUNCH_GAP)["sm"])


@pytest.mark.parametrize(
    ("kernels", "cause"),
    [
        ([kernel(duration=5)], "lasts 5.00 s, and trace takes up to 2 s"),
        ([kernel(duration=2, stream=0)] * 6, "would take 12.0 s, and trace takes up to 10 s"),
        ([kernel(local=2**17)], "comes to 33.0 GiB, and 8.0 GiB is free"),
        ([kernel(threads=2048)], "a block may have 1,024 threads"),
    ],
)
def test_what_would_hold_the_card_is_refused(pretend, kernels, cause):
    with pytest.raises(ValueError, match=cause):
        trace(kernels, device=pretend(H100))


def test_long_blocks_that_overlap_are_taken_and_short_ones_warned_of(pretend):
    assert trace([kernel(duration=2)] * 6, device=pretend(H100))["end"].max() < 2.1
    with pytest.warns(UserWarning, match="their gaps may decide the outcome"):
        trace([kernel(duration=1e-5)] * 2, device=pretend(H100))


def test_they_need_a_gpu():
    for attempt in (lambda: trace([kernel()], device="cpu"), lambda: learn_gpu(device="cpu")):
        with pytest.raises(ValueError, match="needs a GPU"):
            attempt()


def test_a_fresh_process_gives_its_result_or_its_error():
    assert in_fresh_process(os.getppid) == os.getpid()
    with pytest.raises(RuntimeError, match=r"status 1\. ValueError: invalid literal"):
        in_fresh_process(int, "one")


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("blocks", "threads", "registers", "local"),
    [(1, 1, 24, 0), (7, 33, 41, 100), (301, 95, 255, 0)],
)
def test_every_block_is_stamped_and_lasts_its_own_time(blocks, threads, registers, local):
    durations = np.random.default_rng(0).uniform(1e-4, 2e-3, blocks)
    given = kernel(blocks, threads, registers=registers, local=local, duration=durations, shared=99)
    found = trace([given])
    assert found["block"].tolist() == list(range(blocks)) and found["sm"].between(0, 1023).all()
    assert (found["end"] - found["start"] >= durations - 1e-9).all()
    assert set(found["registers"]) == {registers}
    assert found["local"].between(local, local + 16 * bool(local)).all()


@pytest.fixture(scope="module")
def learned():
    return learn_gpu()


@pytest.mark.gpu
def test_a_card_is_learned_whole_and_alike_each_time(learned):
    assert sorted(sum(learned.tpcs, ())) == sorted(learned.order)
    assert not learned.gpcs or sorted(sum(learned.gpcs + learned.lone, ())) == sorted(learned.order)
    again = learn_gpu()
    assert vars(again) == vars(learned) | {"release_spread": again.release_spread}


@pytest.mark.gpu
@pytest.mark.parametrize("number", QUESTIONS)
def test_the_card_answers_as_the_simulator_does(learned, number):
    question = QUESTIONS[number]
    kernels = question.scenario(learned, 0.01)
    assert question.read(trace(kernels), learned) == question.read(
        simulate(kernels, learned), learned
    )
