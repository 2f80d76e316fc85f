"""Turns a `.cu` file into a loaded module, or into machine code for a card that is not here."""

import atexit
import functools
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

OPTIONS = ("--std=c++17",)
CUPY_FLAGS = ("-ftz=true",)  # what CuPy adds to them
# Set by `pytest --sm75`. As a variable, it reaches notebooks' kernels and other processes too.
SM75_VARIABLE = "GPUNB_SM75"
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

    if not builds_for_sm75():
        return cupy.RawModule(code=source_text(path, **defines), options=(*OPTIONS, *flags))
    # CuPy takes PTX only from a file, which it reads again for each device.
    with tempfile.NamedTemporaryFile(suffix=".ptx", delete=False) as file:
        file.write(sm75_ptx(path, (*CUPY_FLAGS, *flags), **defines))
    atexit.register(Path(file.name).unlink, missing_ok=True)
    return cupy.RawModule(path=file.name)


def builds_for_sm75() -> bool:
    """Whether the tests have asked for kernels to be loaded from their PTX for sm_75."""
    return os.environ.get(SM75_VARIABLE) == "1"


def sm75_ptx(path: Path, flags: Sequence[str], **defines: int) -> bytes:
    """The PTX for sm_75, which the driver can finish compiling for any later card."""
    ptx = compile_for(75, path, flags=flags, ptx=True, **defines).rstrip(b"\0")
    # A cap on registers is an option of the step that the driver takes over, so PTX must state it.
    if cap := re.search(r"--maxrregcount=(\d+)", " ".join(flags)):
        return re.sub(rb"\.entry [^)]*\)", rb"\g<0>\n.maxnreg " + cap[1].encode(), ptx)
    return ptx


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
