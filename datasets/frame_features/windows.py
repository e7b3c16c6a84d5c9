"""Videos' features as sources: overlapping windows for training, and whole videos for evaluation."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from metaloom.datasets.frame_features.videos import FeatureVideos


class FrameBatch(NamedTuple):
    features: Tensor
    """[B, T, D], padded at the end."""
    lengths: Tensor
    """[B]"""


class Windows:
    """A video's last window ends with the video, so no frame is dropped and only short videos are padded."""

    def __init__(self, videos: FeatureVideos, window: int, stride: int) -> None:
        self._videos, self._window, self._stride = videos, window, stride
        self._last_starts = np.maximum(videos.lengths - window, 0)
        self._firsts = np.append(0, np.cumsum(np.ceil(self._last_starts / stride).astype(np.int64) + 1))
        self.fingerprint = f"{videos.fingerprint}:{window}:{stride}"

    @classmethod
    def whole(cls, videos: FeatureVideos) -> "Windows":
        """One for each video, in their order."""
        return cls(videos, int(videos.lengths.max()), stride=1)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def key(self, index: int) -> str:
        video, start = self._locate(index)
        return self._videos.key(video) + (f"@{start}" if start else "")

    def example(self, index: int, rng: np.random.Generator) -> Tensor:
        video, start = self._locate(index)
        return torch.from_numpy(self._videos.read(video, start, start + self._window))

    def collate(self, examples: list[Tensor]) -> FrameBatch:
        return FrameBatch(pad_sequence(examples, batch_first=True), torch.tensor(list(map(len, examples))))

    def _locate(self, index: int) -> tuple[int, int]:
        video = int(np.searchsorted(self._firsts, index, side="right")) - 1
        return video, int(min((index - self._firsts[video]) * self._stride, self._last_starts[video]))
