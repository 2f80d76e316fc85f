"""Turns Vega-Lite into pictures, in a process of its own.

The renderer aborts its process on some input and under `ulimit -v`, and a huge chart can hang it.
One process draws every chart, since it takes a second to start. It runs this file as a script,
which therefore imports nothing of gpunb.
"""

import atexit
import contextlib
import json
import os
import re
import signal
import struct
import subprocess
import sys
import threading
import zlib
from multiprocessing.connection import Connection, Pipe
from typing import Any

MOST_SECONDS = 120  # for one chart
PNG_SCALE = 1.5
_SIGNATURE_BYTES = 8
# In JSON: an escaped backslash, which stays; a terminal's colour; and what XML cannot hold.
_UNPRINTABLE = re.compile(r"(\\\\)|\\u001b\[[\d;]*m|\\u00[01].|\\[bf]|[\ud800-\udfff\ufffe\uffff]")


class CannotDraw(ValueError):
    """The message says why."""


class _Renderer:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def draw(self, spec: dict[str, Any], form: str, is_patient: bool = False) -> bytes:
        """`form` is "png" or "svg". If `is_patient`, there is no time limit."""
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._start()
            try:
                self._line.send((printable_json(spec), form, 0 if is_patient else MOST_SECONDS))
                picture = self._line.recv()
            except (EOFError, OSError):
                raise CannotDraw(_cause_of_exit(self.close())) from None
            except BaseException:  # Its answer would be taken for the next chart's.
                self.close()
                raise
        if isinstance(picture, str):
            raise CannotDraw(picture)
        return picture

    def close(self) -> int | None:
        """Returns the exit status."""
        process, self._process = self._process, None
        if not process:
            return None
        self._line.close()
        process.kill()
        return process.wait()

    def _start(self) -> None:
        self._line, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller to handle.
            )


RENDERER = _Renderer()
atexit.register(RENDERER.close)


def printable_json(spec: dict[str, Any]) -> str:
    """Without the terminal escapes and control characters that a table's text may hold."""
    return _UNPRINTABLE.sub(lambda found: found[1] or "", json.dumps(spec, ensure_ascii=False))


def _cause_of_exit(status: int | None) -> str:
    import resource

    if status == -signal.SIGALRM:
        return f"It took over {MOST_SECONDS} s."
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return "The renderer cannot run under a limit on virtual memory. Lift `ulimit -v`."
    return "The renderer crashed."


def _serve(line: Connection) -> None:
    """Until the caller closes the line, or dies."""
    import resource

    import vl_convert

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            spec, form, seconds = line.recv()
            signal.alarm(seconds)  # The renderer keeps the GIL, so a thread could not end it.
            picture: bytes | str
            try:  # The chart may be a stranger's, so it may fetch nothing.
                if form == "svg":
                    picture = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()
                else:
                    png = vl_convert.vegalite_to_png(spec, scale=PNG_SCALE, allowed_base_urls=[])
                    picture = recompressed(png)
            except ValueError as error:
                picture = str(error)
            signal.alarm(0)
            line.send(picture)


def recompressed(png: bytes) -> bytes:
    """The same pixels in a quarter of the size, since vl-convert compresses for speed."""
    chunks: dict[bytes, bytes] = {}
    place = _SIGNATURE_BYTES
    while place < len(png):
        length, kind = struct.unpack_from(">I4s", png, place)
        chunks[kind] = chunks.get(kind, b"") + png[place + 8 : place + 8 + length]
        place += length + 12
    chunks[b"IDAT"] = zlib.compress(zlib.decompress(chunks[b"IDAT"]))
    return png[:_SIGNATURE_BYTES] + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
