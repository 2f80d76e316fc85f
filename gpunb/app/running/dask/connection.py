"""The link to a Dask scheduler, and which of its workers can take a case."""

import functools
import logging
import operator
import secrets
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpunb.app.running.dask import worker
from gpunb.app.running.plan.case import Variant
from gpunb.errors import InputError

PATIENCE = 10  # seconds
_REMEDY = "Install the same Python and gpunb here, on the scheduler and on every worker."


class ClusterLost(Exception):
    """The scheduler went away."""


@dataclass
class Member:
    threads: int
    joined: float
    survey: Any  # a future, until it has answered
    cards: tuple[str, ...] | None = None  # None unless it is fit to serve
    fault: str = ""


class Workers:
    def __init__(self, address: str, say: Callable[[str], object]) -> None:
        self.say = say
        self.variants: set[Variant] = set()
        self.members: dict[str, Member] = {}  # by address
        self._address, self._code = address, worker.own_code()
        self._client: Any = None
        self._has_had_gpus = self._has_had_workers = self._is_waiting = False

    def ready(self) -> dict[str, Member]:
        """Looks at the cluster again, and gives the workers that may be dealt a case."""
        self._update()
        members = self.members.values()
        fit = {address: m for address, m in self.members.items() if m.cards is not None}
        self._has_had_workers |= bool(fit)
        self._has_had_gpus |= any(member.cards for member in members)
        if members and all(member.fault for member in members) and not self._has_had_workers:
            raise InputError(f"No worker can serve. {next(iter(members)).fault} {_REMEDY}")
        # Workers with a GPU may just be slower to answer than those without.
        is_early = any(m.survey and time.monotonic() < m.joined + PATIENCE for m in members)
        if self._has_had_gpus or is_early:
            fit = {address: member for address, member in fit.items() if member.cards}
        is_waiting = not fit and not is_early
        if is_waiting and not self._is_waiting:
            self.say(f"Waiting for a worker{' with a GPU' * self._has_had_gpus}.")
        self._is_waiting = is_waiting
        return fit

    def submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # As a partial, so that Dask does not take the arguments apart in search of tasks.
            task = functools.partial(function, *arguments)
            key = f"gpunb-{function.__name__}-{secrets.token_hex(8)}"
            return self._client.submit(operator.call, task, key=key, workers=[address])

    def close(self) -> None:
        """The workers then stop any case that is still running."""
        if self._client:
            self._client.close(timeout=PATIENCE)

    def _update(self) -> None:
        threads = self._threads()
        self.members = {address: m for address, m in self.members.items() if address in threads}
        for address in threads.keys() - self.members.keys():
            survey = self.submit(address, worker.survey, self._code, worker.PYTHON, self.variants)
            self.members[address] = Member(threads[address], time.monotonic(), survey)
        for address, member in self.members.items():
            if member.survey and member.survey.done():
                try:
                    member.cards = member.survey.result(timeout=PATIENCE)
                except Exception as fault:  # Without gpunb there, it could be anything.
                    member.fault = str(fault) or type(fault).__name__
                    self.say(f"{address} is passed over. {member.fault}")
                member.survey = None

    def _threads(self) -> dict[str, int]:
        client = self._client = self._client or _connect(self._address)
        try:
            if client.status == "running":
                return dict(client.nthreads())
        except (OSError, AttributeError):  # A client that is reconnecting has no scheduler.
            pass
        raise ClusterLost(f"The scheduler at {self._address} went away.")


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Run `pip install distributed`.") from None
    for handler in logging.getLogger("distributed").handlers:  # It logs tracebacks as it retries.
        handler.setLevel(logging.CRITICAL + 1)
    try:
        return Client(address, timeout=PATIENCE, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address!r}: {error}. Give the address that "
            "`dask scheduler` printed, such as tcp://HOST:8786."
        ) from None
