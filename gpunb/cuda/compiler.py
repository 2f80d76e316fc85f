"""Turns a `.cu` file into a loaded module, or into machine code for a card that is not here."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

OPTIONS = ("--std=c++17",)
_LOCAL_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)


def source_text(path: Path, **defines: int) -> str:
    """The file with its defines and local headers written in.

    CuPy keys its disk cache on this text, so an edited header must be part of it.
    """
    body = _LOCAL_INCLUDE.sub(
        lambda include: source_text(path.parent / include[1]), path.read_text(encoding="utf-8")
    )
    return "".join(f"#define {name} {value}\n" for name, value in defines.items()) + body


@functools.cache
def load_module(path: Path, *flags: str, **defines: int) -> Any:
    """A `cupy.RawModule`, which compiles itself for each device on first use."""
    import cupy

    return cupy.RawModule(code=source_text(path, **defines), options=(*OPTIONS, *flags))


def compile_for(
    architecture: int, path: Path, *, flags: Sequence[str] = (), ptx: bool = False, **defines: int
) -> bytes:
    """The cubin for `sm_<architecture>`, or its PTX. Needs NVRTC, but no driver."""
    from cuda.bindings import nvrtc

    text = source_text(path, **defines).encode()
    _, program = nvrtc.nvrtcCreateProgram(text, path.name.encode(), 0, [], [])
    try:
        target = f"--gpu-architecture={'compute' if ptx else 'sm'}_{architecture}"
        # With a driver present, NVRTC's cache can answer with a build made under other flags.
        fresh = ["--no-cache"] if nvrtc.nvrtcVersion()[1:] >= (12, 9) else []
        options = [flag.encode() for flag in (*OPTIONS, *flags, *fresh, target)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{path.name} fails for sm_{architecture}:\n{log.decode()}")
        fetch = "nvrtcGetPTX" if ptx else "nvrtcGetCUBIN"
        image = bytearray(getattr(nvrtc, f"{fetch}Size")(program)[1])
        getattr(nvrtc, fetch)(program, image)
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
