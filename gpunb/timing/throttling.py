"""Notes the SM clock beside each sample, and sets aside samples taken at a low one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpunb.device.monitor import Monitor
from gpunb.timing.stopping import LEAST_SAMPLES

THROTTLE_THRESHOLD = 0.75  # of the top SM clock


@dataclass
class ClockLog:
    """Wraps a sampler. Without a monitor, or where NVML will not say, clocks are NaN."""

    take: Callable[[], float]
    monitor: Monitor | None
    clocks: list[float] = field(default_factory=list)
    reasons: set[str] = field(default_factory=set)

    def __call__(self) -> float:
        seconds = self.take()
        self.clocks.append((self.monitor and self.monitor.sm_clock()) or math.nan)
        # Reasons take the driver far longer to give than a clock.
        if self.monitor and len(self.clocks) % 64 == 1:
            self.reasons.update(self.monitor.throttle_reasons() or ())
        return seconds

    def throttled(self, threshold: float) -> tuple[np.ndarray, list[str]]:
        """Which samples to set aside, and a warning if any ran slow. Never all of them."""
        highest = (self.monitor and self.monitor.max_sm_clock()) or math.nan
        slow = np.array(self.clocks) < threshold * highest
        if not slow.any():
            return slow, []
        # If most ran slow, that is the clock that the card can hold, and the rest were a burst.
        are_exceptions = (~slow).sum() >= max(LEAST_SAMPLES, slow.sum())
        outcome = "were set aside" if are_exceptions else "were kept, as too few others were taken"
        cause = f" ({', '.join(sorted(self.reasons))})" if self.reasons else ""
        advice = "Let the card cool"
        if self.reasons == {"power cap"}:
            advice = "Compare only at the same power limit"
        return slow & are_exceptions, [
            f"{slow.sum()} of {len(slow)} samples ran below {threshold:.0%} of the top SM "
            f"clock{cause} and {outcome}. {advice}, or lower throttle_threshold."
        ]
