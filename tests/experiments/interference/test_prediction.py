import dataclasses
import heapq
import itertools
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpunb
from gpunb import charts
from gpunb.cuda import probes
from gpunb.experiments.interference import Profile, colocate, predict, present, profile, replay
from gpunb.experiments.interference.launches import Launch, launches_in
from gpunb.experiments.interference.present import scoring
from gpunb.experiments.interference.profiles import (
    FILLING,
    LONG,
    PRESENCE,
    RESOURCES,
    SCHEDULER,
    TINY,
    Encounter,
    meet_stressors,
)
from gpunb.experiments.scheduling import simulate
from gpunb.experiments.scheduling.gpu_spec import H100, Gpu
from gpunb.explanation.resources import Room

ROOM, GAP = 64, 2e-6
# Kernels as (blocks, seconds a block), on a card with room for 64 blocks.
CALLS = {
    "many waves": [(40 * ROOM, 1e-5)],
    "few waves": [(150, 3e-4)],
    "short": [(8 * ROOM, 8e-6)],
    "unequal": [(20 * ROOM, 1e-5), (4, 1e-5), (6 * ROOM, 2e-5)],
    "a quarter": [(16, 2e-4)],
    "a half": [(32, 7e-5)],
    "all at once": [(ROOM, 3e-4)],
    "many small": [(6, 1e-5)] * 12,
}


def seconds_a_call(*calls):
    """On a toy card that dispatches block by block, from the head of one queue."""
    noise, numbers = np.random.default_rng(0), itertools.count()
    horizon = 12 * sum(blocks / ROOM * t + t for call in calls for blocks, t in call)
    kernels = [itertools.cycle(call) for call in calls]
    events = [(0.0, next(numbers), job, 0) for job in range(len(calls))]
    queue, free, unfinished, ends = [], ROOM, [0] * len(calls), [[] for _ in calls]
    while events[0][0] < horizon or any(
        len(e) <= 6 * len(c) for e, c in zip(ends, calls, strict=True)
    ):
        now, _, job, finishing = heapq.heappop(events)
        free, unfinished[job] = free + finishing, unfinished[job] - finishing
        if not finishing:
            unfinished[job], seconds = next(kernels[job])
            queue.append([job, unfinished[job], seconds])
        elif not unfinished[job]:
            ends[job].append(now)
            heapq.heappush(events, (now + GAP, next(numbers), job, 0))
        while queue and free:
            head = queue[0]
            count = min(free, head[1], 8)
            end = now + head[2] * noise.uniform(0.97, 1.03)
            heapq.heappush(events, (end, next(numbers), head[0], count))
            free, head[1] = free - count, head[1] - count
            queue = queue[not head[1] :]
    return [np.diff(each[:: len(call)]).mean() for each, call in zip(ends, calls, strict=True)]


class ToyBench:
    def __init__(self, call):
        self.call = call
        (self.seconds,) = seconds_a_call(call)

    def beside_train(self, seconds, *, filling):
        waves = min(round(seconds / 4e-6), 64) if filling else 1
        train = [(waves * ROOM if filling else 1, seconds / waves)]
        (alone,), (call, beside) = seconds_a_call(train), seconds_a_call(self.call, train)
        return Encounter(call / self.seconds, beside / alone, kernel_seconds=alone)

    def beside_resident(self, resource):
        return Encounter(1, 1, 2)


@pytest.fixture(scope="module")
def toy_profiles():
    benches = {name: ToyBench(call) for name, call in CALLS.items()}
    return {
        k: Profile(b.seconds, meet_stressors(b), "toy", source="simulated")
        for k, b in benches.items()
    }


def made_up(seconds=1e-3, turns=1, occupied=0.0, closed=0.0, **demands):
    """What a function like this would show. Demands go by a resource's first word."""
    tiny, filling = seconds / turns / 1000, 1 + occupied
    let_in = (1 - closed) * seconds / tiny + turns * closed
    encounters = {
        LONG: Encounter(turns, 1, kernel_seconds=seconds),
        FILLING: Encounter(filling, filling, kernel_seconds=seconds),
        TINY: Encounter(1, seconds / tiny / let_in, kernel_seconds=tiny),
        PRESENCE: Encounter(1, 1, 1),
    }
    for name in RESOURCES:
        load = 1 + demands.get(name.split()[0], 0)
        encounters[name] = Encounter(load, load, 2)
    return Profile(seconds, encounters, "Card", source="simulated")


