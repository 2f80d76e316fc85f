"""Scores gpunb's check of outputs on kernels known to be right or wrong, beside `assert_close`."""

import contextlib
import functools
import importlib
from collections.abc import Iterable
from typing import Any

import pandas as pd

from gpunb.comparison import compare
from gpunb.device import Device
from gpunb.device.peers import can_import, pytorch_has_gpu, skipping
from gpunb.display import one_line
from gpunb.errors import CheckFailed
from gpunb.experiments.comparison_quality.wrong_kernels.example import Example, Versions
from gpunb.presentation import OURS

PEER = "assert_close"
_SECONDS = 0.05  # of timing. The verdict matters less here than whether there is one.


def examples() -> list[Example]:
    """The built-in examples, in each of CuPy, PyTorch and Triton that can run on this GPU."""
    found = _examples_in("CuPy")
    if pytorch_has_gpu():
        for peer in ("PyTorch", "Triton") if can_import("Triton", "triton") else ("PyTorch",):
            with skipping(peer):
                found += _examples_in(peer)
    return found


def _examples_in(library: str) -> list[Example]:
    return list(importlib.import_module(f"{__name__}.in_{library.lower()}").EXAMPLES)


def check_each(chosen: Iterable[Example], card: Device) -> pd.DataFrame:
    """Give each example to `compare(check=True)`, and to PyTorch's `assert_close` on one call.

    The table has a row for each example and check. `accepted` is None if the example cannot run
    here. `speed_up` is what the user of that check would then be told; beside `assert_close` it
    comes from Triton's `do_bench`.
    """
    checks = {OURS: _by_gpunb} | ({PEER: _by_assert_close} if _has_pytorch(card) else {})
    rows = []
    for example in chosen:
        for name, check in checks.items():
            accepted, speed_up, message = None, None, ""
            try:
                with card.use(), _pytorch_on(card):
                    accepted, speed_up = True, check(example.make(), card)
            except (CheckFailed, _Refused) as fault:
                accepted, message = False, str(fault)
            except Exception as error:  # Triton needs a C compiler, for one.
                message = f"{type(error).__name__}: {error}"
            rows.append((*example[:3], name, accepted, speed_up, one_line(message, 300)))
    columns = ["kernel", "library", "is_right", "check", "accepted", "speed_up", "message"]
    return pd.DataFrame(rows, columns=columns).astype({"accepted": "boolean", "speed_up": float})


class _Refused(Exception):
    """`assert_close` failed, rather than an assertion inside a library."""


def _by_gpunb(versions: Versions, card: Device) -> float:
    base, new, inputs, backward = versions
    options: dict[str, Any] = {"inputs": inputs, "backward": backward, "max_time": _SECONDS}
    return 1 / compare(base, new, check=True, device=card, **options).ratio


def _by_assert_close(versions: Versions, card: Device) -> float | None:
    """As tutorials do it: the reference, then the kernel, and forward only."""
    import torch

    base, new = (functools.partial(fn, *versions.inputs or ()) for fn in versions[:2])

    def as_tensors(result: Any) -> Any:
        return torch.as_tensor(result) if isinstance(result, card.xp.ndarray) else result

    wanted = base()
    got = new()
    try:
        torch.testing.assert_close(as_tensors(got), as_tensors(wanted))
    except AssertionError as fault:
        raise _Refused(fault) from None
    if can_import("Triton", "triton"):
        with skipping("Triton do_bench"):
            from triton.testing import do_bench

            timer = functools.partial(do_bench, warmup=5, rep=20, return_mode="median")
            return float(timer(base) / timer(new))
    return None


def _pytorch_on(card: Device) -> Any:
    if not _has_pytorch(card):
        return contextlib.nullcontext()
    import torch

    torch.manual_seed(0)
    return torch.device("cuda", card.ordinal)


def _has_pytorch(card: Device) -> bool:
    return card.is_gpu and pytorch_has_gpu()
