"""Periods such as `2000`, `1ep` and `30min`, and the one place where they are turned into steps or time."""

import re
import time
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator

_SECONDS = {"s": 1, "min": 60, "h": 3600}
_WITH_UNIT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ep|s|min|h)")


def _checked(value: Any) -> int | str:
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    if isinstance(value, str) and _WITH_UNIT.fullmatch(value.strip().lower()):
        return value.strip().lower()
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0 and value % 1 == 0:
        return int(value)
    raise ValueError("write a number of steps, or a period such as 1ep, 0.5ep, 90s, 30min or 2h")


Period = Annotated[int | str, BeforeValidator(_checked)]


class Cadence:
    """Says when something periodic is due. A period of 0 never is."""

    def __init__(self, period: int | str, steps_for_epochs: Callable[[float], int]) -> None:
        self.steps, self._seconds = 0, 0.0
        if isinstance(period, int):
            self.steps = period
        elif match := _WITH_UNIT.fullmatch(period):
            amount, unit = float(match[1]), match[2]
            if unit == "ep":
                self.steps = steps_for_epochs(amount)
            else:
                self._seconds = amount * _SECONDS[unit]
        self.restart()

    def restart(self, since: float | None = None) -> None:
        self._since = time.monotonic() if since is None else since

    def is_due(self, step: int) -> bool:
        """Clocks differ between ranks, so they must agree on the answer before acting on it."""
        if self.steps:
            return step > 0 and step % self.steps == 0
        return 0 < self._seconds <= time.monotonic() - self._since
