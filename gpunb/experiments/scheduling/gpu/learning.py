"""`learn_gpu`: measures what the simulator needs to know of the card in hand."""

import dataclasses
import itertools

import numpy as np

from gpunb.device import Device
from gpunb.device.selection import require_gpu
from gpunb.errors import DeviceError
from gpunb.experiments.scheduling.gpu import launcher
from gpunb.experiments.scheduling.gpu.launcher import LAUNCH_GAP, launch_briefly
from gpunb.experiments.scheduling.gpu_spec import BY_GPC, IN_PAIRS, SINGLY, WARP, Gpu, Groups

_MOST_KERNELS = 160
_MOST_CHANNELS = 32
_ROTATIONS = 4
_TRIES = 10
_WAVE_DEPTH = 16  # blocks, which every card holds on an SM


def learn_gpu(*, device: str | Device = "auto") -> Gpu:
    """Measure a card's limits and scheduling rules, so that `simulate` can predict it.

    The limits and the sizes of the carve-outs come from the driver. Small launches find the rest:
    the order in which SMs are preferred, the limits on kernels and channels, and which of Hopper's
    rules the card follows. It takes about a second, and the card must be idle.

    TPCs and GPCs are found with thread block clusters. Before Hopper there are none, so the GPCs
    stay unknown and a TPC is taken to be the SMs that share a carve-out. The thresholds for
    larger carve-outs and the period of the lone SMs are always an H100's.

    Args:
        device: The card, such as "gpu:1". "auto" takes the default GPU.

    Returns:
        A `Gpu`, to pass to `simulate` or `will_overlap`, or to store with `run.add`.

    Raises:
        DeviceError: If there is no GPU, or other work disturbs the measurements.

    Example:
        >>> gpu = learn_gpu()
        >>> sorted(gpu.order) == list(range(gpu.sms))
        True
    """
    card = require_gpu(device, "learn_gpu")
    with card.use():
        limits = launcher.limits_of(card)
        order, carveout_groups = _order_and_carveout_groups(card, limits)
        per_tpc = len(carveout_groups) < len(order)
        has_clusters = card.capability >= (9, 0) and launcher.attribute(card, "CLUSTER_LAUNCH")
        tpcs = _cluster_groups(card, limits, 2) if has_clusters else carveout_groups
        gpcs = _cluster_groups(card, limits, 4, 5, 6, 7, 8) if has_clusters else ()
        lone = _lone_groups(card, set(order).difference(*gpcs)) if gpcs else ()
        launcher.rewind_scheduler(card)
        dealt = launch_briefly(card, {"blocks": limits.sms}).sms
        first, second = launch_briefly(card, {"blocks": 4 * limits.sms}).sms[:2]
        unlike_hopper = IN_PAIRS if first == second else SINGLY
        return dataclasses.replace(
            limits,
            order=order,
            most_kernels=_most_kernels(card),
            channels=_channels(card),
            carveout_per_tpc=per_tpc,
            roomy_carveouts=_roomy_carveouts(card, limits),
            shared_wraps=_shared_wraps(card, limits),
            numbering=BY_GPC if gpcs and tuple(dealt) != order else unlike_hopper,
            release_spread=_release_spread(card, limits, order),
            tpcs=tpcs,
            gpcs=tuple(sorted(gpcs, key=lambda gpc: min(map(dealt.index, gpc)))),
            lone=lone,
        )


def _order_and_carveout_groups(card: Device, limits: Gpu) -> tuple[tuple[int, ...], Groups]:
    """Find the order in which SMs are preferred, and the groups that share a carve-out.

    Each further block takes one more SM, and keeps a kernel that needs a larger carve-out off
    every SM of that SM's group.
    """
    order: list[int] = []
    groups: list[tuple[int, ...]] = []
    still_open = []
    for count in range(1, limits.sms + 1):
        taken, left_open = _taken_and_left_open(card, limits, count)
        order += taken.difference(order)
        if len(order) != count:
            raise DeviceError(
                f"{count} blocks did not take the SMs that {count - 1} took and one more. "
                f"Something else seems to be running on {card.name}. Try again when it is idle."
            )
        still_open.append(left_open)
    for before, after in itertools.pairwise([frozenset(order), *still_open]):
        groups += [tuple(sorted(before - after))] * bool(before - after)
    return tuple(order), tuple(sorted(groups))


