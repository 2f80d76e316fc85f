"""`will_overlap`: whether kernels run at the same time, and which changes would make them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpunb import display
from gpunb.display import counted, quantity
from gpunb.errors import InputError
from gpunb.experiments.scheduling.gpus import FIRST_LOCAL_BYTES, Gpu
from gpunb.experiments.scheduling.model import reasons
from gpunb.experiments.scheduling.model.needs import needs_of
from gpunb.experiments.scheduling.model.simulation import Simulation
from gpunb.experiments.scheduling.presets import resolve_gpu
from gpunb.experiments.scheduling.scenario import Kernel, Scenario, entries_of, read_scenario
from gpunb.experiments.scheduling.simulating import play

MOST_KERNELS, MOST_BLOCKS = 8, 50_000
ENOUGH = 0.5
_FEWEST_REGISTERS = 24
# The steps of a change that are tried, besides its last. Each costs a simulation.
_RUNGS, _RUNGS_IF_LARGE, _LARGE = (0, 1, 2, 3, 5, 8, 13, 21, 34), (1,), 5000
Kernels = list[Kernel]
# Ever larger steps of one change, each in words and as the kernels that it makes.
Ladder = list[tuple[str, Kernels]]


@dataclass(frozen=True, repr=False)
class Overlap(display.Described):
    share: float  # of the time until one has ended, in which all are running
    seconds: float  # until the last has ended
    waits: list[str]
    changes: pd.DataFrame  # change, share, seconds
    device: str

    @property
    def overlaps(self) -> bool:
        return self.share >= ENOUGH

    def to_frame(self) -> pd.DataFrame:
        """The scenario as it is, and then after each change."""
        now = pd.DataFrame([("none", self.share, self.seconds)], columns=self.changes.columns)
        table = pd.concat([now, self.changes], ignore_index=True) if len(self.changes) else now
        return table.assign(source="simulated", device=self.device)

    def describe(self) -> tuple[str, dict[str, str]]:
        verdict = "yes" if self.overlaps else "hardly" if self.share else "no"
        changes = [
            f"{row.change} ({row.share:.0%} overlap, ending at {quantity(row.seconds, 's')})"
            for row in self.changes.itertuples()
        ]
        rows = {
            "overlap": f"{verdict}: all run at once for {self.share:.0%} of the time until one "
            f"ends, and the last ends at {quantity(self.seconds, 's')}"
        }
        rows |= display.numbered("wait", self.waits) | display.numbered("try", changes)
        if not (self.overlaps or changes):
            rows["try"] = "None of the changes that were tried makes room for all of them."
        rows["assumes"] = "that blocks keep their pace in company; `colocate` measures that"
        return f"Simulated, not measured, on {self.device}", rows


def will_overlap(kernels: Scenario, gpu: str | Gpu) -> Overlap:
    """Simulate a scenario and, if its kernels do not overlap, changes that might make them."""
    card, entries = resolve_gpu(gpu), entries_of(kernels)
    read = read_scenario(entries, card)
    if not 2 <= len(read) <= MOST_KERNELS or sum(k.blocks for k in read) > MOST_BLOCKS:
        raise InputError(
            f"will_overlap takes 2 to {MOST_KERNELS} kernels with up to {MOST_BLOCKS:,} blocks in "
            f"all, not {len(read)} with {sum(k.blocks for k in read):,}. `simulate` takes more."
        )
    names = [display.one_line(each.get("name", f"K{i}"), 40) for i, each in enumerate(entries)]
    blocks = play(Simulation(read, card, 0), read)
    share = overlap_share(blocks)
    found = [] if share >= ENOUGH else list(_working_changes(read, names, card))
    changes = pd.DataFrame(found, columns=["change", "share", "seconds"])
    changes = changes.sort_values("seconds", kind="stable", ignore_index=True)
    return Overlap(share, float(blocks["end"].max()), _waits(blocks, names), changes, card.name)


def overlap_share(blocks: pd.DataFrame) -> float:
    moments = np.unique(blocks[["start", "end"]])
    running = np.array(
        [
            np.sort(own["start"]).searchsorted(moments[:-1], "right")
            > np.sort(own["end"]).searchsorted(moments[:-1], "right")
            for _, own in blocks.groupby("kernel")
        ]
    )
    lengths = np.diff(moments)
    return min(
        1.0, float(running.all(axis=0) @ lengths / blocks.groupby("kernel")["end"].max().min())
    )


def _waits(blocks: pd.DataFrame, names: list[str]) -> list[str]:
    """What each kernel's first block to wait was waiting for."""
    waited = blocks[blocks["waited_for"] != ""]
    return [
        f"{names[first.kernel]}{f', from block {first.block:,} on,' if first.block else ''} "
        f"{reasons.in_words(first.waited_for, names[first.held_by])}"
        for first in waited.drop_duplicates("kernel").itertuples()
    ]


