"""The fourteen tests of nicolaswilde/thread-block-scheduling, sized from the card.

Each test is a scenario, and a way to read an answer from its table of blocks, whether that was
measured or simulated. Durations here are multiples of the notebook's `unit`. The notebook writes
the same kernels out, and these tell whether a reader has edited them.

The launches have the original's shapes. Test 2 runs its twenty grids in one stream, test 7 runs its
grid three times, and test 11 asks for local memory where the original spills registers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpunb.errors import InputError
from gpunb.experiments.scheduling.gpu_spec import WARP, Gpu

Kernels = list[dict[str, Any]]
_KIB = 2**10


@dataclass(frozen=True)
class Question:
    """One test of the scheduler.

    Attributes:
        text: The question.
        kernels: Gives the scenario for a card, with durations in units.
        read: Gives the answer in words, from a table of blocks and the card.
        published: The answer on a V100, an RTX 2080 Ti, an A100 and an RTX 3090.
    """

    text: str
    kernels: Callable[[Gpu], Kernels]
    read: Callable[[pd.DataFrame, Gpu], str]
    published: str

    def scenario(self, gpu: Gpu, unit: float) -> Kernels:
        """Give the test's kernels for the card `gpu`, with a unit of `unit` seconds."""
        return [
            {
                key: value * unit if key.endswith("duration") else value
                for key, value in each.items()
            }
            for each in self.kernels(gpu)
        ]


def chosen(tests: object) -> list[int]:
    """Give the sorted numbers of the `tests`, which are a number, "all", or a list of those."""
    given = tests if isinstance(tests, list | tuple) else [tests]
    names = [str(test).strip() for test in given]
    for name in names:
        if name not in ("all", *map(str, QUESTIONS)):
            raise InputError(f"There is no test {name!r}. Choose from 1 to 14, or all.")
    return [number for number in QUESTIONS if str(number) in names or "all" in names]


def _kernel(blocks: int, threads: int, registers: int = 32, **more: Any) -> dict[str, Any]:
    return {"blocks": blocks, "threads": threads, "registers": registers, "duration": 1} | more


