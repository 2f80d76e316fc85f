import runpy

import numpy as np
import pytest

import gpunb
from gpunb.comparison.race import Race
from gpunb.device import resolve_device
from gpunb.timing.resolution import FINEST_STEP, Calibration

X = np.arange(1.0, 2001)
QUICK = {"device": "cpu", "margin": 0.2}


@pytest.fixture
def card(project):
    simulation = runpy.run_path(str(project / "tools/coarse_timer.py"))
    with simulation["SimulatedCard"](0, FINEST_STEP).installed() as installed:
        yield installed


def raced(times, seed, noise=0.01, drift=0.0):
    """The race, and how many samples each entrant got."""
    rng, counts = np.random.default_rng(seed), np.zeros(len(times), int)

    def sampler(entrant):
        def take():
            counts[entrant] += 1
            return times[entrant] * np.exp(rng.normal(drift * counts.sum(), noise))

        return take

    race = Race(list(map(sampler, range(len(times)))), Calibration(), (0.005, 0.01), seed)
    race.run(60)
    return race, counts


@pytest.mark.parametrize("drift", [0, 1e-4])
@pytest.mark.parametrize("seed", range(5))
def test_the_winner_is_within_the_margin_and_losers_are_cheap(seed, drift):
    rng = np.random.default_rng(seed)
    times = rng.permutation([1, 1.001, 1.01, 1.02, *rng.uniform(1.5, 9, 20)])
    race, counts = raced(times, seed, drift=drift)
    assert times[race.leader] < 1.005
    assert set(np.flatnonzero(times < 1.005)) <= {race.leader, *race.ties()}
    assert (times[race.ties()] < 1.5).all()
    assert np.median(counts[times >= 1.5]) == 6
    assert race.possible_gain() <= 0.005


def test_a_winner_is_judged_on_fresh_samples_beside_the_runner_up():
    race, counts = raced([3.0, 1.0, 2.0], 0)
    assert (race.leader, race.ties(), counts.tolist()) == (1, [], [6, 38, 38])
    assert race.final_places().tolist() == race.standings[2].places[0].tolist() == [*range(6, 38)]


def test_one_that_was_fast_only_at_first_loses_the_final():
    rng, fading = np.random.default_rng(0), iter([1.0] * 6 + [4.0] * 10_000)
    samplers = [fading.__next__, lambda: rng.normal(2, 0.002), lambda: rng.normal(3, 0.002)]
    race = Race(samplers, Calibration(), (0.005, 0.01), 0)
    race.run(60)
    assert (race.leader, race.ties()) == (1, [])


def test_on_a_card_nothing_wins_by_doing_nothing(card):
    def make(block):
        return (lambda: card.launch(abs(block - 100) * 1e-6 + 1e-4)) if block else lambda: None

    tuned = gpunb.tune(make, device=card.device, block=[0, 32, 64, 136, 256])
    assert [tuned.best, *tuned.ties] in (
        [{"block": 64}, {"block": 136}],
        [{"block": 136}, {"block": 64}],
    )
    assert tuned.table["outcome"][[0, 1, 4]].tolist() == ["failed", "slower", "slower"]
    assert "launched nothing" in tuned.table["status"][0]
    assert tuned.table["median"][4] == pytest.approx(256e-6, rel=0.01)
    assert (tuned.warnings, set(tuned.table["mode"].dropna())) == ([], {"cold"})


def test_if_one_needs_the_wall_clock_all_get_it(card):
    def make(launches):
        return lambda: [card.launch(1e-6) for _ in range(launches)]

    tuned = gpunb.tune(make, device=card.device, max_time=0.05, launches=[2000, 10])
    assert (tuned.best, set(tuned.table["mode"])) == ({"launches": 10}, {"wall"})
    assert "make(launches=2000) makes more launches" in tuned.warnings[0]


def test_too_little_time_is_a_warning(card):
    noisy = np.random.default_rng(0).uniform(1e-4, 2e-4, 500)
    tuned = gpunb.tune(lambda n: card.replay(noisy), device=card.device, max_time=0, n=[1, 2, 3])
    assert len(tuned.ties) == 2
    assert "could still be" in tuned.warnings[0]


def summing(way):
    if way == "uncompiled":
        raise SyntaxError("no such type")
    return {
        "slow": lambda x: sum(x.tolist() * 20) / 20,
        "right": np.sum,
        "wrong": lambda x: x[0],
        "spoiling": lambda x: x.fill(0) or 1 / 0,
    }[way]


def test_wrong_and_failing_settings_are_listed_and_kept_in_a_record():
    ways = ["spoiling", "wrong", "uncompiled", "slow", "right"]
    tuned = gpunb.tune(summing, reference=np.sum, inputs=(X,), way=ways, **QUICK)
    assert (tuned.best, tuned.ties, X[-1]) == ({"way": "right"}, [], 2000)
    assert tuned.table["outcome"].tolist() == ["failed", "wrong", "failed", "slower", "best"]
    assert "way=uncompiled: failed: SyntaxError: no such type" in repr(tuned)
    assert tuned.chart().to_dict()["title"]["text"] == "The fastest 2 of 5 settings"
    run = gpunb.start_run("tuning", device="cpu")
    run.add("ways", tuned)
    stored = gpunb.load_runs(run.finish().path).table("ways").set_index("way")
    assert stored.loc["slow", "verdict"] == "SLOW"
    assert stored.loc["wrong", "status"].startswith("wrong: ")


def test_a_winner_that_goes_wrong_while_it_is_timed_is_replaced():
    calls = iter(range(10**9))

    def make(way):
        return summing(way) if way == "slow" else lambda x: x.sum() * (next(calls) < 30)

    tuned = gpunb.tune(make, reference=np.sum, inputs=(X,), way=["slow", "tiring"], **QUICK)
    assert tuned.table["outcome"].tolist() == ["best", "wrong"]


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (summing, {}, gpunb.InputError, "needs axes"),
        (summing, {"way": "right"}, gpunb.InputError, "must be a list"),
        (summing, {"ways": ["right"]}, gpunb.InputError, "make must take the axes"),
        (lambda n: X.sum(), {"n": [1]}, gpunb.InputError, r"make\(n=1\) must be a function"),
        (summing, {"way": ["uncompiled"]}, SyntaxError, "no such type"),
        (summing, {"way": ["uncompiled", "wrong"]}, gpunb.CheckFailed, "from way=wrong"),
        (summing, {"way": ["right"], "reference": lambda x: x[9999]}, IndexError, "9999"),
    ],
)
def test_what_cannot_be_tuned_says_why(make, options, error, message):
    with pytest.raises(error, match=message):
        gpunb.tune(make, **{"reference": np.sum, "inputs": (X,)} | QUICK | options)


@pytest.mark.gpu
def test_a_kernels_block_size():
    cupy = resolve_device("gpu").xp
    twice = cupy.RawKernel(
        """extern "C" __global__ void twice(const float* x, float* y) {
            int at = blockIdx.x * blockDim.x + threadIdx.x;
            y[at] = 2 * x[at];
        }""",
        "twice",
    )

    def make(block):
        def launch(x):
            y = cupy.empty_like(x)
            twice((x.size // block,), (block,), (x, y))
            return y

        return launch

    x = cupy.random.random(2**22, cupy.float32)
    tuned = gpunb.tune(make, lambda x: 2 * x, (x,), block=[1, 100, 256, 2048])
    assert tuned.table["outcome"].tolist() == ["slower", "wrong", "best", "failed"]
