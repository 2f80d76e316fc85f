"""The cards that the simulator knows by name."""

from dataclasses import replace
from typing import Any

from gpunb.errors import InputError, suggest
from gpunb.experiments.scheduling.gpus import BY_GPC, IN_PAIRS, SINGLY, Gpu, Groups


def _kib(*sizes: int) -> tuple[int, ...]:
    return tuple(size * 2**10 for size in sizes)


def _evens_then_odds(start: int, stop: int) -> tuple[int, ...]:
    return (*range(start, stop, 2), *range(start + 1, stop, 2))


def _dealt(*tpcs_of_each: int) -> Groups:
    """GPCs to which the TPCs are dealt in turn, as Hopper numbers its SMs. SM 0's is last."""
    owners = [
        gpc
        for turn in range(max(tpcs_of_each))
        for gpc, tpcs in enumerate(tpcs_of_each)
        if turn < tpcs
    ]
    gpcs = [
        tuple(sm for sm in range(2 * len(owners)) if owners[sm // 2] == gpc)
        for gpc in range(len(tpcs_of_each))
    ]
    return (*gpcs[1:], gpcs[0])


def _tpcs(sms: int) -> Groups:
    return tuple((sm, sm + 1) for sm in range(0, sms, 2))


def _older(name: str, sms: int, *limits: Any, numbering: str = IN_PAIRS) -> Gpu:
    return replace(
        Gpu(name, _evens_then_odds(0, sms), *limits), numbering=numbering, tpcs=_tpcs(sms)
    )


OLDER = (
    _older("V100", 80, 32, 64, _kib(0, 8, 16, 32, 64, 96), 0, 256, numbering=SINGLY),
    _older("RTX2080TI", 68, 16, 32, _kib(32, 64), 0, 256),
    _older("A100", 108, 32, 64, _kib(8, 16, 32, 64, 100, 132, 164)),
    _older("RTX3090", 82, 16, 48, _kib(8, 16, 32, 64, 100)),
)
H100 = Gpu(
    "H100",
    _evens_then_odds(124, 132) + _evens_then_odds(0, 124),
    32,
    64,
    _kib(8, 16, 32, 64, 100, 132, 164, 196, 228),
    channels=8,
    carveout_per_tpc=False,
    roomy_carveouts=True,
    shared_wraps=True,
    numbering=BY_GPC,
    release_spread=1.4,
    tpcs=_tpcs(132),
    gpcs=_dealt(4, 8, 8, 8, 8, 8, 9, 9),
    lone=((124, 125, 126, 127), (128, 129, 130, 131)),
)
PRESETS = {gpu.name: gpu for gpu in (*OLDER, H100)}


def resolve_gpu(gpu: str | Gpu) -> Gpu:
    if isinstance(gpu, Gpu):
        return gpu
    name = "".join(filter(str.isalnum, str(gpu))).upper()
    if name not in PRESETS:
        raise InputError(
            f"No preset is named {gpu!r}. {suggest(name, PRESETS)} "
            "For the card in hand, pass learn_gpu()."
        )
    return PRESETS[name]
