"""Where a step's time goes. Work on a GPU is timed by its own events, so that nothing waits for it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: list[tuple[str, torch.Event, torch.Event]] = []
        self._since = time.perf_counter()

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Time under "aside" (evaluating, saving) does not count as training."""
        start = time.perf_counter()
        try:
            with torch.profiler.record_function(activity):
                yield
        finally:
            self._seconds[activity] += time.perf_counter() - start

    @contextmanager
    def on_device(self, activity: str) -> Iterator[None]:
        if not self._is_gpu:
            with self.timing(activity):
                yield
            return
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        start.record()
        with torch.profiler.record_function(activity):
            yield
        end.record()
        self._events.append((activity, start, end))

    def settle(self) -> None:
        """Waits for the device."""
        for activity, start, end in self._events:
            end.synchronize()
            self._seconds[activity] += start.elapsed_time(end) / 1000
        self._events.clear()

    def lap(self) -> tuple[float, dict[str, float]]:
        """The seconds of training since the last lap, and those of each activity."""
        now, spent = time.perf_counter(), self._seconds
        seconds = now - self._since - spent.pop("aside", 0.0)
        self._since, self._seconds = now, defaultdict(float)
        return seconds, spent