def _filling(gpu: Gpu) -> int:
    """As many blocks of 1,024 threads as fit."""
    return gpu.sms * (gpu.warps_per_sm // 32)


def _twenty_sizes(gpu: Gpu) -> Kernels:
    n = gpu.sms
    sizes = [2 * n, *range(2 * n + 4, 2 * n + 9), *range(3 * n - 2, 3 * n + 3)]
    sizes += [*range(4 * n - 2, 4 * n + 3), 5 * n, 6 * n, 7 * n, 8 * n]
    return [_kernel(size, 32, stream=0) for size in sizes]


def _four_in_three_streams(gpu: Gpu, priority: int) -> Kernels:
    kernel = _kernel(_filling(gpu), 1024)
    return [kernel | {"stream": 0, "priority": priority}] * 2 + [kernel] * 2


def _with_holes(gpu: Gpu, small: dict[str, int], large: dict[str, int]) -> Kernels:
    """Eight kernels, of which every other ends early, and one as large as the four holes."""
    eight = [_kernel(gpu.sms, **small, duration=1 + index % 2) for index in range(8)]
    return [*eight, _kernel(gpu.sms, **large)]


def _shared_holes(gpu: Gpu) -> Kernels:
    kib = gpu.carveouts[-1] // _KIB
    small, large = ({"threads": 32, "shared": (kib // part - 1) * _KIB} for part in (8, 2))
    return _with_holes(gpu, small, large)


def _starts(blocks: pd.DataFrame) -> pd.Series:
    """When each kernel started, in whole multiples of the shortest block."""
    unit = (blocks["end"] - blocks["start"]).min()
    return (blocks.groupby("kernel")["start"].min() / unit).round().astype(int)


def _by_last_start(*answers: str) -> Callable[[pd.DataFrame, Gpu], str]:
    """The answers for when the last kernel starts at 0, 1 and so on."""
    return lambda blocks, _: answers[min(_starts(blocks).iloc[-1], len(answers) - 1)]


def _shares(blocks: pd.DataFrame, gpu: Gpu) -> str:
    counts = pd.crosstab(blocks["kernel"], blocks["sm"])
    even = counts.shape[1] == gpu.sms and (counts.max(axis=1) - counts.min(axis=1) <= 1).all()
    return (
        "Yes: the shares differ by one block at most"
        if even
        else "No: the shares differ by two blocks or more"
    )


def _order(blocks: pd.DataFrame, _: Gpu) -> str:
    return ", ".join(f"K{kernel}" for kernel in _starts(blocks).sort_values(kind="stable").index)


def _at_once(blocks: pd.DataFrame, _: Gpu) -> str:
    starts = _starts(blocks)
    return f"{(starts == 0).sum()} kernels{'' if starts.any() else ' or more'}"


def _sm_order(blocks: pd.DataFrame, gpu: Gpu) -> str:
    orders = {tuple(sms) for _, sms in blocks.groupby("kernel")["sm"]}
    if orders == {(*range(0, gpu.sms, 2), *range(1, gpu.sms, 2))}:
        return "The even SMs, then the odd"
    return "Not the even SMs and then the odd, " + (
        "and the order changes between launches" if len(orders) > 1 else "but always the same order"
    )


def _most_room(blocks: pd.DataFrame, gpu: Gpu) -> str:
    first, _, last = (set(sms) for _, sms in blocks.groupby("kernel")["sm"])
    return (
        "Beside K0, as round-robin would place it" if last <= first else "Where there is most room"
    )


def _rounding(blocks: pd.DataFrame, gpu: Gpu) -> str:
    second = blocks[blocks["kernel"] == 1]
    at_once = second[second["start"] < second["end"].min()]["sm"].value_counts().max()
    unrounded = gpu.registers_per_sm // (352 * 41)
    if gpu.warps_per_sm * WARP // 352 < unrounded:
        return "It cannot be seen: warp slots run out first"
    return (
        "Yes: fewer blocks fit than 41 registers a thread would allow"
        if at_once < unrounded
        else "No"
    )


QUESTIONS = {
    1: Question(
        "Are blocks dispatched singly?",
        lambda g: [_kernel(_filling(g), 1024, duration=2, last_block_duration=1), _kernel(2, 1024)],
        _by_last_start(
            "K1 did not wait", "Yes: K1 takes the one free slot", "No: K1 waits for two free slots"
        ),
        "Yes: K1 takes the one free slot",
    ),
    2: Question(
        "Does every streaming multiprocessor (SM) get an equal share of a kernel's blocks?",
        _twenty_sizes,
        _shares,
        "Yes: the shares differ by one block at most",
    ),
    3: Question(
        "Can a small kernel overtake one that is waiting?",
        lambda g: [_kernel(_filling(g) + 1, 992), _kernel(1, 32)],
        _by_last_start("Yes", "No: K1 waits although it would fit"),
        "No: K1 waits although it would fit",
    ),
    4: Question(
        "In which order do kernels run, if K0 and K1 share a stream?",
        lambda g: _four_in_three_streams(g, 0),
        _order,
        "K0, K2, K3, K1",
    ),
    5: Question(
        "In which order do they run, if K0 and K1's stream has the highest priority?",
        lambda g: _four_in_three_streams(g, g.highest_priority),
        _order,
        "K0, K2, K1, K3",
    ),
    6: Question(
        "How many kernels run at once?",
        lambda _: [_kernel(1, 32, duration=4)] * 129,  # Longer, since so many launches take time.
        _at_once,
        "128 kernels",
    ),
    7: Question(
        "In which order do blocks go to the streaming multiprocessors (SMs)?",
        lambda g: [_kernel(g.sms, 32, stream=0)] * 3,
        _sm_order,
        "The even SMs, then the odd",
    ),
    8: Question(
        "Where does a block go when every streaming multiprocessor (SM) is busy?",
        lambda g: [
            _kernel(g.sms // 2, 256, 128),
            _kernel(g.sms // 2, 128, 128),
            _kernel(1, 128, 128),
        ],
        _most_room,
        "Where there is most room",
    ),
    9: Question(
        "Are registers rounded up?",
        lambda g: [_kernel(4 * g.sms, 320, 41), _kernel(4 * g.sms, 352, 41)],
        _rounding,
        "Yes: fewer blocks fit than 41 registers a thread would allow",
    ),
    10: Question(
        "Do registers fragment?",
        lambda g: _with_holes(
            g, {"threads": 128, "registers": 64}, {"threads": 128, "registers": 255}
        ),
        _by_last_start("K8 did not wait", "No: K8 uses four separate gaps", "Yes"),
        "No: K8 uses four separate gaps",
    ),
    11: Question(
        "Does a need for more local memory hold a launch back?",
        lambda _: [_kernel(1, 1), _kernel(1, 1, local=2 * _KIB)],
        _by_last_start("No", "Yes: K1 waits on an almost empty card"),
        "Yes: K1 waits on an almost empty card",
    ),
    12: Question(
        "Are the registers of a streaming multiprocessor (SM) partitioned?",
        lambda g: [
            _kernel(g.sms, *each) for each in ((128, 32), (160, 128), (128, 64), (128, 224))
        ],
        _by_last_start("No", "Yes: K3 waits although enough registers are free"),
        "Yes: K3 waits although enough registers are free",
    ),
    13: Question(
        "Must an idle streaming multiprocessor (SM) keep its neighbour's carve-out?",
        lambda g: [_kernel(g.sms // 2, 1), _kernel(g.sms // 2, 1, shared=_KIB)],
        _by_last_start("No: K1 starts at once", "Yes: K1 waits with half of the SMs idle"),
        "Yes: K1 waits with half of the SMs idle",
    ),
    14: Question(
        "Does shared memory fragment?",
        _shared_holes,
        _by_last_start(
            "K8 did not wait", "No", "Yes: K8 waits although enough shared memory is free"
        ),
        "Yes: K8 waits although enough shared memory is free",
    ),
}
