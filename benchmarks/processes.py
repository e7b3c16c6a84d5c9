"""Work in a process of its own, so that its memory and time are its own too."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

START_METHOD = "spawn"


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context(START_METHOD)) as process:
        return process.submit(_call, dict(os.environ), function, *arguments).result()


def started(function: Callable[..., Any], *arguments: Any) -> multiprocessing.Process:
    context = multiprocessing.get_context(START_METHOD)
    process = context.Process(target=_call, args=(dict(os.environ), function, *arguments))
    process.start()
    return process


def run_metaloom(folder: Path, command: list[str]) -> tuple[float, float]:
    """This process's peak memory in MB and its CPU seconds, after the command."""
    from metaloom.tools.cli import app

    with contextlib.chdir(folder), contextlib.redirect_stdout(None):
        if app(command, standalone_mode=False):
            sys.exit(f"metaloom {' '.join(command)} failed.")
    return status_bytes("VmHWM") / 2**20, sum(os.times()[:4])


def give_back_memory() -> None:
    """metaloom keeps what it frees, which would leave the next process too little."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)


def status_bytes(name: str) -> int:
    """Linux's. Unlike that of `getrusage`, this peak does not start from the parent's."""
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024


def _call(environment: dict[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ.update(environment)  # A fork server has that of the time when it started.
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they would in a job.
    return function(*arguments)
