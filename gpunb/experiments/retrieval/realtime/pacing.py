"""How the host waits for its next frame."""

import time
from collections.abc import Callable

from gpunb.cuda import probes
from gpunb.device import Device

# MARS's figures: a sleep ends this early, and only a wait of some length begins with one.
_WAKE_EARLY, _SHORTEST_WAIT = 200e-6, 500e-6
_KEEPALIVE_INTERVAL = 2e-3


def waiter(wait: str, keepalive: bool, device: Device) -> Callable[[float], None]:
    """A function that returns once `time.perf_counter` has reached its argument."""
    clock, sleeps = time.perf_counter, wait == "sleep"
    beat = probes.empty if keepalive and device.is_gpu else lambda: None
    beat()  # so that its kernel is compiled before the first frame

    def spin_until(due: float) -> None:
        while clock() < due:
            pass

    def wait_until(due: float) -> None:
        while keepalive and (next_beat := clock() + _KEEPALIVE_INTERVAL) < due - _SHORTEST_WAIT:
            if sleeps:
                time.sleep(_KEEPALIVE_INTERVAL)
            spin_until(next_beat)
            beat()
        if sleeps and (left := due - clock()) > _SHORTEST_WAIT:
            time.sleep(left - _WAKE_EARLY)
        spin_until(due)

    return wait_until
