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
from gpunb.experiments.scheduling.gpu_spec import FIRST_LOCAL_BYTES, Gpu, resolve_gpu
from gpunb.experiments.scheduling.scenario import Kernel, Scenario, entries_of, read_scenario
from gpunb.experiments.scheduling.simulator import reasons
from gpunb.experiments.scheduling.simulator.dispatch import Simulation
from gpunb.experiments.scheduling.simulator.sm import wave_size

MOST_KERNELS, MOST_BLOCKS = 8, 50_000
ENOUGH = 0.5
_FEWEST_REGISTERS = 24
# Which steps of a change are tried, besides its last. Each costs a simulation.
_TRIED, _TRIED_IF_LARGE, _LARGE = (0, 1, 2, 3, 5, 8, 13, 21, 34), (1,), 5000
Kernels = list[Kernel]
# Ever larger steps of one change, each in words and as the kernels that it makes.
Steps = list[tuple[str, Kernels]]


@dataclass(frozen=True, repr=False)
class Overlap(display.Described):
    """The answer of `will_overlap`. All of it is simulated.

    Attributes:
        share: The fraction of the time in which all the kernels are running, counted until the
            first of them has finished.
        seconds: The time until the last kernel has finished.
        waits: A sentence for each kernel that waited, saying what held it back.
        changes: The changes that would make the kernels overlap, the quickest to finish first.
            The columns are `change`, in words, and the `share` and `seconds` that it gives.
        device: The name of the card that was simulated.

    Example:
        >>> kernel = {"blocks": 8, "threads": 256, "duration": 0.005, "stream": 0}
        >>> will_overlap([kernel, kernel], "H100").waits
        ['K1 waits for K0, which comes before it in its stream']
    """

    share: float
    seconds: float
    waits: list[str]
    changes: pd.DataFrame
    device: str

    @property
    def overlaps(self) -> bool:
        """Whether `share` is at least a half."""
        return self.share >= ENOUGH

    def to_frame(self) -> pd.DataFrame:
        """Turn the answer into a table, which is what `run.add` stores.

        Returns:
            A row for the scenario as it is, whose `change` is "none", and then the rows of
            `changes`, all with their `source` and `device`.

        Example:
            >>> kernel = {"blocks": 8, "threads": 256, "duration": 0.005, "stream": 0}
            >>> will_overlap([kernel, kernel], "H100").to_frame()["seconds"].tolist()
            [0.01, 0.005]
        """
        now = pd.DataFrame([("none", self.share, self.seconds)], columns=self.changes.columns)
        table = pd.concat([now, self.changes], ignore_index=True) if len(self.changes) else now
        return table.assign(source="simulated", device=self.device)

    def describe(self) -> tuple[str, dict[str, str]]:
        """Put the answer into words, as a notebook displays it.

        Returns:
            A title, and a dict of facts by their labels.

        Example:
            >>> kernel = {"blocks": 8, "threads": 256, "duration": 0.005}
            >>> will_overlap([kernel, kernel], "H100").describe()[0]
            'Simulated, not measured, on H100'
        """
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
    """Predict whether kernels run at the same time and, if not, find changes that would help.

    The changes that it simulates are separate streams, a launch beforehand to grow the pool of
    local memory, another launch order, a higher priority, one carve-out for all, fewer registers,
    less shared memory, and the same work in fewer blocks. Overlap alone is no gain, so compare
    the times. Blocks are assumed to run as fast together as alone.

    Args:
        kernels: A scenario, as for `simulate`, of 2 to 8 kernels with up to 50,000 blocks in all.
        gpu: "V100", "RTX2080TI", "A100", "RTX3090", "H100", or a `Gpu` such as `learn_gpu()`.

    Returns:
        An `Overlap`, which displays the verdict, what each kernel waited for, and what to try.

    Raises:
        InputError: If the scenario is too small, too large or impossible on this card.

    Example:
        >>> first = {"blocks": 132, "threads": 256, "duration": 0.005}
        >>> found = will_overlap([first, first | {"blocks": 32, "shared": 40_000}], "H100")
        >>> found.overlaps, found.changes["change"][0]
        (False, 'launch K1 first')
    """
    card, entries = resolve_gpu(gpu), entries_of(kernels)
    read = read_scenario(entries, card)
    if not 2 <= len(read) <= MOST_KERNELS or sum(k.blocks for k in read) > MOST_BLOCKS:
        raise InputError(
            f"will_overlap takes 2 to {MOST_KERNELS} kernels with up to {MOST_BLOCKS:,} blocks in "
            f"all, not {len(read)} with {sum(k.blocks for k in read):,}. `simulate` takes more."
        )
    names = [display.one_line(each.get("name", f"K{i}"), 40) for i, each in enumerate(entries)]
    blocks = Simulation(read, card, 0).run()
    share = overlap_share(blocks)
    found = [] if share >= ENOUGH else list(_working_changes(read, names, card))
    changes = pd.DataFrame(found, columns=["change", "share", "seconds"])
    changes = changes.sort_values("seconds", kind="stable", ignore_index=True)
    return Overlap(
        share, float(blocks["end"].max()), waits_in_words(blocks, names), changes, card.name
    )


def overlap_share(blocks: pd.DataFrame) -> float:
    """The fraction of the time until one kernel has finished in which all of them are running."""
    moments = np.unique(blocks[["start", "end"]])
    running = np.array(
        [
            np.sort(own["start"]).searchsorted(moments[:-1], "right")
            > np.sort(own["end"]).searchsorted(moments[:-1], "right")
            for _, own in blocks.groupby("kernel")
        ]
    )
    together = running.all(axis=0) @ np.diff(moments)
    return min(1.0, float(together / blocks.groupby("kernel")["end"].max().min()))


