"""How much memory the host has left."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For control groups v2 and v1, by controller: the limit's file, and the keys in memory.stat of what
# the kernel cannot reclaim. Shared memory is counted among the files there, yet cannot be dropped.
_CONTROL_GROUPS = {
    "": ("memory.max", "anon|shmem"),
    "memory": ("memory.limit_in_bytes", "total_rss|total_shmem"),
}


def _left_in_groups() -> Iterator[int]:
    """What each control group around this process has left. psutil does not see them."""
    lines = _MEMBERSHIP.read_text() if _MEMBERSHIP.exists() else ""
    for controller, path in re.findall(r"(?m)^\d+:(|memory):/(.*)", lines):
        limit, keys = _CONTROL_GROUPS[controller]
        for group in Path(path), *Path(path).parents:
            folder = _MOUNT / controller / group
            with suppress(OSError, ValueError):  # it is out of sight, or its limit is "max"
                if (most := int((folder / limit).read_text())) < 2**62:
                    used = re.findall(
                        rf"(?m)^(?:{keys}) (\d+)", (folder / "memory.stat").read_text()
                    )
                    yield most - sum(map(int, used))


def available_host_memory() -> int:
    """Bytes that this process can still allocate."""
    left = [psutil.virtual_memory().available, *_left_in_groups()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (most := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            left.append(most - process.memory_info().vms)
    return max(0, int(min(left)))


def format_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
