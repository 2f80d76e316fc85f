"""Hopper's scheduler remembers whose turn is next. This puts it where the simulator starts."""

import functools
from typing import Any

from gpunb.device import Device
from gpunb.experiments.scheduling.hardware.launching import Launched, launch
from gpunb.experiments.scheduling.hardware.limits import limits_of
from gpunb.experiments.scheduling.scenario import read_scenario

# Long enough for all that have room to start before one ends.
BRIEF = 1e-4


def launch_briefly(card: Device, *kernels: dict[str, Any], cluster: int = 1) -> Launched:
    defaults = {"threads": 32, "registers": 1, "duration": BRIEF}
    return launch(read_scenario([defaults | each for each in kernels], limits_of(card)), cluster)


def settle(card: Device) -> None:
    """SM 0's GPC has had the last turn, and the lone SMs are about to go in ascending order."""
    kernel = {"blocks": _blocks_to_reach_sm_0(card)}
    first, second = (launch_briefly(card, kernel).sms for _ in range(2))
    if first > second:
        launch_briefly(card, kernel)


@functools.cache
def _blocks_to_reach_sm_0(card: Device) -> int:
    counts = range(1, limits_of(card).sms + 1)
    return next((n for n in counts if 0 in launch_briefly(card, {"blocks": n}).sms), 1)
