"""Against the traces of nicolaswilde/thread-block-scheduling (Apache-2.0), from four cards."""

import json
from collections import Counter

import pytest

from gpunb.experiments.scheduling import simulate
from gpunb.experiments.scheduling.gpu_spec import PRESETS
from gpunb.experiments.scheduling.study.questions import QUESTIONS

SHAPE = ("blocks", "threads", "registers", "shared")


@pytest.fixture
def cases(outside_data):
    return json.loads((outside_data / "scheduling/published.json").read_text())["cases"]


def test_the_rules_give_the_published_times_and_placements(cases):
    right = Counter()
    for case in cases:
        kernels = [each | {"local_pool": each["reported_local_pool"]} for each in case["kernels"]]
        simulated = [own for _, own in simulate(kernels, case["device"]).groupby("kernel")]
        pairs = list(zip(kernels, simulated, strict=True))
        right["times"] += all(
            (each["start"], each["end"]) == (own["start"].min(), own["end"].max())
            for each, own in pairs
        )
        if "sm" in kernels[0]:
            right["counts"] += all(Counter(each["sm"]) == Counter(own["sm"]) for each, own in pairs)
            right["lists"] += all(each["sm"] == own["sm"].tolist() for each, own in pairs)
    print(f"Of {len(cases)} cases: {dict(right)}")
    assert (len(cases), right["times"], right["counts"]) == (132, 132, 88) and right["lists"] >= 71


def test_our_tests_launch_what_the_published_ones_did(cases):
    for case in cases:
        if case["test"] != 11:  # Theirs got its local memory from spilled registers.
            ours = QUESTIONS[case["test"]].scenario(PRESETS[case["device"]], 1)
            ours = [tuple(each.get(key, 0) for key in SHAPE) for each in ours]
            theirs = [tuple(each[key] for key in SHAPE) for each in case["kernels"]]
            assert theirs[0] in ours if case["test"] in (2, 7) else theirs == ours, case["id"]