profiles = st.builds(
    lambda occupied, share, **rest: made_up(occupied=occupied, closed=share * occupied, **rest),
    seconds=st.floats(1e-4, 1e-2),
    turns=st.integers(1, 8),
    **dict.fromkeys(["occupied", "share", "memory", "FP32"], st.floats(0, 1)),
)


def test_a_profile_recovers_how_a_call_uses_the_toy_card(toy_profiles):
    found = {name: (each.turns, each.occupied, each.closed) for name, each in toy_profiles.items()}
    assert found["many waves"] == pytest.approx((1, 1, 1), abs=0.06)
    assert found["a quarter"] == pytest.approx((1, 0.25, 0), abs=0.08)
    assert found["few waves"] == pytest.approx((1, 150 / 192, 2 / 3), abs=0.08)
    assert [round(found[name][0]) for name in ("unequal", "many small")] == [3, 12]


def test_a_long_kernel_that_leaves_room_is_one_turn():
    bench = ToyBench([(16, 0.01)])
    assert Profile(bench.seconds, meet_stressors(bench), "toy").turns == pytest.approx(1, abs=0.1)


def test_predictions_follow_the_toy_card(toy_profiles):
    """The toy has no resource but room, so this tests the model of the queue alone."""
    errors = []
    for a, b in itertools.combinations(CALLS, 2):
        alone = np.array([toy_profiles[a].seconds, toy_profiles[b].seconds])
        truth = seconds_a_call(CALLS[a], CALLS[b]) / alone
        errors += list(abs(predict(toy_profiles[a], toy_profiles[b]).slowdowns / truth - 1))
    assert np.median(errors) < 0.05 and np.quantile(errors, 0.9) < 0.25


@pytest.mark.parametrize(
    ("a", "b", "slowdowns", "resource"),
    [
        ({}, {}, (1, 1), "nothing"),
        ({"memory": 0.9}, {"FP32": 0.9}, (1, 1), "nothing"),
        ({"memory": 0.9, "L2": 0.9}, {"memory": 0.6, "L2": 0.6}, (1.5, 1.5), "memory bandwidth"),
        ({"FP64": 1, "L1": 0.7}, {"FP64": 1, "L1": 0.7}, (2, 2), "FP64"),
        (
            {"occupied": 1, "closed": 1},
            {"occupied": 1, "closed": 1, "turns": 4},
            (1.25, 5),
            SCHEDULER,
        ),
    ],
)
def test_cases_with_a_known_answer(a, b, slowdowns, resource):
    prediction = predict(made_up(**a), made_up(**b))
    assert prediction.slowdowns == pytest.approx(slowdowns, rel=0.02)
    assert prediction.resource == resource and resource in repr(prediction)


@settings(max_examples=30)
@given(profiles, profiles)
def test_predictions_are_finite_and_swap_with_the_arguments(a, b):
    forth, back = predict(a, b), predict(b, a)
    assert all(1 <= slowdown < math.inf for slowdown in forth.slowdowns)
    assert forth.slowdowns in (back.slowdowns[::-1], back.slowdowns if a == b else None)
    assert forth.gain > 0.45  # Neither the queue nor a resource can leave the card idle.


SMALL_HOPPER = Gpu(
    "Small", tuple(range(8)), 32, 64, H100.carveouts, carveout_per_tpc=False, roomy_carveouts=True
)


def traced(kernels, **demands):
    """The profile of a call, as a trace on the simulator's card would give it."""
    seconds = [simulate([kernel], SMALL_HOPPER)["end"].max() for kernel in kernels]
    timeline = pd.DataFrame(kernels).assign(seconds=seconds, kind="kernel")
    launches = launches_in(timeline, Room(8, 2048, 32, 65536, H100.carveouts[-1], 1024))
    return dataclasses.replace(made_up(sum(seconds), **demands), launches=launches)


@pytest.fixture
def rules_alone(monkeypatch):
    """Without what was fitted to real cards, and which the scheduler's rules therefore lack."""
    fitted = "PAUSE CALL_PAUSE HANDOVER UNEVEN TAIL SM_LOAD DENSE_SM_LOAD MEMORY_LOAD"
    for name in [*fitted.split(), "DENSE_MEMORY_LOAD"]:
        monkeypatch.setattr(replay, f"_{name}", 0)


