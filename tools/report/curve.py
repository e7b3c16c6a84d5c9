"""One figure over a run's steps, in memory that does not grow with the run."""

import numpy as np

MOST_POINTS = 400


class Curve:
    """When it gets too long, neighbouring points are averaged."""

    def __init__(self) -> None:
        self.total: float = 0
        """An int for as long as every value is one."""
        self.last: float = 0
        self._sums: list[list[float]] = []
        """For each point: how many values it stands for, and the sums of their steps and of themselves."""
        self._stretch = 1

    def add(self, step: int, value: float) -> None:
        self.total, self.last = self.total + value, value
        if self._sums and (point := self._sums[-1])[0] < self._stretch:
            point[:] = point[0] + 1, point[1] + step, point[2] + value
            return
        if len(self._sums) == MOST_POINTS:
            self._sums = np.reshape(self._sums, (-1, 2, 3)).sum(1).tolist()
            self._stretch *= 2
        self._sums.append([1, step, value])

    def points(self) -> tuple[list[float], list[float]]:
        """Steps, and a value at each."""
        return [steps / n for n, steps, _ in self._sums], [values / n for n, _, values in self._sums]
