"""The host memory that this process may use, which in a container is less than the machine's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

PROC = Path("/proc/self")
# By file system: the files with a group's limit and its use, and the prefix of the statistics that
# include the groups below it.
_NAMES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": ("memory.max", "memory.current", ""),
}


class HostMemory(NamedTuple):
    """In bytes. Swap does not count."""

    total: int
    available: int


def host_memory() -> HostMemory:
    """The least that the machine, this process's cgroup and each group above it allow.

    Every check of host memory goes through this. Past a cgroup's limit there is no `MemoryError`:
    the process is killed.
    """
    machine = psutil.virtual_memory()
    bounds = [HostMemory(machine.total, machine.available)]
    for kind, folder in _groups():
        with contextlib.suppress(OSError, ValueError):  # It has no limit, or "max".
            bounds.append(_bound_of(kind, folder))
    return HostMemory(*map(min, zip(*bounds, strict=True)))


def _bound_of(kind: str, folder: Path) -> HostMemory:
    limit_file, usage_file, prefix = _NAMES[kind]
    limit = int((folder / limit_file).read_text())
    counts = {name: int(count) for name, count in map(str.split, _lines(folder / "memory.stat"))}
    # Version 1 also tells the limit of groups above those that a container can see.
    limit = min(limit, counts.get("hierarchical_memory_limit", limit))
    # The kernel drops cached files before it kills. These two leave out /dev/shm, which must stay.
    cached = sum(counts.get(f"{prefix}{state}_file", 0) for state in ("active", "inactive"))
    used = max(0, int("".join(_lines(folder / usage_file)) or 0) - cached)
    return HostMemory(limit, max(0, limit - used))


def _groups() -> Iterator[tuple[str, Path]]:
    """The folders of this process's memory cgroup and those above it, with their file system."""
    own = {}
    for line in _lines(PROC / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(PROC / "mountinfo"):
        mount, _, file_system = line.partition(" - ")
        if (kind := file_system.partition(" ")[0]) in own:
            root, place = mount.split()[3:5]
            # A container mostly has its own group mounted as the top, whatever its path says.
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from ((kind, Path(place, group)) for group in (below, *below.parents))


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []
