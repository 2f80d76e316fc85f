"""The step by which a card's event timer moves, as its samples show it."""

import numpy as np

FINEST_STEP = 32e-9
# On some cards, such as the RTX A6000, times cluster on steps as long as this.
COARSEST_STEP = 1.024e-6
_LEAST_SAMPLES = 8
_LEAST_COHERENCE = 0.9


def timer_step(samples: np.ndarray) -> float:
    """The longest step on whose multiples the samples cluster, whatever was subtracted from all.

    Samples that all fall on one step show none, and give the finest.
    """
    step = COARSEST_STEP
    while step > FINEST_STEP and len(samples) >= _LEAST_SAMPLES:
        is_spread = np.ptp(np.percentile(samples, [2, 98])) > 0.75 * step
        if is_spread and abs(np.exp(2j * np.pi * samples / step).mean()) > _LEAST_COHERENCE:
            return step
        step /= 2
    return FINEST_STEP
