"""Finds out whether this machine can run kernels and, if it cannot, what would mend it."""

import ctypes
import functools
import importlib
import os
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

OLDEST_CAPABILITY = (7, 5)
OLDEST_CUDA = 12
OLDEST_CUPY = "13.6"
_NVRTC = "cupy_backends.cuda.libs.nvrtc"
_CUDA_ERROR_STUB_LIBRARY = 34
_CUDA_ERROR_NO_DEVICE = 100


@dataclass(frozen=True)
class Problem:
    code: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


@dataclass(frozen=True)
class Stack:
    """What was found of each layer between Python and the card."""

    in_container: bool = False
    driver_cuda: int | None = None  # the newest CUDA major version that the driver runs
    driver_status: int = 0  # of cuInit
    visible_devices_set: bool = False
    cupy_builds: tuple[str, ...] = ()
    cupy_version: str | None = None
    cupy_cuda: int | None = None
    cupy_error: str | None = None
    bindings_error: str | None = None
    nvrtc_error: str | None = None
    nvrtc_cuda: int | None = None  # the major version of the NVRTC that CuPy loads
    numpy_version: str = "2"


def diagnose(stack: Stack) -> Problem | None:
    """The lowest layer that is broken, since each hides the state of those above it."""
    return _driver_problem(stack) or _library_problem(stack)


def card_problem(name: str, capability: tuple[int, int]) -> Problem | None:
    if capability >= OLDEST_CAPABILITY:
        return None
    return Problem(
        "card-too-old",
        f"{name} has compute capability {capability[0]}.{capability[1]}; gpunb needs 7.5.",
        "Use a Turing card (T4, RTX 20) or a newer one.",
    )


def _driver_problem(stack: Stack) -> Problem | None:
    no_driver = stack.driver_cuda is None
    no_card = stack.driver_status == _CUDA_ERROR_NO_DEVICE
    if no_card and stack.visible_devices_set:
        return Problem(
            "hidden", "CUDA_VISIBLE_DEVICES hides every GPU.", "Unset it, or name a card in it."
        )
    if (no_driver or no_card) and stack.in_container:
        return Problem(
            "container",
            "This container was started without a GPU, so it has no NVIDIA driver or card.",
            "Start it with `--gpus all`; on Colab, choose Runtime > Change runtime type > GPU.",
        )
    if stack.driver_cuda is None:
        return Problem(
            "no-driver",
            "No NVIDIA driver was found.",
            "If this machine has an NVIDIA GPU, install its driver (version 525 or later).",
        )
    if no_card:
        return Problem("no-card", "The driver finds no GPU.", "See what `nvidia-smi` reports.")
    if stack.driver_status:
        return Problem(
            "driver-error",
            f"The NVIDIA driver fails to start, with CUDA error {stack.driver_status}.",
            "See what `nvidia-smi` reports; after a driver update, reboot.",
        )
    if stack.driver_cuda < OLDEST_CUDA:
        return Problem(
            "driver-too-old",
            f"The driver runs CUDA {stack.driver_cuda}; gpunb needs {OLDEST_CUDA} or later.",
            "Install driver version 525 or later.",
        )
    return None