def waits_in_words(blocks: pd.DataFrame, names: list[str]) -> list[str]:
    """What each kernel's first block to wait was waiting for."""
    waited = blocks[blocks["waited_for"] != ""]
    return [
        f"{names[first.kernel]}{f', from block {first.block:,} on,' if first.block else ''} "
        f"waits {reasons.WORDS[first.waited_for].format(names[first.held_by])}"
        for first in waited.drop_duplicates("kernel").itertuples()
    ]


def _working_changes(
    kernels: Kernels, names: list[str], gpu: Gpu
) -> Iterator[tuple[str, float, float]]:
    """The smallest step of each change that is enough."""

    def outcome(step: tuple[str, Kernels]) -> tuple[str, float, float]:
        blocks = Simulation(step[1], gpu, 0).run()
        return step[0], overlap_share(blocks), float(blocks["end"].max())

    def works(step: tuple[str, Kernels]) -> bool:
        return outcome(step)[1] >= ENOUGH

    # Without these nothing else can help, so every other change includes them.
    needed, kernels = _without_serialisation(kernels)
    if needed and works(freed := (" and ".join(needed), kernels)):
        yield outcome(freed)
        return
    alone = [steps for i in range(len(kernels)) for steps in _changes_to(kernels, i, names[i], gpu)]
    alone.append([("give every kernel a carve-out of 100%", _with_largest_carveout(kernels))])
    for changes in (alone, [_equal_shares(kernels, gpu)]):
        # A deeper cut can fail where a slighter one works, so each step is tried.
        working = [step for steps in changes if (step := next(filter(works, steps), None))]
        for words, changed in working:
            yield outcome((" and ".join([*needed, words]), changed))
        if working:
            return


def _without_serialisation(kernels: Kernels) -> tuple[list[str], Kernels]:
    """Remove what runs kernels one after another whatever their size, and say what that took."""
    needed, pool = [], max(FIRST_LOCAL_BYTES, kernels[0].local)
    if len({kernel.stream for kernel in kernels}) < len(kernels):
        needed.append("give each kernel a stream of its own")
    if any(kernel.local > pool for kernel in kernels):
        needed.append("launch each once beforehand, so that the pool of local memory has grown")
    return needed, [dataclasses.replace(k, stream=i, local=0) for i, k in enumerate(kernels)]


def _changes_to(kernels: Kernels, index: int, name: str, gpu: Gpu) -> Iterator[Steps]:
    own, before, after = kernels[index], kernels[:index], kernels[index + 1 :]
    tried = _TRIED if sum(kernel.blocks for kernel in kernels) <= _LARGE else _TRIED_IF_LARGE

    def steps(words: str, values: Sequence[int], change: Callable[[int], Kernel]) -> Steps:
        kept = [value for place, value in enumerate(values) if place in (*tried, len(values) - 1)]
        return [(words.format(name, step), [*before, change(step), *after]) for step in kept]

    if index:
        yield [(f"launch {name} first", [own, *before, *after])]
        yield steps(
            "give {} a priority of {}",
            [gpu.highest_priority] * (own.priority > gpu.highest_priority),
            lambda priority: dataclasses.replace(own, priority=priority),
        )
    yield steps(
        "cut {} to {} registers a thread",
        range((own.registers - 1) // 8 * 8, max(_FEWEST_REGISTERS, own.registers // 2) - 1, -8),
        lambda registers: dataclasses.replace(own, registers=registers),
    )
    yield steps(
        "cut {} to {:,} bytes of shared memory",
        range((own.shared - 1) // 2**10 * 2**10, max(own.shared // 2 - 1, 0), -(2**10)),
        lambda shared: dataclasses.replace(own, shared=shared),
    )
    counts = [*range(wave_size(own, gpu), 0, -gpu.sms), gpu.sms // 2]
    yield steps(
        "do the work of {} in {:,} blocks, with a loop",
        [count for count in counts if 0 < count < own.blocks],
        lambda blocks: _in_fewer_blocks(own, blocks),
    )


def _equal_shares(kernels: Kernels, gpu: Gpu) -> Steps:
    """Shrink every grid to an equal part of the card."""
    steps, roomy = [], _with_largest_carveout(kernels)
    for parts in (len(kernels), 2 * len(kernels), 4 * len(kernels)):
        counts = [min(k.blocks, max(1, wave_size(k, gpu) // parts)) for k in roomy]
        changed = list(map(_in_fewer_blocks, roomy, counts))
        sizes = ", ".join(counted(kernel.blocks, "block") for kernel in changed)
        steps.append((f"do their work in {sizes}, with loops and a carve-out of 100%", changed))
    return steps


def _with_largest_carveout(kernels: Kernels) -> Kernels:
    return [dataclasses.replace(kernel, carveout=100) for kernel in kernels]


def _in_fewer_blocks(kernel: Kernel, blocks: int) -> Kernel:
    """Block i does the work of blocks i, i + blocks and so on."""
    padded = np.zeros(math.ceil(kernel.blocks / blocks) * blocks, np.int64)
    padded[: kernel.blocks] = kernel.durations
    return dataclasses.replace(kernel, durations=padded.reshape(-1, blocks).sum(axis=0))
