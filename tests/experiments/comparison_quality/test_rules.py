"""Our versions of NVBench's rules, against the scripts that NVBench ships."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpunb.experiments.comparison_quality import rules
from gpunb.experiments.comparison_quality.recordings import load_recordings
from gpunb.experiments.comparison_quality.rules import Samples

WORDS = {"AMBG": "AMBIGUOUS", "????": "AMBIGUOUS"}


def pairs():
    """Real reruns, scaled, and made-up ones on a coarse timer with a wandering clock."""
    frozen, rng = load_recordings("tuning"), np.random.default_rng(0)

    def as_stored(seconds, clocks):
        return Samples(*(values.astype("f4").astype(float) for values in (seconds, clocks)))

    for kernel, scale in itertools.product(range(8), (0.95, 0.99, 0.997, 1, 1, 1.004, 1.02, 1.05)):
        a, b = rng.choice(len(frozen.seconds), 2, replace=False)
        yield (
            as_stored(frozen.seconds[a, kernel], frozen.clocks[a, kernel]),
            as_stored(frozen.seconds[b, kernel] * scale, frozen.clocks[b, kernel]),
        )
    for ticks, scale, clock in itertools.product((7, 50, 400), (0.9, 1, 1.002, 1.1), (1, 0.9)):
        yield tuple(
            as_stored(
                np.round(rng.normal(ticks * s, 0.6, 300)) * 1.024e-6,
                rng.normal(1.8e9 * c, 2e6, 300),
            )
            for s, c in ((1, 1), (scale, clock))
        )


@pytest.mark.parametrize(
    ("name", "rule"), [("legacy", rules.nvbench_legacy), ("robust", rules.nvbench_robust)]
)
def test_they_agree(write_nvbench, tmp_path, name, rule):
    script = Path(sys.executable).with_name(f"nvbench-compare-{name}")
    if not script.exists():
        pytest.skip("cuda-bench is not installed")
    cases = {f"case{number}": pair for number, pair in enumerate(pairs())}
    files = [
        write_nvbench(
            tmp_path / f"{side}.json",
            {case: pair[side].seconds for case, pair in cases.items()},
            {case: pair[side].clocks for case, pair in cases.items()},
        )
        for side in (0, 1)
    ]
    output = subprocess.run([script, *files], capture_output=True, text=True).stdout
    rows = re.findall(r"(case\d+) .*(FAST|SLOW|SAME|AMBG|\?{4})", output)
    theirs = {case: WORDS.get(word, word) for case, word in rows}
    assert {case: rule(*pair) for case, pair in cases.items()} == theirs
    assert set(theirs.values()) >= {"FAST", "SLOW", "SAME"}


@pytest.mark.parametrize("rule", [rules.threshold, rules.u_test])
def test_the_plain_rules(rule):
    seconds = np.linspace(1, 1.01, 50)
    sides = [Samples(seconds * scale, np.empty(0)) for scale in (0.98, 1, 1.02)]
    assert [rule(sides[1], side) for side in sides] == ["FAST", "SAME", "SLOW"]
