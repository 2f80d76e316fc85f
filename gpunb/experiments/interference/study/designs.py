"""The ten experiments: which two jobs each runs and what it varies, sized from the card."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpunb.device.selection import pytorch_has_gpu
from gpunb.display import counted
from gpunb.errors import InputError, suggest
from gpunb.experiments.interference.gpu.stress import SCHEDULER_THREADS, WARP, Sizes, Stress

# A premise says how the two jobs must have run for a sample to count.
SHARED = "shared"  # at the same time, with blocks of both on every SM
SPLIT = "split"  # at the same time, with no SM in common
QUEUED = "queued"  # launched together, on a card that either one fills
COVERED = "covered"  # all of b's blocks ran for as long as a, whose placement is unverified

PIPELINES = ("auto", "fp64", "int32")
_KIB, _MIB = 2**10, 2**20


@dataclass(frozen=True)
class Product:
    """A library's float32 product of two square matrices."""

    library: str
    side: int


@dataclass(frozen=True)
class Pairing:
    """One point of an experiment: its label, its two jobs, and how they must run."""

    point: str
    a: Stress | Product
    b: Stress
    premise: str
    sms: int = 0  # of each one's partition; 0 for none
    alone_unconfined: bool = False  # whether a job that runs alone gets the whole card


@dataclass(frozen=True)
class Setting:
    """What the designs need to know of the card and of the user's choices."""

    sizes: Sizes
    half: int  # SMs in each of two partitions
    pipeline: str = "auto"


def chosen(names: list[str]) -> list[str]:
    """Check a list of experiments' names, and put it in running order. "all" gives all ten."""
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in ("all", *DESIGNS):
            raise InputError(f"No experiment is named {name!r}. {suggest(name, ['all', *DESIGNS])}")
    return [name for name in DESIGNS if name in names or "all" in names]


def _twins(point: str, stress: Stress, premise: str, sms: int = 0) -> Pairing:
    return Pairing(point, stress, stress, premise, sms)


def _scheduler(setting: Setting) -> Iterator[Pairing]:
    sizes = setting.sizes
    yield _twins("half of each SM", Stress("sleep", sizes.sms, sizes.half_an_sm), SHARED)
    yield _twins("all of each SM", Stress("sleep", 2 * sizes.sms, sizes.half_an_sm), QUEUED)


def _l2(setting: Setting) -> Iterator[Pairing]:
    # The pair touches four arrays, so the steps are finest around a quarter of L2.
    for share in (1, 2, 4, 6, 8, 10, 12, 16, 20, 26):
        size = setting.sizes.l2_bytes * share // 32 // _KIB * _KIB
        copy = Stress("copy_words", setting.half, setting.sizes.half_an_sm, size)
        yield _twins(f"{size / _MIB:.3g} MiB", copy, SPLIT, setting.half)


def _bandwidth(setting: Setting) -> Iterator[Pairing]:
    sizes = setting.sizes
    for blocks in sorted(
        {max(1, setting.half * sixteenths // 16) for sixteenths in (1, 4, 8, 16, 32)}
    ):
        copy = Stress("copy_wide", blocks, sizes.half_an_sm, sizes.uncached_bytes)
        yield _twins(counted(blocks, "block"), copy, SPLIT, setting.half)


def _l1(setting: Setting) -> Iterator[Pairing]:
    for share in (2, 4, 6, 7, 8, 9, 10, 12, 14, 20):
        size = setting.sizes.l1_bytes * share // 16
        reader = Stress("reread", setting.sizes.sms, 2 * WARP, size)
        yield _twins(f"{size // _KIB} KiB", reader, SHARED)


def _issue(setting: Setting) -> Iterator[Pairing]:
    sizes = setting.sizes
    for chains, warps in ((1, 4), (2, 4), (3, 4), (4, 4), (4, 8)):
        multiply = Stress(f"multiply_fp32_{chains}", sizes.sms, warps * WARP)
        yield Pairing(f"{chains} × {warps} warps", multiply, _slow_copy(sizes), SHARED)


def _pipeline(setting: Setting) -> Iterator[Pairing]:
    kind = setting.pipeline
    if kind == "auto":  # One chain saturates a weak FP64 pipeline, which leaves nothing to see.
        kind = "fp64" if setting.sizes.fp32_per_fp64 <= 2 else "int32"
    for chains in (1, 2, 3, 4):
        multiply = Stress(f"multiply_{kind}_{chains}", setting.sizes.sms, SCHEDULER_THREADS)
        yield _twins(f"{chains} × {kind}", multiply, SHARED)


def _matmul(setting: Setting) -> Iterator[Pairing]:
    aggressor = Stress("fma_fp32_4", setting.sizes.sms, SCHEDULER_THREADS, hospitable=True)
    for library in ["CuPy", *["PyTorch"] * pytorch_has_gpu()]:
        for side in (512, 1024, 2048):
            yield Pairing(f"{library} {side}", Product(library, side), aggressor, COVERED)


def _utilisation(_: Setting) -> Iterator[Pairing]:
    yield _twins("one block each", ONE_BLOCK, SPLIT)


def _occupancy(setting: Setting) -> Iterator[Pairing]:
    sizes = setting.sizes
    occupancy = sizes.small_block_occupancy
    multiply = Stress("multiply_fp32_4", sizes.sms, SCHEDULER_THREADS)
    yield _twins("on shared SMs", multiply, SHARED)
    share = max(1, round(occupancy * sizes.sms))
    yield Pairing(f"on {occupancy:.1%} of the SMs", multiply, multiply, SPLIT, share, True)


def _complementarity(setting: Setting) -> Iterator[Pairing]:
    multiply = Stress("multiply_fp32_4", setting.sizes.sms, setting.sizes.half_an_sm)
    yield Pairing("half of each SM", multiply, _slow_copy(setting.sizes), SHARED)


def _slow_copy(sizes: Sizes) -> Stress:
    return Stress("copy_words", sizes.sms, sizes.half_an_sm, sizes.uncached_bytes)


def whole_card_copy(sizes: Sizes) -> Stress:
    return Stress("copy_wide", 2 * sizes.sms, sizes.half_an_sm, sizes.uncached_bytes)


ONE_BLOCK = Stress("multiply_fp32_4", 1, 1024)
DESIGNS: dict[str, Callable[[Setting], Iterator[Pairing]]] = {
    "scheduler": _scheduler,
    "l2": _l2,
    "bandwidth": _bandwidth,
    "l1": _l1,
    "issue": _issue,
    "pipeline": _pipeline,
    "matmul": _matmul,
    "utilisation": _utilisation,
    "occupancy": _occupancy,
    "complementarity": _complementarity,
}
