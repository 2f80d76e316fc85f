import dataclasses
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.experiments.scheduling import Gpu, simulate
from gpunb.experiments.scheduling.gpu_spec import H100, PRESETS
from gpunb.experiments.scheduling.simulator import reasons
from gpunb.experiments.scheduling.study import random_scenarios
from gpunb.experiments.scheduling.study.questions import QUESTIONS

KIB = 2**10
TPCS = ((0, 1), (2, 3), (4, 5))
# Each card's rules on six SMs, so that few blocks fill it.
SMALL = [
    dataclasses.replace(
        gpu,
        order=(4, 5, 0, 2, 1, 3),
        tpcs=TPCS,
        gpcs=TPCS[:2],
        lone=((4,), (5,)),
        most_kernels=4,
        channels=gpu.channels and 2,
    )
    for gpu in PRESETS.values()
]


def kernel(blocks=1, threads=32, **more):
    return {"blocks": blocks, "threads": threads, "duration": 1} | more


def starts(*kernels, gpu="H100", **options):
    return simulate(kernels, gpu, **options).groupby("kernel")["start"].min().tolist()


@st.composite
def scenarios(draw):
    gpu, kernels = draw(st.sampled_from(SMALL)), []
    for _ in range(draw(st.integers(1, 7))):
        blocks, registers = draw(st.integers(1, 120)), draw(st.integers(1, 255))
        most_warps = min(32, 16384 // (256 * -(-registers // 8)) * 4)
        durations = np.random.default_rng(blocks).integers(1, 4, blocks) / 10
        options = {
            "threads": st.integers(1, 32 * most_warps),
            "shared": st.just(0) | st.integers(0, 9000) | st.integers(0, gpu.shared_per_block),
            "duration": st.sampled_from([0.1, 0.2, 0.3, durations]),
            "stream": st.integers(0, 4),
            "priority": st.sampled_from([0, 0, -1, -5]),
            "local": st.sampled_from([0, 0, 0, 2000, 4000]),
            "carveout": st.none() | st.integers(0, 100),
        }
        kernels.append(
            {"blocks": blocks, "registers": registers, **draw(st.fixed_dictionaries(options))}
        )
    return kernels, gpu


def assert_within_limits(blocks, kernels, gpu):
    """By plain arithmetic, which shares nothing with the simulator."""
    given = pd.DataFrame(kernels)
    warps = -(-given["threads"] // 32)
    costs = [
        (gpu.blocks_per_sm, pd.Series(1, given.index)),
        (gpu.warps_per_sm, warps),
        (gpu.registers_per_sm, warps * -(-given["registers"] // 8) * 256),
        (gpu.carveouts[-1], given["shared"] + gpu.shared_reserve),
    ]
    for _, own in blocks.groupby("sm"):
        begin, end = own["start"].to_numpy(), own["end"].to_numpy()
        resident = (begin <= begin[:, None]) & (begin[:, None] < end)
        for limit, cost in costs:
            assert (resident @ cost[own["kernel"]].to_numpy() <= limit).all()


@given(scenarios(), st.sampled_from([0, 0.05]))
def test_it_runs_every_block_once_in_order_and_never_oversubscribes_an_sm(scenario, gap):
    kernels, gpu = scenario
    blocks = simulate(kernels, gpu, launch_gap=gap)
    assert_within_limits(blocks, kernels, gpu)
    stream_ends = {}
    for index, (each, (_, own)) in enumerate(zip(kernels, blocks.groupby("kernel"), strict=True)):
        assert own["block"].tolist() == list(range(each["blocks"]))
        assert np.allclose(own["end"] - own["start"], each["duration"])
        assert own["start"].is_monotonic_increasing
        assert own["start"].min() >= max(stream_ends.get(each["stream"], 0), index * gap - 1e-9)
        stream_ends[each["stream"]] = own["end"].max()


@given(scenarios())
def test_every_wait_has_a_reason_and_ends_when_a_block_does(scenario):
    blocks = simulate(*scenario)
    waited = blocks[blocks["start"] > 0]
    assert waited.index.equals(blocks.index[blocks["waited_for"] != ""])
    assert waited["start"].isin(blocks["end"]).all() and waited["held_by"].notna().all()
    assert set(waited["waited_for"]) <= set(reasons.WORDS)


def test_the_words_for_every_reason_name_the_kernel_that_was_waited_for():
    assert all("K7" in words.format("K7") for words in reasons.WORDS.values())


@given(scenarios(), st.sampled_from(list(random_scenarios.MODELS)[1:]))
def test_the_baselines_keep_to_the_limits_too(scenario, method):
    assert_within_limits(random_scenarios.predicted(*scenario, method), *scenario)


@pytest.mark.parametrize(
    ("test", "waited_for", "held_by"),
    [
        (1, "warp slots", 0),
        (3, "queue order", 0),
        (6, "kernel limit", 107),
        (10, "registers", 6),
        (11, "local memory pool", 0),
        (12, "partitions", 1),
        (13, "carve-out", 0),
        (14, "contiguous shared memory", 3),
    ],
)
def test_why_the_last_block_of_a_test_waits(test, waited_for, held_by):
    last = simulate(QUESTIONS[test].scenario(PRESETS["A100"], 1), "A100").iloc[-1]
    assert (last["waited_for"], last["held_by"]) == (waited_for, held_by)


@pytest.mark.parametrize(
    ("kernels", "waited_for", "held_by"),
    [
        ([kernel(stream="a"), kernel(), kernel(stream="a")], "stream order", 0),
        ([kernel(32 * 132), kernel()], "block slots", 0),
        ([kernel(132, shared=200 * KIB), kernel(shared=40 * KIB)], "shared memory", 0),
        ([kernel(132), kernel(132, 1024, registers=56), kernel(132, 1024)], "registers", 1),
        ([kernel(265, 992, priority=-1), kernel()], "priority", 0),
        ([kernel(stream=0), *(kernel(stream=s) for s in range(9))], "channel order", 1),
    ],
)
def test_other_reasons(kernels, waited_for, held_by):
    last = simulate(kernels, "H100").iloc[-1]
    assert (last["waited_for"], last["held_by"]) == (waited_for, held_by)


def test_a_block_that_overtakes_can_make_room_by_moving_the_pointer():
    shapes = [(132, 32, 255), (132, 96, 32), (1056, 32, 168)]
    kernels = [kernel(blocks, threads, registers=count) for blocks, threads, count in shapes]
    blocks = simulate([*kernels, kernel(priority=-1)], "H100", launch_gap=0.01)
    assert set(blocks.query("kernel == 2 and start == 0.03")["waited_for"]) == {"partitions"}


def test_one_thread_fewer_changes_where_blocks_go():
    """As Gilman, Ogden, Guo and Walls saw on a Turing card (SIGMETRICS PER 48, 2020)."""

    def second_on(threads):
        blocks = simulate([kernel(67, 512), kernel(8, threads)], "RTX2080TI")
        return blocks["sm"].tail(8).tolist()

    assert second_on(33) == [67] * 8 and second_on(32) == [67, 0, 2, 4, 6, 8, 10, 12]


def test_hoppers_lone_sms_take_turns_to_lead_and_its_gpcs_go_on_where_they_stopped():
    blocks = simulate([kernel(11, stream=0)] * 3 + [kernel(14, stream=0)], "H100")
    sms = [own.tolist() for _, own in blocks.groupby("kernel")["sm"]]
    assert [each[0] for each in sms] == [124, 128, 124, 128]
    assert [each[8:] for each in sms] == [[2, 4, 0]] * 3 + [[2, 4, 6, 8, 10, 0]]


def test_shared_memory_wraps_only_where_that_was_seen():
    kernels = [kernel(132, shared=s * KIB, duration=d) for s, d in ((90, 1), (70, 2), (130, 1))]
    kernels = [each | {"carveout": 100} for each in kernels]
    assert starts(*kernels) == [0, 0, 1]
    assert starts(*kernels, gpu=dataclasses.replace(H100, shared_wraps=False)) == [0, 0, 2]


def test_an_sm_that_is_refilled_at_once_keeps_its_carveout():
    large, lean, guest = (
        kernel(132, 1024, registers=64, shared=99 * KIB),
        kernel(132, 1024),
        kernel(),
    )
    assert starts(lean, guest) == [0, 1] and starts(large, lean, guest) == [0, 1, 1]


def test_times_that_add_up_alike_are_a_tie():
    chain = [kernel(264, 1024, stream=0, duration=d) for d in (0.1, 0.2)]
    assert simulate([*chain, kernel(stream=0)], "A100")["start"].iloc[-1] == 0.6


def test_a_table_reads_like_a_list_and_names_are_forgiving():
    kernels = [kernel(300, 1024, stream="a"), kernel(5, priority=-1, last_block_duration=3)]
    pd.testing.assert_frame_equal(
        simulate(pd.DataFrame(kernels), "rtx 2080 Ti"), simulate(kernels, "RTX2080TI")
    )


def test_numbers_may_come_as_numpy_yaml_or_cupy_gives_them():
    odd = [kernel((4, 2), [16, 16], duration="5e-3"), kernel(np.float32(8), duration=np.array(0.1))]
    plain = [kernel(8, 256, duration=0.005), kernel(8, duration=0.1)]
    pd.testing.assert_frame_equal(simulate(odd, "H100"), simulate(plain, "H100"))


@pytest.mark.parametrize(
    ("kernels", "cause"),
    [
        (kernel(), "must be a list of dicts, not dict"),
        ([], "no kernels"),
        ([kernel(), 3], "Kernel 1 must be a dict"),
        ([{"blocks": 1, "threads": 1}], "lacks 'duration'"),
        ([kernel(regs=40)], "Did you mean 'registers'"),
        ([kernel(0)], "blocks must be a whole number of at least 1"),
        ([kernel(2.5)], "blocks must be a whole number"),
        ([kernel(600_000)] * 2, "Kernel 1: .* 1,000,000 blocks in all"),
        ([kernel()] * 2001, "2,000 kernels at most"),
        ([kernel(threads=1025)], "a block may have 1,024 threads"),
        ([kernel(registers=256)], "a thread may have 255 registers"),
        ([kernel(threads=1024, registers=65)], "65,536 registers hold 896 threads of 65"),
        ([kernel(shared=228 * KIB)], "may have 232,448 bytes"),
        ([kernel(local=2**20)], "524,288 bytes of local memory"),
        ([kernel(priority=1)], "priorities go from 0 down to -5"),
        ([kernel(priority=-6)], "priorities go from 0 down to -5"),
        ([kernel(carveout=101)], "in percent"),
        ([kernel(stream=[1])], "stream must be a number or a name"),
        ([kernel(duration=0)], "duration must be a finite number"),
        ([kernel(duration="1 ms")], "duration must be a finite number"),
        ([kernel(2, duration=[1, np.inf])], "duration must be a finite number"),
        ([kernel(3, duration=[1, 2])], "3 blocks, but 2 durations"),
    ],
)
def test_an_impossible_scenario_is_refused_with_its_limit(kernels, cause):
    with pytest.raises(ValueError, match=cause):
        simulate(kernels, "H100")


def test_an_unknown_card_is_refused():
    with pytest.raises(ValueError, match=r"No preset is named 'T4'.*learn_gpu"):
        simulate([kernel()], "T4")


def test_a_card_comes_back_from_its_table():
    frame = H100.to_frame()
    assert Gpu.from_frame(frame) == H100 and "8 SMs served apart" in repr(H100)
    saved = pd.read_csv(io.StringIO(PRESETS["A100"].to_frame().to_csv()))
    assert Gpu.from_frame(saved) == PRESETS["A100"]
    for broken, cause in [
        (frame.assign(value=frame["value"].mask(frame["field"] == "order", "[0]")), "holds SM 1"),
        (frame.iloc[1:], "lacks the row of 'name'"),
        (pd.concat([frame, frame]), "several cards"),
        (frame.drop(columns="value"), "lacks 'value'"),
        (frame.assign(gpu_version=2), "later gpunb"),
        (frame.assign(value=frame["value"].mask(frame["field"] == "lone", "[]")), "each SM once"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Gpu.from_frame(broken)
