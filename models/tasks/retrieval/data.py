"""Images given as region features in a .npy file, with their captions in a text file."""

import hashlib
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.array_files import open_array
from metaloom.datasets.files.cache import cached
from metaloom.datasets.sentence_files import SentenceFile
from metaloom.datasets.spreading import at_most
from metaloom.errors import BadSampleError, InputError

_HASHED_ROWS = 16


class RegionFile:
    """[images, regions, width], or [images, width] for one region each. A region of zeros is padding."""

    def __init__(self, path: Path) -> None:
        self.path = path
        shape = self.array.shape
        if len(shape) not in (2, 3) or 0 in shape:
            raise InputError(f"{path} has the shape {list(shape)}. Save it as [images, regions, width].")
        self.width: int = shape[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return RegionFile, (self.path,)

    @cached_property
    def array(self) -> np.ndarray:
        return open_array(self.path)

    def __len__(self) -> int:
        return len(self.array)

    @property
    def fingerprint(self) -> str:
        """Of a few rows, because the file can hold tens of gigabytes."""
        digest = hashlib.sha256(str(self.array.shape).encode())
        for row in at_most(_HASHED_ROWS, len(self)):
            digest.update(self.array[row].tobytes())
        return digest.hexdigest()[:16]

    def key(self, row: int) -> str:
        return f"{self.path.name}[{row}]"

    def regions(self, row: int) -> NDArray[np.float32]:
        """[regions, width]"""
        with np.errstate(over="ignore"):
            regions = np.array(self.array[row], np.float32, ndmin=2)
        if not np.isfinite(regions).all() or not regions.any():
            fault = "holds NaN or infinity" if regions.any() else "is all zeros"
            raise BadSampleError(f"{self.path}, row {row}: it {fault}. Extract this image's features again.")
        return regions

    def first_copies(self) -> NDArray[np.int64]:
        """For each row, where its run of equal rows starts. It may read the whole file, so it is kept."""

        def find(folder: Path) -> None:
            rows, starts = self.array, np.arange(len(self))
            for row in range(1, len(rows)):
                if np.array_equal(rows[row, 0], rows[row - 1, 0]) and np.array_equal(
                    rows[row], rows[row - 1]
                ):
                    starts[row] = starts[row - 1]
            np.save(folder / "starts.npy", starts)

        return np.asarray(np.load(cached("regions", [self.path], None, find) / "starts.npy"))


class RegionCaptions:
    """Each image has the same number of consecutive lines, or its row is repeated for each of its lines."""

    def __init__(self, captions: Path, features: Path | None = None) -> None:
        self.path = captions
        if captions.suffix.lower() == ".npy":
            raise InputError(f"{captions} holds features. Name its caption file, such as dev_caps.en.txt.")
        self._captions = SentenceFile(captions)
        self._features = RegionFile(features or _features_beside(captions))
        self.region_width = self._features.width
        each, left_over = divmod(len(self._captions), len(self._features))
        if left_over:
            raise InputError(
                f"{self._captions.size_in_words()}, which the {len(self._features):,} rows of "
                f"{self._features.path} cannot share equally. Give each row as many captions, one on a line."
            )
        self.owners = self._features.first_copies() if each == 1 else np.arange(len(self._captions)) // each

    @property
    def fingerprint(self) -> str:
        return self._captions.fingerprint + self._features.fingerprint

    def key(self, index: int) -> str:
        return self._features.key(int(self.owners[index]))

    def caption(self, index: int) -> str:
        return self._captions.sentence(index)

    def image(self, index: int, rng: np.random.Generator | None) -> np.ndarray:
        return self._features.regions(int(self.owners[index]))

    def texts(self) -> Iterator[str]:
        return iter(self._captions)


def _features_beside(captions: Path) -> Path:
    if named := re.fullmatch(r"(.+)_caps(\..+)?", captions.name, re.IGNORECASE):
        return captions.with_name(f"{named[1]}_ims.npy")
    raise InputError(
        f"{captions} is not a dataset yaml, nor named like dev_caps.en.txt, whose features are dev_ims.npy. "
        "Name its .npy file in `features`."
    )
