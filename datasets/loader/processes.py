"""What loader workers, ranks and their launcher share: stop signals, cores, threads and memory."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_MOST_DEFAULT_THREADS = 16

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def cores_per_rank(local_ranks: int = 1) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all of its host's cores, and is throttled past its quota. Without one this reads "max".
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return max(1, cores // local_ranks)


def exit_with_parent(parent: int) -> None:
    """Ends this process when its parent is gone, whatever it is doing then."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def keep_freed_memory() -> None:
    """By default glibc unmaps every large tensor when it is freed, and each step faults them in anew."""
    trim_threshold, mmap_max = -1, -4
    with contextlib.suppress(AttributeError, OSError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def map_in_order(work: Callable[[_In], _Out], items: Iterable[_In], workers: int | None) -> Iterator[_Out]:
    """Unlike `Executor.map`, holds only a few results at a time. None means a worker per core."""
    if workers is None:
        workers = min(cores_per_rank(), _MOST_DEFAULT_THREADS)
    if workers <= 1:
        yield from map(work, items)
        return
    pending: deque[Future[_Out]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
