"""`Profile`: what was observed beside each stressor, and what follows from that."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from gpunb import charts, display
from gpunb.display import quantity
from gpunb.errors import InputError
from gpunb.experiments.interference.colocation import host_bound_warning
from gpunb.experiments.interference.running.timeline import HOST_BOUND

if TYPE_CHECKING:
    import altair as alt

VERSION = 1
SCHEDULER, MEMORY = "block scheduler", "memory bandwidth"
# Of two that are equally loaded, the earlier is named: traffic to memory also passes the caches.
RESOURCES = (MEMORY, "L2", "L1", "tensor cores", "FP64", "FP32 and issue slots")
# Stressors that are a train of kernels that only hold room.
LONG, FILLING, TINY = "long kernels", "filling kernels", "tiny kernels"
# A sleeping block on each SM: what the other stressors would do by merely being there.
PRESENCE = "presence"
_NOTICEABLE = 1.1
_LEAST_TWIN_EFFECT = 0.5


@dataclass(frozen=True)
class Encounter:
    """The function beside one stressor."""

    suffers: float  # the function's slowdown
    inflicts: float  # the stressor's
    twin: float = math.nan  # the stressor's, beside another of its kind
    kernel_seconds: float = math.nan  # in a train, alone
    shut_out: bool = False  # no call finished, so `suffers` is only a lower bound

    @property
    def taken(self) -> float:
        """The share of its pace that the stressor would lose, if the function kept its own."""
        return max(0.0, (1 - 1 / self.inflicts) * self.suffers)

    def of_a_twin(self, harm: float) -> float:
        return min(1.0, harm / max(self.twin - 1, _LEAST_TWIN_EFFECT))

    def turns(self, seconds: float) -> float:
        """How many kernels of the train ran in one call that takes `seconds` alone."""
        return seconds * self.suffers / (self.kernel_seconds * self.inflicts)


@dataclass(frozen=True, repr=False)
class Profile(display.Described):
    seconds: float  # of a call alone
    encounters: dict[str, Encounter]
    device: str
    ran_dry: float = 0.0
    source: str = "gpu"

    @property
    def turns(self) -> float:
        """How often a call queues for the block scheduler: about once for each kernel."""
        return max(1.0, self.encounters[LONG].turns(self.seconds))

    @property
    def occupied(self) -> float:
        """The share of the card's room and time that it takes from kernels that would fill it."""
        return min(1.0, self.encounters[FILLING].taken)

    @property
    def closed(self) -> float:
        """The share of its time in which not even a tiny kernel can start."""
        tiny = self.encounters[TINY]
        # One that waited starts at the end of each turn, however closed the turn was.
        let_in = tiny.turns(self.seconds) - self.turns * max(0.0, 1 - 1 / tiny.inflicts)
        return float(np.clip(1 - let_in * tiny.kernel_seconds / self.seconds, 0, self.occupied))

    @property
    def suffers(self) -> dict[str, float]:
        """Its slowdown under each stressor, beyond the stressor's presence. NaN if unknown."""
        presence = max(1.0, self.encounters[PRESENCE].suffers)
        known = {name: met.suffers / presence for name, met in self._met().items()}
        return {SCHEDULER: self.encounters[FILLING].suffers} | _with_unknown(known)

    @property
    def contends(self) -> dict[str, float]:
        """For each resource, the harm that went both ways, from 0 to that of the stressor's twin.

        A stressor can be slowed through any resource. Harm both ways points at its own.
        """
        suffers = self.suffers
        return _with_unknown(
            {
                name: met.of_a_twin(min(met.taken, max(0.0, suffers[name] - 1)))
                for name, met in self._met().items()
                if not met.shut_out
            }
        )

    @property
    def presses(self) -> dict[str, float]:
        """Its demand for each resource, from 0 to the stressor's own, which is 1."""
        demands = {SCHEDULER: self.occupied} | self.contends
        if not math.isnan(demands[MEMORY]):
            # Memory serves whoever has more loads in flight, so a heavy user may lose nothing.
            met, presence = self.encounters[MEMORY], max(1.0, self.encounters[PRESENCE].inflicts)
            beyond_presence = dataclasses.replace(met, inflicts=met.inflicts / presence)
            demands[MEMORY] = met.of_a_twin(beyond_presence.taken)
        return demands

    @property
    def warnings(self) -> list[str]:
        doubts = [host_bound_warning("fn", self.ran_dry)] if self.ran_dry > HOST_BOUND else []
        shut_out = [name for name, met in self.encounters.items() if met.shut_out]
        if PRESENCE in shut_out:
            doubts.append(
                "No call finished beside even one small block on each SM. It needs whole SMs, or "
                "waits for the whole device, so only the block scheduler is profiled."
            )
        elif shut_out:
            doubts.append(
                f"No call finished beside the stressor of {', '.join(shut_out)}. Its slowdown "
                "there is a lower bound, and its pressure is unknown."
            )
        return doubts

    def in_words(self) -> str:
        suffers, presses = (
            sorted(((v, name) for name, v in values.items() if name != SCHEDULER and v >= least))
            for values, least in ((self.suffers, _NOTICEABLE), (self.presses, 0.25))
        )
        sentences = [
            f"A call takes {quantity(self.seconds, 's')} alone, in about "
            f"{display.counted(round(self.turns), 'turn')} at the block scheduler.",
            f"It occupies {self.occupied:.0%} of the card, and keeps every other kernel waiting "
            f"for {self.closed:.0%} of its time.",
        ]
        if self._met():
            hurt = ", ".join(f"{name} ({value:.1f}×)" for value, name in suffers[::-1][:3])
            loaded = ", ".join(f"{name} ({value:.0%})" for value, name in presses[::-1][:3])
            sentences += [
                f"It suffers most from {hurt}." if hurt else "No stressor slows it by a tenth.",
                f"It presses most on {loaded}." if loaded else "It presses hard on nothing else.",
            ]
        return " ".join(sentences)

    def describe(self) -> tuple[str, dict[str, str]]:
        warnings = display.numbered("warning", self.warnings)
        return f"Profile ({self.source}: {self.device})", {"in words": self.in_words()} | warnings

    def chart(self) -> "alt.TopLevelMixin":
        from gpunb.experiments.interference.profile_charts import profile_chart

        return profile_chart(self)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        charts.show(self.chart())

    def to_frame(self) -> pd.DataFrame:
        """A row for each stressor. `from_frame` reads it back, also from a record."""
        rows = [{"stressor": k} | dataclasses.asdict(met) for k, met in self.encounters.items()]
        common = {key: getattr(self, key) for key in ("seconds", "ran_dry", "device", "source")}
        return pd.DataFrame(rows).assign(**common, profile_version=VERSION)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Profile":
        fields = [field.name for field in dataclasses.fields(Encounter)]
        needed = ["profile_version", "stressor", "seconds", "ran_dry", "device", "source", *fields]
        if "profile_version" in frame and (frame["profile_version"] > VERSION).any():
            raise InputError("This profile is from a later gpunb. Update gpunb to read it.")
        if missing := [column for column in needed if column not in frame]:
            raise InputError(f"This is not the table of a profile: it lacks {missing[0]!r}.")
        if frame["stressor"].duplicated().any():
            raise InputError("The table holds several profiles. Select the rows of one.")
        rows = {row["stressor"]: row for row in frame.to_dict("records")}
        if missing := [name for name in (LONG, FILLING, TINY, PRESENCE) if name not in rows]:
            raise InputError(f"The profile lacks the row of {missing[0]!r}. Select all its rows.")
        encounters = {name: Encounter(*(row[key] for key in fields)) for name, row in rows.items()}
        first = rows[LONG]
        return cls(first["seconds"], encounters, first["device"], first["ran_dry"], first["source"])

    def _met(self) -> dict[str, Encounter]:
        return {name: self.encounters[name] for name in RESOURCES if name in self.encounters}


def _with_unknown(known: dict[str, float]) -> dict[str, float]:
    return dict.fromkeys(RESOURCES, math.nan) | known
