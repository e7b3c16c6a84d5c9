"""Reads a device's clock and its memory. For a CPU that is this process's resident memory."""

import contextlib
import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch

from metaloom.engine.machine import peak_memory_gb

GB = 2**30


class Gauges:
    def __init__(self, device: torch.device, clock: Callable[[], float]) -> None:
        self.device, self._clock = device, clock
        self._is_gpu = device.type == "cuda"
        self.capacity_gb = (torch.cuda.mem_get_info(device)[0] if self._is_gpu else _host_memory()) / GB

    def now(self) -> float:
        if self._is_gpu:
            torch.cuda.synchronize(self.device)
        return self._clock()

    def peak_gb(self) -> float:
        if not self._is_gpu:
            with contextlib.suppress(OSError):
                return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
        return peak_memory_gb(self.device)

    def reset_peak(self) -> None:
        """Where the system cannot, later peaks read no lower than earlier ones."""
        gc.collect()
        if self._is_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
            return
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")


def _host_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # A container without a limit reads "max".
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory
