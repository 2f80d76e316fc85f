"""From an estimate of log(new / base) to a verdict, and the reason for it."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gpunb import display
from gpunb.errors import real_number
from gpunb.timing import Measurement

FAST, SLOW, SAME, AMBIGUOUS = "FAST", "SLOW", "SAME", "AMBIGUOUS"
MARGIN = 0.005
CONFIDENCE = 0.99
_MOST_DATA = 10_000


def checked_rule(margin: float, confidence: float) -> tuple[float, float]:
    """The margin, and the chance of a false alarm that `confidence` allows."""
    alpha = 1 - real_number("confidence", confidence, 0.5, 0.999999)
    return real_number("margin", margin, 0, 1), alpha


@dataclass(frozen=True)
class Estimate:
    """An estimate of log(new / base), with all that is uncertain about it."""

    centre: float
    error: float  # its standard error, which more data would shrink
    degrees: float  # of freedom
    floor: float  # what the timer cannot resolve, however much data there is
    # Of the log SM clock. Time may or may not follow the clock, so both cases must be covered.
    clock_change: float = 0.0

    @classmethod
    def of_repeats(cls, logs: np.ndarray) -> "Estimate":
        """From two or more independent log ratios."""
        error = float(logs.std(ddof=1)) / math.sqrt(len(logs))
        return cls(float(logs.mean()), error, len(logs) - 1, 0)

    def reach(self, alpha: float) -> float:
        """Half the width of the interval that misses the truth with probability `alpha`."""
        from scipy.special import stdtrit

        if math.isinf(self.error):
            return math.inf
        return float(stdtrit(self.degrees, 1 - alpha / 2)) * self.error + self.floor

    def interval(self, alpha: float) -> tuple[float, float]:
        """The interval for new / base itself, rather than for its logarithm."""
        low, high = self._widened(min(self.reach(alpha), 100))
        return math.exp(low), math.exp(high)

    def verdict(self, margin: float, alpha: float) -> str:
        (low, high), limit = self._widened(self.reach(alpha)), math.log1p(margin)
        if low > limit or high < -limit:
            return SLOW if low > limit else FAST
        return SAME if -limit <= low and high <= limit else AMBIGUOUS

    def blames_clock(self, margin: float) -> bool:
        """Whether the clock's change would leave even exact times AMBIGUOUS."""
        return bool(self.clock_change) and self._room(margin) < 0

    def data_needed(self, margin: float, alpha: float) -> float:
        """How many times the data would probably settle it; infinite if no likely amount would."""
        if self.blames_clock(margin):
            return math.inf
        # A centre that lies on the margin does so by chance: the truth is about an error away.
        room = max(self._room(margin), min(self.error * 2 / 3, math.log1p(margin)))
        factor = 1.1
        while factor < _MOST_DATA:
            # Noise that is assumed for single runs will have to be measured from the new ones.
            assumed = math.isinf(self.degrees)
            degrees = 2 * (factor - 1) if assumed else (self.degrees + 1) * factor - 1
            if Estimate(0, self.error / math.sqrt(factor), degrees, self.floor).reach(alpha) < room:
                return factor
            factor *= 1.1
        return math.inf

    def _widened(self, reach: float) -> tuple[float, float]:
        low, high = sorted((self.centre, self.centre + self.clock_change))
        return low - reach, high + reach

    def _room(self, margin: float) -> float:
        """The longest reach that would give a verdict."""
        (low, high), limit = self._widened(0), math.log1p(margin)
        return max(low - limit, -limit - high, limit - max(-low, high))


def describe_interval(interval: tuple[float, float]) -> str:
    low, high = interval
    return f"{low - 1:+.2%} to {high - 1:+.2%}" if high < 1e6 else "precision unknown"


def tail_note(ratio: float, ratio_of_means: float) -> list[str]:
    """A warning if rare slow calls move the mean 10% away from what typical calls show."""
    if abs(math.log(ratio_of_means / ratio)) < 0.1:
        return []
    return [
        f"The verdict is about typical calls. With the unusual ones counted, the mean time changed "
        f"by {ratio_of_means - 1:+.0%}; look at the samples."
    ]


def explain(
    estimate: Estimate, margin: float, alpha: float, amount: float, unit: str, what: str = "time"
) -> str:
    """The reason for a verdict. `amount` of `unit` is the data taken, such as 8 "runs a side"."""
    span = describe_interval(estimate.interval(alpha))
    change = f"The {what} changed by {math.expm1(estimate.centre):+.2%} ({span})"
    verdict = estimate.verdict(margin, alpha)
    if verdict != AMBIGUOUS:
        return f"{change}, {'within' if verdict == SAME else 'beyond'} the {margin:.2%} margin."
    _, advice = obstacle(estimate, margin, alpha, amount, unit)
    return f"{change}, which may or may not exceed the {margin:.2%} margin. {advice}"


