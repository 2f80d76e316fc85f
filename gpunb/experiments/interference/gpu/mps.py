"""A private daemon of NVIDIA's Multi-Process Service (MPS), under which processes share a card.

It needs no root and changes no setting. Only processes that are given its folder can reach it.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

from gpunb.device import Device
from gpunb.display import one_line

CONTROL, SERVER = "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"
PIPES, SHARE, PRIORITY = (
    f"CUDA_MPS_{name}" for name in ("PIPE_DIRECTORY", "ACTIVE_THREAD_PERCENTAGE", "CLIENT_PRIORITY")
)
OUTSIDE = {PIPES: "/nonexistent"}  # for a process that no daemon, not even the host's, may take in
_PATIENCE = 10.0
# Its input closes when gpunb is done, or is killed. `quit` lets the clients end first.
_KEEPER = f'{CONTROL} -f </dev/null & read _; echo quit | {CONTROL}; wait; rm -rf "${PIPES}"'


class NoMps(Exception):
    """MPS is absent here, or refuses. The message says which."""


def for_the_background(percent: int) -> dict[str, str]:
    """The variables of a client with the lower priority, and at most this share of the SMs."""
    return {SHARE: str(percent), PRIORITY: "1"}


@dataclass(frozen=True)
class Daemon:
    variables: dict[str, str]  # that its clients need

    def ask(self, command: str) -> list[str] | None:
        """The words of its answer, or None if it gave none."""
        env = os.environ | self.variables
        with contextlib.suppress(subprocess.SubprocessError):
            options = {"env": env, "stderr": subprocess.DEVNULL, "timeout": _PATIENCE, "text": True}
            return subprocess.check_output([CONTROL], input=f"{command}\n", **options).split()  # type: ignore[call-overload]
        return None

    def require_clients(self, count: int) -> None:
        """A client that cannot reach the daemon runs without it, and says nothing."""
        servers = self.ask("get_server_list") or []
        answers = (self.ask(f"get_client_list {server}") or [] for server in servers)
        if (joined := sum(word.isdigit() for words in answers for word in words)) < count:
            raise NoMps(f"only {joined} of {count} processes joined the MPS daemon")


@contextlib.contextmanager
def private_daemon(card: Device) -> Iterator[Daemon]:
    """End its clients before the block ends."""
    if missing := [name for name in (CONTROL, SERVER) if not shutil.which(name)]:
        raise NoMps(f"{missing[0]} is not installed")
    folder = tempfile.mkdtemp(prefix="gpunb-mps-", dir="/tmp")  # A socket's path must be short.
    daemon = Daemon({PIPES: folder, "CUDA_MPS_LOG_DIRECTORY": folder})
    env = os.environ | daemon.variables | {"CUDA_VISIBLE_DEVICES": card.uuid or "0"}
    with tempfile.TemporaryFile() as log:
        keeper = subprocess.Popen(
            ["sh", "-c", _KEEPER],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + _PATIENCE
            while daemon.ask("get_server_list") is None:
                if time.monotonic() > deadline:
                    log.seek(0)
                    said = one_line(log.read().decode(errors="replace"), 300)
                    raise NoMps(f"the MPS daemon did not start ({said or 'it said nothing'})")
                time.sleep(0.05)
            yield daemon
        finally:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    keeper.communicate(timeout=_PATIENCE)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(keeper.pid, signal.SIGKILL)
                keeper.wait()
                shutil.rmtree(folder, ignore_errors=True)
