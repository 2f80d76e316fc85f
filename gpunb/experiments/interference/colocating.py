"""`colocate`: runs two functions alone and together, in rounds."""

from gpunb.device import Device
from gpunb.device.memory import held_gpu_memory, peak_gpu_memory
from gpunb.device.selection import require_gpu
from gpunb.errors import InputError, real_number, require_functions, suggest
from gpunb.experiments.interference.colocation import JOBS, Colocation, Round
from gpunb.experiments.interference.kernels.stress import Sizes
from gpunb.experiments.interference.running.feeding import Tenant, keep_busy
from gpunb.experiments.interference.running.lanes import Lane, shared_lanes, split_lanes
from gpunb.experiments.interference.running.timeline import Calls
from gpunb.timing.gpu import Work

PLACEMENTS = ("shared", "split")
LONGEST = 60.0
_ORDERS = "abbaab"
_SHARE_TOGETHER = 0.6


def colocate(
    fn_a: Work,
    fn_b: Work,
    *,
    sms: str = "shared",
    max_time: float = 1.0,
    device: str | Device = "auto",
) -> Colocation:
    """Measure how two CuPy or PyTorch functions slow each other, while both are kept busy.

    Each is called in a thread of its own, and must launch on the current stream.
    sms: "shared", or "split" to give each half of the SMs.
    max_time: about how many seconds to measure. Slow calls take longer.
    """
    require_functions(fn_a=fn_a, fn_b=fn_b)
    if sms not in PLACEMENTS:
        raise InputError(f"sms cannot be {sms!r}. {suggest(sms, PLACEMENTS)}")
    seconds = real_number("max_time", max_time, 0, LONGEST) / len(_ORDERS)
    card = require_gpu(device, "colocate")

    def move_in(lanes: tuple[Lane, ...]) -> list[Tenant]:
        return list(map(Tenant.move_in, ("fn_a", "fn_b"), (fn_a, fn_b), lanes))

    with card.use():
        halves = move_in(split_lanes(card, Sizes.of(card).sms // 2)) if sms == "split" else None
        whole = move_in(shared_lanes(card))
        working = _working_bytes(whole[0]), _working_bytes(whole[1])
        keep_busy(halves or whole, seconds / 3)  # Until the clocks have risen.
        rounds = [_round(first, whole, halves, seconds) for first in _ORDERS]
        split = (halves[0].lane.sms, halves[1].lane.sms) if halves else None
        return Colocation(rounds, card.name, split, working, held_gpu_memory(card.ordinal))


def _round(first: str, whole: list[Tenant], halves: list[Tenant] | None, seconds: float) -> Round:
    def alone(tenants: list[Tenant]) -> list[Calls]:
        share = (1 - _SHARE_TOGETHER) / (4 if halves else 2)
        return [keep_busy([tenant], share * seconds)[0] for tenant in tenants]

    step = 1 if first == JOBS[0] else -1
    together = keep_busy((halves or whole)[::step], _SHARE_TOGETHER * seconds)[::step]
    return Round(first, alone(whole), together, alone(halves) if halves else None)


def _working_bytes(tenant: Tenant) -> int:
    lane = tenant.lane
    return lane.submit(lambda: peak_gpu_memory(tenant.fn, lane.card.ordinal)).result()
