"""What loader workers, ranks and their launcher share: stop signals, cores, and not outliving a parent."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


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
