"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request that the trainer answers at a step boundary."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from metaloom.datasets.loader.processes import STOP_SIGNALS

_ECHO_SECONDS = 1.0
"""One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher."""


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self._received_at = 0.0

    def receive(self, number: int) -> None:
        """A second Ctrl-C does not wait for the save."""
        if not self.signal:
            self.signal, self._received_at = number, time.monotonic()
        # A rank may be deep in a computation when the echo comes, so its launcher decides for it.
        is_echo = time.monotonic() - self._received_at < _ECHO_SECONDS or "RANK" in os.environ
        if number == signal.SIGINT and not is_echo:
            raise KeyboardInterrupt


@contextlib.contextmanager
def handling(receive: Callable[[int], None]) -> Iterator[None]:
    """Sends the stop signals to `receive`. Python allows that only in the main thread."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, frame: receive(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