def _working_changes(
    kernels: Kernels, names: list[str], gpu: Gpu
) -> Iterator[tuple[str, float, float]]:
    """The smallest step of each change that is enough."""

    def outcome(step: tuple[str, Kernels]) -> tuple[str, float, float]:
        blocks = play(Simulation(step[1], gpu, 0), step[1])
        return step[0], overlap_share(blocks), float(blocks["end"].max())

    def works(step: tuple[str, Kernels]) -> bool:
        return outcome(step)[1] >= ENOUGH

    # Without these nothing else can help, so every other change includes them.
    needed, kernels = _unshackled(kernels)
    if needed and works(freed := (" and ".join(needed), kernels)):
        yield outcome(freed)
        return
    alone = [ladder for i in range(len(kernels)) for ladder in _ladders(kernels, i, names[i], gpu)]
    alone.append([("give every kernel a carve-out of 100%", _hospitable(kernels))])
    for ladders in (alone, [_equal_shares(kernels, gpu)]):
        # A deeper cut can fail where a slighter one works, so each step is tried.
        working = [step for ladder in ladders if (step := next(filter(works, ladder), None))]
        for words, changed in working:
            yield outcome((" and ".join([*needed, words]), changed))
        if working:
            return


def _unshackled(kernels: Kernels) -> tuple[list[str], Kernels]:
    needed, pool = [], max(FIRST_LOCAL_BYTES, kernels[0].local)
    if len({kernel.stream for kernel in kernels}) < len(kernels):
        needed.append("give each kernel a stream of its own")
    if any(kernel.local > pool for kernel in kernels):
        needed.append("launch each once beforehand, so that the pool of local memory has grown")
    return needed, [dataclasses.replace(k, stream=i, local=0) for i, k in enumerate(kernels)]


def _ladders(kernels: Kernels, index: int, name: str, gpu: Gpu) -> Iterator[Ladder]:
    own, before, after = kernels[index], kernels[:index], kernels[index + 1 :]
    rungs = _RUNGS if sum(kernel.blocks for kernel in kernels) <= _LARGE else _RUNGS_IF_LARGE

    def ladder(words: str, values: Sequence[int], change: Callable[[int], Kernel]) -> Ladder:
        steps = [value for place, value in enumerate(values) if place in (*rungs, len(values) - 1)]
        return [(words.format(name, step), [*before, change(step), *after]) for step in steps]

    if index:
        yield [(f"launch {name} first", [own, *before, *after])]
        yield ladder(
            "give {} a priority of {}",
            [gpu.highest_priority] * (own.priority > gpu.highest_priority),
            lambda priority: dataclasses.replace(own, priority=priority),
        )
    yield ladder(
        "cut {} to {} registers a thread",
        range((own.registers - 1) // 8 * 8, max(_FEWEST_REGISTERS, own.registers // 2) - 1, -8),
        lambda registers: dataclasses.replace(own, registers=registers),
    )
    yield ladder(
        "cut {} to {:,} bytes of shared memory",
        range((own.shared - 1) // 2**10 * 2**10, max(own.shared // 2 - 1, 0), -(2**10)),
        lambda shared: dataclasses.replace(own, shared=shared),
    )
    wave = gpu.sms * needs_of(own, gpu).blocks_alone
    counts = [*range(wave, 0, -gpu.sms), gpu.sms // 2]
    yield ladder(
        "do the work of {} in {:,} blocks, with a loop",
        [count for count in counts if 0 < count < own.blocks],
        lambda blocks: _in_fewer_blocks(own, blocks),
    )


def _equal_shares(kernels: Kernels, gpu: Gpu) -> Ladder:
    ladder, roomy = [], _hospitable(kernels)
    for parts in (len(kernels), 2 * len(kernels), 4 * len(kernels)):
        counts = [max(1, gpu.sms * needs_of(k, gpu).blocks_alone // parts) for k in roomy]
        changed = [
            _in_fewer_blocks(k, min(k.blocks, n)) for k, n in zip(roomy, counts, strict=True)
        ]
        sizes = ", ".join(counted(kernel.blocks, "block") for kernel in changed)
        ladder.append((f"do their work in {sizes}, with loops and a carve-out of 100%", changed))
    return ladder


def _hospitable(kernels: Kernels) -> Kernels:
    return [dataclasses.replace(kernel, carveout=100) for kernel in kernels]


def _in_fewer_blocks(kernel: Kernel, blocks: int) -> Kernel:
    """Block i does the work of blocks i, i + blocks and so on."""
    padded = np.zeros(math.ceil(kernel.blocks / blocks) * blocks, np.int64)
    padded[: kernel.blocks] = kernel.durations
    return dataclasses.replace(kernel, durations=padded.reshape(-1, blocks).sum(axis=0))
