"""How much memory the host has left, and the budget that a job works within."""

import os
from dataclasses import dataclass
from pathlib import Path

_UNKNOWN_MEMORY = 8 * 10**9
# For control groups v2 and v1: the folder, the limit's file, and the memory.stat key of memory in
# use that the kernel cannot reclaim.
_CONTROL_GROUPS = (
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def _field(path: Path, key: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(key) + 1])


def available_host_memory() -> int:
    """Bytes that this process can still allocate, a container's limit included."""
    try:
        available = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    except (OSError, ValueError):
        try:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
        except (AttributeError, OSError, ValueError):
            return _UNKNOWN_MEMORY
    for folder, limit, used in _CONTROL_GROUPS:
        try:
            room = int(Path(folder, limit).read_text()) - _field(Path(folder, "memory.stat"), used)
        except (OSError, ValueError):  # no such group, or its limit is "max"
            continue
        available = min(available, max(room, 0))
    return available


def format_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


class MemoryLimitError(MemoryError, ValueError):
    """A job was refused because it cannot be done within the memory limit."""


@dataclass(frozen=True)
class Budget:
    """Working memory in bytes: `limit` in all, of which at most `cache` to keep H in."""

    limit: int
    cache: int

    def require(self, size: float, purpose: str, cure: str) -> None:
        if size > self.limit:
            raise MemoryLimitError(
                f"{purpose} needs about {format_bytes(size)} of memory, but only "
                f"{format_bytes(self.limit)} may be used. {cure}, or raise memory_limit."
            )

    def less(self, size: float) -> "Budget":
        """What is left after `size` bytes are taken."""
        limit = max(0, self.limit - int(size))
        return Budget(limit, min(self.cache, limit))
