"""The most that a card can move and compute, and why a measured rate can seem to pass that."""

from dataclasses import dataclass

from gpunb.device.info import attribute, monitor_for, peak_bandwidth
from gpunb.device.selection import Device
from gpunb.display import byte_size, quantity

# Dense 8-bit operations of one SM's tensor cores in a cycle, by compute capability.
_OPERATIONS = {(7, 5): 2048, (8, 0): 4096, (8, 6): 2048, (8, 9): 2048, (9, 0): 8192, (12, 0): 2048}
_MOST_OPERATIONS = 16384


@dataclass(frozen=True)
class Limits:
    """A limit is None where the driver does not tell it."""

    bytes_per_second: float | None
    flops_per_second: float | None
    l2_bytes: int

    @classmethod
    def of(cls, card: Device) -> "Limits":
        cycles = (monitor_for(card).max_sm_clock() or 0) * (
            attribute(card, "MULTIPROCESSOR_COUNT") or 0
        )
        operations = cycles * _OPERATIONS.get(card.capability, _MOST_OPERATIONS)
        return cls(peak_bandwidth(card), operations or None, attribute(card, "L2_CACHE_SIZE") or 0)

    def bandwidth_note(self, bytes_moved: float, seconds: float, is_cold: bool) -> list[str]:
        peak = self.bytes_per_second
        if not peak or bytes_moved <= peak * seconds:
            return []
        cache = f"the {byte_size(self.l2_bytes)} L2 cache"
        # A warm cache can spare a read and a write of every byte in it.
        if bytes_moved - peak * seconds > self.l2_bytes * (1 if is_cold else 2):
            why = (
                f"That is more than {cache} explains, unless bytes_moved counts data that is read "
                "twice. Check it, and that the function does all its work."
            )
        else:
            cause = "writes are still in" if is_cold else "data stays in"
            why = (
                f"Probably its {cause} {cache} when the call ends. For the memory's own rate, use "
                "data many times that size."
            )
        rate = quantity(bytes_moved / seconds, "B/s")
        return [f"{rate} is above the memory's peak of {quantity(peak, 'B/s')}. {why}"]

    def arithmetic_note(self, flops: float, seconds: float) -> list[str]:
        peak = self.flops_per_second
        if not peak or flops <= peak * seconds:
            return []
        return [
            f"{quantity(flops / seconds, 'FLOP/s')} is above the card's peak of "
            f"{quantity(peak, 'FLOP/s')} for dense 8-bit numbers. Unless the data is sparse or "
            "narrower, flops counts work that the function does not do. Check both."
        ]
