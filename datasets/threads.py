"""Runs decoding on several cores. Threads suffice, because the decoders release the interpreter lock."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from metaloom.datasets.loader.processes import cores_per_rank

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_MAX_DEFAULT_WORKERS = 16


def map_in_order(work: Callable[[_In], _Out], items: Iterable[_In], workers: int | None) -> Iterator[_Out]:
    """Unlike `Executor.map`, holds only a few results at a time. None means a worker per core."""
    if workers is None:
        workers = min(cores_per_rank(), _MAX_DEFAULT_WORKERS)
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