def half_a_wave(registers=32, **demands):
    blocks = 8 * 2**16 // (256 * registers) // 2
    kernel = {"blocks": blocks, "threads": 256, "registers": registers, "shared": 0}
    return traced([kernel | {"duration": 1e-3}], **demands)


def test_kernels_that_fit_together_slow_each_other_by_what_they_load():
    light, reading, dense = half_a_wave(), half_a_wave(memory=1), half_a_wave(128, FP32=1)
    assert max(predict(light, light).slowdowns) < 1.1
    for job, resource in [(reading, "memory bandwidth"), (dense, "FP32 and issue slots")]:
        found = predict(job, job)
        assert 1.5 < min(found.slowdowns) <= max(found.slowdowns) < 2 and found.resource == resource


def test_short_kernels_lose_more_to_sharing_than_long_ones():
    tiny = {"blocks": 1, "threads": 32, "registers": 32, "shared": 0}
    short, long = (traced([tiny | {"duration": seconds}]) for seconds in (4e-6, 4e-4))
    assert predict(short, long).slowdowns == pytest.approx((4.8 / 4, 1), abs=0.02)


def test_traced_predictions_follow_the_block_simulator(rules_alone):
    """It places each block by the rules that an H100 showed. It knows no resource but room."""
    rng, errors = np.random.default_rng(0), []
    shapes = {"threads": [128, 256, 512], "registers": [32, 64, 128], "shared": [0, 4096, 10**5]}

    def kernel():
        size = {"blocks": int(np.exp(rng.uniform(0, 5))), "duration": rng.uniform(5e-6, 5e-5)}
        return size | {name: rng.choice(values) for name, values in shapes.items()}

    for _ in range(16):
        calls = [[kernel() for _ in range(rng.integers(1, 5))] for _ in range(2)]
        a, b = pair = list(map(traced, calls))
        counts = [int(10 * max(a.seconds, b.seconds) / each.seconds) for each in pair]
        scenario = [
            each | {"stream": job, "duration": each["duration"] * rng.uniform(0.9, 1.1)}
            for job in (0, 1)
            for each in calls[job] * counts[job]
        ]
        ends = simulate(scenario, SMALL_HOPPER).groupby("kernel")["end"].max().to_numpy()
        by_job = np.split(ends, [counts[0] * len(calls[0])])
        until, found = min(each[-1] for each in by_job), predict(a, b).slowdowns
        assert found == predict(b, a).slowdowns[::-1]
        for own, each, slowdown in zip(by_job, pair, found, strict=True):
            done = np.resize([launch.seconds for launch in each.launches], (own <= until).sum())
            errors.append(abs(slowdown * done.sum() / until - 1))
    assert np.median(errors) < 0.08 and np.quantile(errors, 0.9) < 0.25


@pytest.mark.parametrize(
    ("other", "overlaps"), [({}, True), ({"registers": 255}, False), ({"shared": 10**5}, False)]
)
def test_a_kernel_joins_another_only_if_its_blocks_fit(other, overlaps):
    small = {"blocks": 8, "threads": 256, "registers": 32, "shared": 0, "duration": 1e-4}
    slowdowns = predict(traced([small]), traced([small | other])).slowdowns
    assert (max(slowdowns) < 1.05) == overlaps


def test_a_job_that_idles_between_its_kernels_leaves_that_time_to_the_other(monkeypatch):
    full = traced(
        [{"blocks": 640, "threads": 1024, "registers": 32, "shared": 0, "duration": 1e-6}]
    )
    idling = dataclasses.replace(full, seconds=10 * full.seconds, ran_dry=1)
    assert predict(full, idling).slowdowns == pytest.approx((1.1, 1), abs=0.03)
    copying = dataclasses.replace(full, launches=(Launch(full.seconds),))
    assert predict(copying, copying).slowdowns == pytest.approx((1, 1), abs=0.002)
    monkeypatch.setattr(replay, "_JITTER", 0)  # which alone accounts for that tolerance
    assert predict(copying, copying).slowdowns == pytest.approx((1, 1))


def test_a_call_that_outlasts_the_replay_is_judged_by_its_part():
    lone = {"blocks": 1, "threads": 32, "registers": 32, "shared": 0}
    short, long = (traced([lone | {"duration": seconds}]) for seconds in (2e-5, 0.2))
    copy = dataclasses.replace(long, launches=(Launch(0.2),))
    for job in (long, copy):
        assert predict(short, job).slowdowns == pytest.approx((1.04, 1), abs=0.02)