def _library_problem(stack: Stack) -> Problem | None:
    driver_cuda = stack.driver_cuda or OLDEST_CUDA
    # CuPy 14 would bring NumPy 2, under which libraries built for NumPy 1 fail to import.
    keep_numpy = " 'numpy<2'" if _release(stack.numpy_version) < [2] else ""
    install = f"`pip install 'cupy-cuda{min(driver_cuda, 13)}x[ctk]'{keep_numpy}`"
    reinstall = f"Run `pip uninstall {' '.join(stack.cupy_builds)}`, then {install}."
    if len(stack.cupy_builds) > 1:
        return Problem("cupy-twice", "Several builds of CuPy overwrite each other.", reinstall)
    if stack.cupy_cuda and not OLDEST_CUDA <= stack.cupy_cuda <= driver_cuda:
        cause = f"CuPy is built for CUDA {stack.cupy_cuda}; the driver runs CUDA {driver_cuda}."
        return Problem("cupy-wrong-cuda", cause, reinstall)
    if stack.cupy_version and _release(stack.cupy_version) < _release(OLDEST_CUPY):
        return Problem(
            "cupy-too-old",
            f"CuPy is version {stack.cupy_version}; gpunb needs {OLDEST_CUPY} or later.",
            f"Run `pip install '{stack.cupy_builds[0]}=={OLDEST_CUPY}.*'`, and restart the kernel.",
        )
    if stack.cupy_error and not stack.cupy_builds:
        return Problem("cupy-missing", "CuPy is not installed.", f"Run {install}.")
    if stack.cupy_error:
        return Problem("cupy-broken", f"CuPy fails to load ({stack.cupy_error}).", reinstall)
    cuda = stack.cupy_cuda or driver_cuda
    if stack.nvrtc_error:
        return Problem(
            "nvrtc-missing",
            f"NVRTC, which compiles the kernels, fails to load ({stack.nvrtc_error}).",
            f"Run `pip install 'cuda-toolkit[nvrtc,cudart]=={cuda}.*'`.",
        )
    if stack.nvrtc_cuda and stack.nvrtc_cuda != cuda:
        # Removing NVRTC 13 would break a PyTorch that brought it, so that is the last resort.
        can_upgrade = cuda < stack.nvrtc_cuda <= driver_cuda
        remove = "`pip uninstall nvidia-cuda-nvrtc`, then " if stack.nvrtc_cuda > cuda else ""
        replace = f"Run {remove}`pip install 'cuda-toolkit[nvrtc,cudart]=={cuda}.*'`."
        return Problem(
            "nvrtc-wrong-cuda",
            f"CuPy is built for CUDA {cuda}, but loads the NVRTC of CUDA {stack.nvrtc_cuda}.",
            f"{reinstall if can_upgrade else replace} Then restart the kernel.",
        )
    if stack.bindings_error:
        return Problem(
            "bindings-missing",
            f"cuda-bindings fails to load ({stack.bindings_error}).",
            f"Run `pip install 'cuda-bindings=={cuda}.*'`.",
        )
    return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@functools.cache
def inspect_stack() -> Stack:
    driver_cuda, driver_status = _start_driver()
    in_container = any(Path(mark).exists() for mark in ("/.dockerenv", "/run/.containerenv"))
    in_container |= "KUBERNETES_SERVICE_HOST" in os.environ
    hidden = "CUDA_VISIBLE_DEVICES" in os.environ
    if driver_cuda is None or driver_status:
        return Stack(in_container, driver_cuda, driver_status, hidden)
    builds = installed_cupy_builds()
    cupy_error = _failure("cupy")
    nvrtc_error = _failure(_NVRTC, then_call="getVersion")
    return Stack(
        driver_cuda=driver_cuda,
        cupy_builds=builds,
        cupy_version=metadata.version(builds[0]) if builds else None,
        cupy_cuda=_cuda_of_cupy(builds, loads=not cupy_error),
        cupy_error=cupy_error,
        bindings_error=_failure("cuda.bindings.driver"),
        nvrtc_error=nvrtc_error,
        nvrtc_cuda=None if nvrtc_error else importlib.import_module(_NVRTC).getVersion()[0],
        numpy_version=np.__version__,
    )


def installed_cupy_builds() -> tuple[str, ...]:
    builds = []
    for name in ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"):
        if any(True for _ in metadata.distributions(name=name)):
            builds.append(name)
    return tuple(builds)


def _cuda_of_cupy(builds: tuple[str, ...], loads: bool) -> int | None:
    if builds and builds[0] != "cupy":
        return int(builds[0].removeprefix("cupy-cuda").removesuffix("x"))
    # conda's build does not carry the version in its name.
    return (
        importlib.import_module("cupy").cuda.driver.get_build_version() // 1000 if loads else None
    )


def driver_library() -> ctypes.CDLL | None:
    """Through ctypes, because CuPy may be absent, and reports a missing driver as too old."""
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None


def _start_driver() -> tuple[int | None, int]:
    library = driver_library()
    if library is None or (status := library.cuInit(0)) == _CUDA_ERROR_STUB_LIBRARY:
        return None, 0
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, status


def _failure(module: str, then_call: str | None = None) -> str | None:
    try:
        loaded = importlib.import_module(module)
        if then_call:
            getattr(loaded, then_call)()
    except Exception as error:  # A broken native library can raise anything.
        lines = [line for line in str(error).splitlines() if line.strip("= ")]
        return lines[0] if lines else type(error).__name__
    return None