def obstacle(
    estimate: Estimate, margin: float, alpha: float, amount: float, unit: str
) -> tuple[str, str]:
    """What keeps an estimate AMBIGUOUS: in a few words for a table, and in full."""
    if math.isinf(estimate.error):
        return "too few samples", "A single sample shows no noise; take ten or more."
    if estimate.blames_clock(margin):
        change = f"{math.expm1(estimate.clock_change):+.1%}"
        return f"SM clock {change}", (
            f"The SM clock changed by {change}, which more samples would not mend. "
            "Run the two again in alternation."
        )
    factor = estimate.data_needed(margin, alpha)
    if math.isinf(factor):
        return "needs a wider margin", (
            "More data would hardly settle it: the change is too near the margin, or "
            "the time too short or too noisy. Widen the margin, or time more work."
        )
    needed = f"{math.ceil(amount * factor):,} {unit}"
    return f"needs about {needed}", f"About {needed}, in place of {amount:.3g}, should settle it."


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(display.Described):
    """A verdict on two versions, as `compare` and `compare_samples` give it.

    Attributes:
        verdict: "FAST" or "SLOW" if the interval lies wholly beyond the margin, "SAME" if it lies
            wholly within it, and otherwise "AMBIGUOUS".
        ratio: The new time over the base time, for typical calls. Below 1 is faster.
        interval: The confidence interval of the ratio, as (low, high).
        reason: The verdict in words. For AMBIGUOUS it says how much more data should settle it.
        base: The `Measurement` of the base version.
        new: The `Measurement` of the new version.
        warnings: Reasons to doubt the verdict, each with a remedy.

    Example:
        >>> from gpunb import compare_samples
        >>> result = compare_samples([[2.0, 2.0, 2.0]], [[1.0, 1.0, 1.0]])
        >>> result.verdict, round(result.ratio, 2)
        ('FAST', 0.5)
    """

    verdict: str
    ratio: float
    interval: tuple[float, float]
    reason: str
    base: Measurement
    new: Measurement
    warnings: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        """Always true, so `assert compare(a, b)` would pass on any verdict."""
        warnings.warn(
            f"A comparison is always true, whatever its verdict (here {self.verdict}). Test the "
            'verdict itself: `assert result.verdict != "SLOW"`.',
            stacklevel=2,
        )
        return True

    @property
    def loop_ratio(self) -> float | None:
        """New over base as a caller's loop sees it, if the host sets the pace for either side."""
        base, new = self.base.loop_seconds, self.new.loop_seconds
        return new / base if base and new else None

    @classmethod
    def of(
        cls,
        estimate: Estimate,
        rule: tuple[float, float],
        data: tuple[float, str],
        sides: tuple[Measurement, Measurement],
        warnings: list[str],
    ) -> "Comparison":
        """Turn an estimate into a verdict. `compare` and `compare_samples` both end with this.

        Args:
            estimate: Of log(new / base).
            rule: The margin, and the chance of a false alarm that is allowed.
            data: How much data there was and its unit, such as (8, "runs a side").
            sides: The base's measurement and the new one.
            warnings: Reasons to doubt the verdict.

        Returns:
            The comparison, with its verdict, interval and reason.

        Example:
            >>> Comparison.of(estimate, (0.005, 0.01), (8, "runs a side"), (base, new), [])
        """
        margin, alpha = rule
        reason = explain(estimate, margin, alpha, *data)
        verdict, interval = estimate.verdict(margin, alpha), estimate.interval(alpha)
        return cls(verdict, math.exp(estimate.centre), interval, reason, *sides, warnings)

    def summary(self) -> dict[str, Any]:
        """The verdict as one table row.

        Returns:
            A dict of mode, verdict, ratio, ratio_low, ratio_high, reason and warnings, with the
            new side's median and samples, and the base's as base_median and base_samples.
        """
        return {
            "mode": self.new.mode,
            "verdict": self.verdict,
            "ratio": self.ratio,
            "ratio_low": self.interval[0],
            "ratio_high": self.interval[1],
            "median": self.new.median,
            "base_median": self.base.median,
            "reason": self.reason,
            "warnings": " ".join(self.warnings),
            "base_samples": self.base.samples,
            "samples": self.new.samples,
        }

    def to_frame(self) -> pd.DataFrame:
        """`summary()` and the source, as a DataFrame of one row."""
        return pd.DataFrame([{"source": self.new.source, **self.summary()}])

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook displays."""
        rows = {"reason": self.reason}
        for name, side in (("base", self.base), ("new", self.new)):
            rows[name] = f"{side.describe()[0]}; {len(side.samples):,} samples"
        rows |= display.numbered("warning", self.warnings)
        in_a_loop = f" on the GPU, {self.loop_ratio:.3g} in a loop" if self.loop_ratio else ""
        return f"{self.verdict}: new / base = {self.ratio:.4f}{in_a_loop}", rows
