"""The peak memory of a benchmark's process. It imports nothing that would add to it."""

from pathlib import Path


def peak_mb() -> float:
    """Linux's high-water mark for this program. `getrusage` would include the parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