def _taken_and_left_open(card: Device, limits: Gpu, count: int) -> tuple[frozenset[int], ...]:
    """The SMs that `count` blocks take, and those where the largest carve-out then still starts.

    A late second launch finds none open. The host's clock misses some such delays, so an outcome
    counts only once it has been seen twice.
    """
    small = {"blocks": count, "carveout": 0, "duration": 4e-4}
    largest = {"blocks": limits.sms, "shared": limits.shared_per_block, "duration": 5e-4}
    seen = set()
    for _ in range(_TRIES):
        found = launch_briefly(card, small, largest)
        beside = itertools.compress(found.sms[count:], found.at_once[count:])
        outcome = frozenset(found.sms[:count]), frozenset(beside)
        if found.returned[1] < small["duration"] / 2:
            if outcome in seen:
                return outcome
            seen.add(outcome)
    raise DeviceError(
        f"The same launches keep ending differently: the host stalls, or something else is running "
        f"on {card.name}. Try again when both are idle."
    )


def _cluster_groups(card: Device, limits: Gpu, *sizes: int) -> Groups:
    """A cluster of two stays within a TPC, and a larger one within a GPC."""
    groups: list[set[int]] = []
    for size, threads in itertools.product(sizes, (WARP, limits.warps_per_sm * WARP // 2)):
        kernel = {"blocks": 2 * size * limits.sms, "threads": threads}
        sms = launch_briefly(card, kernel, cluster=size).stamps["sm"]
        for joined in map(set, sms.reshape(-1, size).tolist()):
            touched = [group for group in groups if group & joined]
            groups = [*(group for group in groups if not group & joined), joined.union(*touched)]
    return tuple(sorted(tuple(sorted(group)) for group in groups))


def _lone_groups(card: Device, lone: set[int]) -> Groups:
    """The groups take turns to get block 0, so repeated launches show where each begins."""
    if not lone:
        return ()
    firsts = {launch_briefly(card, {"blocks": len(lone)}).sms[0] for _ in range(_ROTATIONS)}
    starts = np.searchsorted(sorted(lone), sorted(firsts & lone - {min(lone)}))
    return tuple(tuple(group.tolist()) for group in np.split(np.array(sorted(lone)), starts))


def _most_kernels(card: Device) -> int:
    kernel = {"blocks": 1, "duration": 10 * _MOST_KERNELS * LAUNCH_GAP}
    launch_briefly(card, *[{"blocks": 1}] * _MOST_KERNELS)  # A stream's first launch is slow.
    return int(launch_briefly(card, *[kernel] * _MOST_KERNELS).at_once.sum())


def _channels(card: Device) -> int:
    """Count the channels. A stream's second kernel blocks its channel, so one runs from each."""
    streams = range(_MOST_CHANNELS)
    kernels = [{"blocks": 1, "stream": s, "duration": 0.02} for s in streams for _ in range(2)]
    return int(launch_briefly(card, *kernels).at_once.sum())


def _release_spread(card: Device, limits: Gpu, order: tuple[int, ...]) -> float | None:
    """Launch three and a half waves. An SM that reports sooner gets more of the last half."""
    wave = limits.sms * _WAVE_DEPTH
    kernel = {"blocks": wave * 7 // 2, "threads": limits.warps_per_sm // _WAVE_DEPTH * WARP}
    shares = [
        rest.count(sm)
        for seconds in np.linspace(2e-4, 4e-4, 9).tolist()
        for rest in [launch_briefly(card, kernel | {"duration": seconds}).sms[3 * wave :]]
        for sm in order
    ]
    all_or_nothing = np.isin(shares, (0, _WAVE_DEPTH)).mean() > 0.9
    return None if all_or_nothing else round(float(np.std(shares)), 1)


def _roomy_carveouts(card: Device, limits: Gpu) -> bool:
    """Does a kernel start beside another that needs a smaller carve-out?"""
    first = {"blocks": limits.sms, "threads": limits.warps_per_sm // 4 * WARP, "duration": 2e-3}
    # An SM holds four blocks of either. Four of the first just fill the smallest carve-out.
    shared = limits.carveouts[0] // 4 - limits.shared_reserve
    second = first | {"shared": shared + limits.shared_granule}
    return bool(launch_briefly(card, first | {"shared": shared}, second).at_once.all())


def _shared_wraps(card: Device, limits: Gpu) -> bool:
    """Does a block fit when the free bytes lie at the two ends?"""
    kernels = [
        {"blocks": limits.sms, "shared": limits.carveouts[-1] * tenths // 10, "duration": seconds}
        for tenths, seconds in ((4, 2e-3), (3, 4e-3), (6, 1e-4))
    ]
    found = launch_briefly(card, *(kernel | {"carveout": 100} for kernel in kernels))
    _, middle, last = found.stamps.reshape(3, -1)
    return bool(last["start"].max() < middle["end"].min())
