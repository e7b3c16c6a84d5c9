"""A machine's speed drifts, so contenders take turns, and a ratio is taken within each round."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence

Series = Sequence[float]


def take_turns(
    contenders: Mapping[str, Iterator[int]], rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Each contender yields how many samples it has just made. Returns samples per CPU-second, by round."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for work in contenders.values():
        next(work)
    for _ in range(rounds):
        for name, work in contenders.items():
            start, samples = time.process_time(), 0
            while (spent := time.process_time() - start) < seconds:
                samples += next(work)
            rates[name].append(samples / spent)
    return rates


def ratios(series: Series, others: Series) -> list[float]:
    return [value / other for value, other in zip(series, others, strict=True)]


def spread(series: Series, style: str) -> str:
    """The median, then the lowest and highest."""
    return f"{statistics.median(series):{style}} ({min(series):{style}} to {max(series):{style}})"


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
