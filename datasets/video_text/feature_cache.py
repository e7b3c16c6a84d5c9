"""A frozen encoder's output for every clip of a dataset, kept in files."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from metaloom.datasets.files.ranges import ArrayFile
from metaloom.datasets.sampling import keyed_seed
from metaloom.datasets.storage.dataset import Sample
from metaloom.errors import BadSampleError

FORMAT_VERSION = 1
FEATURES, CLIP_IDS, UNREADABLE = "features.npy", "clip_ids.npy", "unreadable.json"
"""float16 [clips, T, 1 + h*w, C]; each row's `clip_id`, ascending; and the reason for each empty row."""


def clip_id(sample: Sample) -> int:
    return keyed_seed(sample.media, str(sample.caption.span))


class FeatureCache:
    """Made with the source, and pointed at its folder once there is an encoder to fill it."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def open(self, folder: Path) -> None:
        self._folder = folder
        self._features = ArrayFile.of_npy(folder / FEATURES)
        self._clip_ids = np.load(folder / CLIP_IDS)
        self._unreadable: dict[str, str] = json.loads((folder / UNREADABLE).read_bytes())

    def read(self, sample: Sample) -> np.ndarray:
        wanted = clip_id(sample)
        if reason := self._unreadable.get(str(wanted)):
            raise BadSampleError(reason)
        row = int(self._clip_ids.searchsorted(wanted))
        assert self._clip_ids[row] == wanted
        return np.asarray(self._features[row])

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self._folder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._folder = None
        if state["folder"]:
            self.open(state["folder"])
