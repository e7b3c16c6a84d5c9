"""A reel is a clip's frames, wherever they are kept, from which a few are taken without touching the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from metaloom.datasets.media.images import Pixels, decode_image

PACKED_FRAMES = 32
"""How many frames `pack` keeps by default. Unpacked media offer the same, so both give equal clips."""
MAX_FRAMES = 4096

Picture = bytes | Pixels
"""An encoded image, or its pixels."""


class Frame(NamedTuple):
    picture: Picture
    moment: float
    """Seconds into the video, or else the frame's number. Equal for two copies of one frame."""

    def pixels(self, min_side: int | None = None) -> Pixels:
        return decode_image(self.picture, min_side) if isinstance(self.picture, bytes) else self.picture


class Reel(Protocol):
    def __len__(self) -> int: ...

    def take(self, positions: Sequence[int]) -> Iterator[Frame]:
        """The frames at these ascending positions, one at a time. Raises BadSampleError."""


@dataclass(frozen=True)
class StillReel:
    """Frames kept one by one: in a TSV row, a folder or memory."""

    fetch: Callable[[int], Picture]
    numbers: Sequence[int]
    times: Sequence[float] | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, positions: Sequence[int]) -> Iterator[Frame]:
        numbers = [self.numbers[position] for position in positions]
        return (Frame(self.fetch(n), self.times[n] if self.times else n) for n in numbers)
