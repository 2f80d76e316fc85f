"""Turns a `.cu` file into a loaded module, or into machine code for a card that is not here."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

OPTIONS = ("--std=c++17",)
LOCAL_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)


def source_text(path: Path, **defines: int) -> str:
    """The file with its defines and local headers written in, each header once.

    CuPy keys its disk cache on this text, so an edited header must be part of it.
    """
    included: set[Path] = set()

    def expanded(file: Path) -> str:
        if file in included:
            return ""
        included.add(file)
        text = file.read_text(encoding="utf-8").replace("#pragma once\n", "")
        return LOCAL_INCLUDE.sub(lambda name: expanded((file.parent / name[1]).resolve()), text)

    return "".join(f"#define {name} {value}\n" for name, value in defines.items()) + expanded(path)


@functools.cache
def load_module(path: Path, *flags: str, **defines: int) -> Any:
    """Load a `.cu` file, with the headers that it includes in quotes.

    Args:
        path: The file.
        flags: More options for NVRTC.
        defines: Macros and their values.

    Returns:
        A `cupy.RawModule`, which compiles itself for each device on first use.

    Example:
        >>> copy = load_module(Path("copy.cu"), TILE=64).get_function("copy")
    """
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