launches = st.builds(
    lambda seconds, blocks, resident, registers, shared: Launch(
        seconds,
        blocks / 40 / resident,
        resident,
        1 / 32,
        1 / 32,
        *np.divide([registers, shared], resident),
    ),
    st.floats(1e-9, 1e-2),
    st.integers(0, 10) | st.integers(1, 10**7),
    st.integers(1, 32),
    st.floats(0.01, 1),
    st.floats(0, 1),
)
traced_profiles = st.builds(
    lambda trace, slack, ran_dry: dataclasses.replace(
        made_up(slack * sum(each.seconds for each in trace)), launches=tuple(trace), ran_dry=ran_dry
    ),
    st.lists(launches, min_size=1, max_size=3),
    st.floats(0.5, 3),
    st.sampled_from([0, 1]),
)


@settings(max_examples=10)
@given(traced_profiles, traced_profiles)
def test_any_two_traces_are_replayed_to_an_end_with_the_card_at_work(a, b):
    found = predict(a, b)
    assert all(1 <= slowdown < math.inf for slowdown in found.slowdowns)
    assert found.gain > 0.45 or min(a.seconds, b.seconds) < 1e-5  # Then handovers outweigh calls.


def test_processes_take_turns_by_calls_and_by_slices():
    long, short = made_up(5.6e-3), made_up(5e-4)
    assert predict(long, long, processes="turns").slowdowns[0] == pytest.approx(12 / 5.6, rel=0.01)
    found = predict(short, made_up(8e-3), processes="turns")
    assert found.slowdowns == pytest.approx((2.76 / 0.5, 2.76 / 2))
    assert found.to_frame().eval("low < slowdown < high").all() and "processes" in repr(found)
    with pytest.raises(ValueError, match="Only `colocate`"):
        predict(long, long, processes="mps")


def test_a_profile_says_what_it_suffers_from_and_presses_on():
    heavy = made_up(turns=3, occupied=0.9, closed=0.5, memory=0.8, L1=0.3)
    assert heavy.presses == pytest.approx(
        dict.fromkeys(RESOURCES, 0) | {SCHEDULER: 0.9, "memory bandwidth": 0.8, "L1": 0.3}
    )
    words = heavy.in_words()
    assert "3 turns" in words and "from memory bandwidth (1.8×), L1 (1.3×)." in words
    assert "presses" in charts.to_svg(charts.specification(heavy.chart()))


def test_slowing_a_stressor_without_being_slowed_counts_only_as_pressure_on_memory():
    idle, one_way = made_up(), dict.fromkeys(RESOURCES, Encounter(1, 4, 2))
    found = dataclasses.replace(idle, encounters=idle.encounters | one_way)
    assert found.presses == dict.fromkeys((SCHEDULER, *RESOURCES), 0) | {"memory bandwidth": 0.75}


def test_a_function_that_needs_whole_sms_meets_no_other_resident():
    bench = ToyBench(CALLS["all at once"])
    bench.beside_resident = lambda resource: Encounter(12, 1, shut_out=True)
    found = Profile(bench.seconds, meet_stressors(bench), "Card")
    assert list(found.encounters) == [LONG, FILLING, TINY, PRESENCE]
    assert math.isnan(found.presses["L2"]) and "suffers" not in found.in_words()
    assert "needs whole SMs" in predict(made_up(), found).warnings[0]


