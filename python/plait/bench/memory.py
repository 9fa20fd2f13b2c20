"""How much memory a command may take."""

import contextlib
from pathlib import Path

import torch


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable:"]) << 10
    # A container's limit, under either version of cgroups. Without one, the file holds "max".
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()))
    return free


def shortage(needed: int, device: torch.device) -> str | None:
    """Says so if that many bytes do not fit."""
    if needed <= (free := free_bytes(device)):
        return None
    memory = "GPU memory" if device.type == "cuda" else "memory"
    return f"needs about {needed / 2**30:,.1f} GiB of {memory}, and {free / 2**30:,.1f} are free"
