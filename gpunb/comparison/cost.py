"""A figure that a run has only one of, and of which less is better."""

import math
from dataclasses import dataclass

import pandas as pd

from gpunb.display import Described, byte_size, quantity
from gpunb.errors import InputError, real_number

HOST_NOISE = 0.05
COLUMNS = ["cost", "unit", "noise", "margin"]


@dataclass(frozen=True, init=False, repr=False)
class Cost(Described):
    """A single figure of which less is better, such as the time of a whole fit, or its loss.

    Record it with `run.add(name, cost)`. `gpunb compare` then calls a lower value FAST and a higher
    one SLOW, using the `noise` and `margin` of the base. The arguments become attributes.

    Args:
        value: The figure, which must be above 0.
        unit: "s" for seconds, "B" for bytes, or any other text.
        noise: Its relative standard deviation between reruns, which is assumed for a side that
            has only one run. Give 0 for a figure that repeats exactly.
        margin: A relative change smaller than this counts as none. None takes the comparison's.

    Raises:
        InputError: If the value is not above 0, or `noise` or `margin` is outside 0 to 1.

    Example:
        >>> fit = Cost(12.5, unit="s")
        >>> loss = Cost(0.031, noise=0, margin=0.001)
    """

    value: float
    unit: str
    noise: float
    margin: float | None

    def __init__(
        self,
        value: float,
        *,
        unit: str = "",
        noise: float = HOST_NOISE,
        margin: float | None = None,
    ) -> None:
        if real_number("A cost", value, 0) == 0:
            raise InputError("A cost must be above 0, since costs are compared by their ratio.")
        vars(self).update(
            value=float(value),
            unit=str(unit),
            noise=real_number("noise", noise, 0, 1),
            margin=None if margin is None else real_number("margin", margin, 0, 1),
        )

    def to_frame(self) -> pd.DataFrame:
        """The one-row DataFrame that a record stores: cost, unit, noise and margin."""
        margin = math.nan if self.margin is None else self.margin
        return pd.DataFrame([(self.value, self.unit, self.noise, margin)], columns=COLUMNS)

    def describe(self) -> tuple[str, dict[str, str]]:
        """The title and the rows of text that a notebook displays."""
        return in_unit(self.value, self.unit), {"noise between reruns": f"{self.noise:.1%}"}


def in_unit(value: float, unit: str) -> str:
    if unit == "s":
        return quantity(value, unit)
    return byte_size(round(value)) if unit == "B" else f"{value:.6g} {unit}".strip()