def test_a_profile_comes_back_from_a_record(toy_profiles):
    run = gpunb.start_run("mine", device="cpu")
    for name, each in toy_profiles.items():
        run.add("profile", each, workload=name)
    table = gpunb.load_runs(run.finish().path).table("profile")
    for name, rows in table.groupby("workload"):
        pd.testing.assert_frame_equal(
            Profile.from_frame(rows).to_frame(), toy_profiles[name].to_frame()
        )
    one = table.query("workload == 'short'")
    for frame, cause in [
        (table, "several profiles"),
        (one.iloc[1:], "lacks the row"),
        (one.drop(columns="twin"), "lacks 'twin'"),
        (one.assign(profile_version=2), "later gpunb"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Profile.from_frame(frame)


def test_a_profile_of_version_1_still_opens(project):
    table = gpunb.load_runs(project / "tests/samples/profile-v1.json").table("profile")
    stored = Profile.from_frame(table)
    assert (stored.turns, stored.occupied, stored.presses["L2"]) == pytest.approx((3, 0.9, 0.4))


def test_a_stored_trace_opens_whole(project):
    table = gpunb.load_runs(project / "tests/samples/profile-v1-traced.json").table("profile")
    stored = Profile.from_frame(table[::-1])
    assert stored.launches == (Launch(7e-4, 2.5, 8, 1 / 32, 1 / 8, 1 / 8, 0.01), Launch(1e-4))
    assert Profile.from_frame(stored.to_frame()).launches == stored.launches


def test_bad_arguments_are_named(pretend):
    for attempt, cause in [
        (lambda: predict(made_up(), print), r"profile_b must be a profile.*profile\(fn\)"),
        (lambda: predict(made_up(), dataclasses.replace(made_up(), device="T4")), "Card and T4"),
        (lambda: profile(3), "fn must be a function"),
        (lambda: profile(print, device="cpu"), "profile needs a GPU"),
        (lambda: profile(pretend.work(0.3), device=pretend.card), "up to 200 ms"),
    ]:
        with pytest.raises(ValueError, match=cause):
            attempt()


def test_a_profile_meets_every_stressor(pretend):
    found = profile(pretend.work(3e-3), device=pretend.card)
    assert list(found.encounters) == [LONG, FILLING, TINY, PRESENCE, *RESOURCES]
    for name in RESOURCES:  # Nothing slows a kernel on the pretend card.
        assert (found.encounters[name].inflicts, found.encounters[name].twin) == pytest.approx(
            (1, 1), rel=1e-3
        )


@pytest.fixture(scope="module")
def recorded():
    """What an H100 really did. Only observations are stored, so the analysis is today's."""
    return gpunb.recording_of("interference").runs


def test_the_predictor_beats_the_simple_rules_on_a_real_card(recorded):
    predicted = present.predictions(recorded.table("profiles"), recorded.table("pairs"))
    errors = scoring.errors(predicted).pivot(index="method", columns="kind", values="median_error")
    ours, others = errors.loc[scoring.OURS], errors.drop(scoring.OURS).min()
    assert (ours < 0.15).all() and (ours < others / 2).all()
    assert 0.9 <= predicted.eval("low <= measured <= high").mean() < 0.95


@pytest.mark.thorough
def test_traces_help_with_the_transformer_steps_of_the_held_out_zoo(project):
    runs = gpunb.load_runs(*(project / "data/reference/h200").glob("interference-all-*.json.gz"))
    predicted = present.predictions(runs.table("profiles"), runs.table("pairs"))
    errors = scoring.errors(predicted).pivot(index="method", columns="kind", values="median_error")
    assert (errors.loc[scoring.OURS] < 0.08).all()
    assert errors["with a model"][scoring.OURS] < errors["with a model"][scoring.UNTRACED] / 2


def test_real_profiles_count_kernels_and_name_the_resource_that_each_is_known_for(recorded):
    found = present.profiles_in(recorded.table("profiles"))
    kernels = {"matmul": 1, "gather": 1, "stencil": 4, "softmax": 5}
    assert {name: round(found[name].turns) for name in kernels} == kernels
    assert "It presses most on FP32 and issue slots" in found["matmul"].in_words()
    for name in ("sum", "gather"):
        assert "It presses most on memory bandwidth" in found[name].in_words()


@pytest.mark.gpu
def test_a_profile_counts_kernels_and_tells_a_lone_thread_from_a_full_card():
    import cupy

    x = cupy.ones(2**26, "f4")
    filling, lone = profile(lambda: x * 2 + 1 - 3), profile(lambda: probes.spin(2e-4))
    assert (round(filling.turns), round(lone.turns)) == (3, 1)
    assert [each.waves > 1 for each in (*filling.launches, *lone.launches)] == [1, 1, 1, 0]
    assert lone.occupied < 0.2 and filling.occupied > 0.8
    assert lone.presses["memory bandwidth"] < 0.2 < filling.presses["memory bandwidth"]


@pytest.mark.gpu
def test_the_job_with_shorter_kernels_is_predicted_and_measured_to_lose_more():
    import cupy

    small, large = cupy.ones(2**26, "f4"), cupy.ones(2**28, "f4")
    pair = (lambda: small * 2), (lambda: large * 2)
    for short, long in (colocate(*pair).slowdowns, predict(*map(profile, pair)).slowdowns):
        assert short > long > 1
