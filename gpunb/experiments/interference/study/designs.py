"""The ten experiments: which two jobs each runs and what it varies, sized from the card.

The notebook has the same designs in its cells. These serve the released notebook, and tell an
edited design from its original.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gpunb.device.peers import pytorch_has_gpu
from gpunb.display import counted
from gpunb.errors import InputError, suggest, whole_number
from gpunb.experiments.interference.gpu.disassembly import CLAIMS
from gpunb.experiments.interference.gpu.stress import SCHEDULER_THREADS, WARP, Sizes, Stress
from gpunb.inputs.names import repeated_names

# A premise says how the two jobs must have run for a sample to count.
SHARED = "shared"  # at the same time, with blocks of both on every SM
SPLIT = "split"  # at the same time, with no SM in common
QUEUED = "queued"  # launched together, on a card that either one fills
COVERED = "covered"  # all of b's blocks ran for as long as a, whose placement is unverified
PREMISES = (SHARED, SPLIT, QUEUED, COVERED)

LIBRARIES = ("CuPy", "PyTorch")
PIPELINES = ("auto", "fp64", "int32")
_KIB, _MIB = 2**10, 2**20
_QUAD = 16  # bytes, which a kernel may load at once
_LARGEST_ARRAY = 2**32  # bytes; the kernels count words in 32 bits


@dataclass(frozen=True)
class Product:
    """A library's float32 product of two square matrices."""

    library: str
    side: int

    def __post_init__(self) -> None:
        _require_one_of("library", self.library, LIBRARIES)
        whole_number("side", self.side, 1)


@dataclass(frozen=True)
class Pairing:
    """One point of an experiment: its label, its two jobs, and how they must run.

    Attributes:
        point: Its label, which no other point of the experiment may have.
        a: A stress kernel, or a library's product.
        b: A stress kernel.
        premise: What a sample must prove to count. "shared": both ran at once on the same
            streaming multiprocessors (SMs). "split": both ran at once, with no SM in common.
            "queued": they were launched together, and either may wait for room. "covered": b ran
            for as long as a, which is a `Product`.
        sms: How many SMs of its own each job gets, as nearly as the card allows. With 0, both may
            use them all.
        alone_unconfined: Whether a job gets the whole card when it runs alone, in spite of `sms`.
    """

    point: str
    a: Stress | Product
    b: Stress
    premise: str
    sms: int = 0
    alone_unconfined: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.point, str):
            raise InputError(f"A point's label must be text, not {self.point!r}.")
        _require_one_of("premise", self.premise, PREMISES)
        whole_number("sms", self.sms, 0)
        is_product = isinstance(self.a, Product)
        for job in (self.b,) if is_product else (self.a, self.b):
            _require_launchable(job)
        if is_product != (self.premise == COVERED):
            raise InputError(f'In {self.point!r}, use "covered" if a is a Product, and only then.')
        if is_product and self.alone_unconfined:
            raise InputError("A Product keeps to one stream, so leave out alone_unconfined.")


def _require_one_of(name: str, value: str, known: Iterable[str]) -> None:
    if value not in (known := list(known)):
        raise InputError(f"{name} cannot be {value!r}. {suggest(value, known)}")


def _require_launchable(job: object) -> None:
    """The kernels check no bounds, and a fault on the GPU would cost the notebook its session."""
    if not isinstance(job, Stress):
        raise InputError(f"A job must be a Stress, or for a also a Product, not {job!r}.")
    _require_one_of("kernel", job.kernel, CLAIMS)
    whole_number("blocks", job.blocks, 1)
    least = _QUAD * job.threads if job.kernel == "reread" else _QUAD
    for name, value, step, low, high in (
        ("threads", job.threads, WARP, WARP, 1024),
        ("array_bytes", job.array_bytes, _QUAD, least, _LARGEST_ARRAY),
    ):
        if whole_number(name, value, 1) % step or not low <= value <= high:
            raise InputError(
                f"For {job.kernel}, {name} must be a multiple of {step} from {low:,} to {high:,}, "
                f"not {value:,}."
            )


@dataclass(frozen=True)
class Setting:
    """What the designs need to know of the card and of the user's choices."""

    sizes: Sizes
    half: int  # SMs in each of two partitions
    pipeline: str = "auto"
    has_pytorch: bool | None = None  # None: find out when it matters, since importing it is slow

    @property
    def libraries(self) -> tuple[str, ...]:
        """Those that can multiply matrices on the card."""
        has_pytorch = pytorch_has_gpu() if self.has_pytorch is None else self.has_pytorch
        return LIBRARIES if has_pytorch else LIBRARIES[:1]


# That of the bundled recording, on an H100.
RECORDED = Setting(Sizes(132, 2048, 228 * _KIB, 50 * _MIB, 2), half=64, has_pytorch=True)


def listed(pairings: Iterable[Pairing]) -> list[Pairing]:
    """A design as a list, once it is known to have points, each with a label of its own."""
    points = list(pairings) if isinstance(pairings, Iterable) else []
    if not points or not all(isinstance(each, Pairing) for each in points):
        raise InputError("A design must list or yield at least one Pairing, and nothing else.")
    if repeated := repeated_names([each.point for each in points]):
        raise InputError(f"Several points are labelled {repeated[0]!r}. Give each its own label.")
    return points


def is_original(name: str, pairings: Iterable[Pairing], setting: Setting) -> bool:
    """Whether `pairings` are, in that `setting`, the unedited design of the experiment `name`."""
    points = listed(pairings)
    return name in DESIGNS and points == list(DESIGNS[name](setting))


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
    for library in setting.libraries:
        for side in (512, 1024, 2048):
            yield Pairing(f"{library} {side}", Product(library, side), aggressor, COVERED)


def _utilisation(_: Setting) -> Iterator[Pairing]:
    yield _twins("one block each", Stress("multiply_fp32_4", 1, 1024), SPLIT)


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
NAMES = tuple(DESIGNS)
