"""How much memory the host has left."""

from contextlib import suppress
from pathlib import Path

import psutil

# For control groups v2 and v1: the folder, the limit's file, and the memory.stat key of memory in
# use that the kernel cannot reclaim.
_CONTROL_GROUPS = (
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def available_host_memory() -> int:
    """Bytes that this process can still allocate. psutil does not see a container's limit."""
    available = int(psutil.virtual_memory().available)
    for folder, limit, used in _CONTROL_GROUPS:
        with suppress(OSError, ValueError):  # no such group, or its limit is "max"
            most = int(Path(folder, limit).read_text())
            words = Path(folder, "memory.stat").read_text().split()
            available = min(available, max(0, most - int(words[words.index(used) + 1])))
    return available


def format_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
