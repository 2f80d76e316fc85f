"""Which block index goes to which of the SMs that were chosen.

The SMs come in rounds. A round has those that had equal room, in the order that breaks ties.
"""

import itertools
import math
from collections import Counter

from gpunb.experiments.scheduling.gpus import BY_GPC, IN_PAIRS, Gpu

# While like rounds go out, the lone SMs are served once in this many turns of a GPC.
_LONE_PERIOD = 6


class Numbering:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._gpc_of = {sm: gpc for gpc, sms in enumerate(gpu.gpcs) for sm in sms}
        self._lone_of = {sm: group for group, sms in enumerate(gpu.lone) for sm in sms}
        self._next_gpc = self._next_lone = 0

    def sms_by_index(self, rounds: list[list[int]], on_idle_card: bool) -> list[int]:
        if self._gpu.numbering == BY_GPC:
            batches = itertools.groupby(rounds)
            return [sm for sms, like in batches for sm in self._by_gpc(sms, len(list(like)))]
        singly = list(itertools.chain.from_iterable(rounds))
        return (
            self._in_pairs(singly) if self._gpu.numbering == IN_PAIRS and on_idle_card else singly
        )

    def _in_pairs(self, singly: list[int]) -> list[int]:
        order, beyond = self._gpu.order, len(singly) - 2 * self._gpu.sms
        pairs = math.ceil(beyond / 2) - 1 if beyond > 4 else 0
        paired = [order[pick % len(order)] for pick in range(pairs) for _ in range(2)]
        served, rest = Counter(paired), []
        for sm in singly:
            served[sm] -= 1
            if served[sm] < 0:
                rest.append(sm)
        return paired + rest

    def _by_gpc(self, sms: list[int], rounds: int) -> list[int]:
        lone = _grouped(sms, self._lone_of, self._next_lone)
        # With no lone SM to serve first, one GPC's turn is skipped.
        gpcs = _grouped(sms, self._gpc_of, (self._next_gpc + (not lone)) % len(self._gpu.gpcs))
        turns = [(place, gpc) for place, gpc in enumerate(gpcs * rounds)]
        if gpcs:
            self._next_gpc = self._gpc_of[gpcs[-1][0]] + 1
        if lone:
            self._next_lone = (self._next_lone + rounds) % len(self._gpu.lone)
            places = (_LONE_PERIOD * each - 1 for each in range(rounds))
            turns = [(place, group) for place in places for group in lone] + turns
        return [sm for _, group in sorted(turns, key=lambda turn: turn[0]) for sm in group]


def _grouped(sms: list[int], group_of: dict[int, int], first: int) -> list[list[int]]:
    """The groups in turn from `first`, each with its SMs in ascending order."""
    groups: dict[int, list[int]] = {}
    for sm in sorted(sms):
        if sm in group_of:
            groups.setdefault(group_of[sm], []).append(sm)
    return [groups[group] for group in sorted(groups, key=lambda group: (group < first, group))]
