"""Images with captions, whether they are pictures in a TSV dataset or region features."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from metaloom.datasets.loader.source import none_readable
from metaloom.datasets.media.clips import ClipSampling
from metaloom.datasets.storage.dataset import TsvDataset
from metaloom.datasets.storage.lint import start_up_errors
from metaloom.datasets.video_text.feature_cache import FeatureCache
from metaloom.errors import BadSampleError, InputError
from metaloom.models.tasks.retrieval.data import RegionCaptions


class PictureCaptions:
    region_width = None

    def __init__(self, path: Path, sampling: ClipSampling) -> None:
        self.path, self.sampling = path, sampling
        self.cache: FeatureCache | None = None
        """Stands in for the pixels."""
        self.dataset = TsvDataset(path)
        if not self.dataset.is_images:
            raise InputError(f"{path} does not hold still images. For videos, use the pretrain task.")
        if not any(self.texts()):
            raise InputError(f"{path} has no captions. Add them with `metaloom data yaml --caption`.")

    @property
    def owners(self) -> np.ndarray:
        return self.dataset.table.pairs[:, 0]

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def key(self, index: int) -> str:
        return self.dataset.key(index)

    def caption(self, index: int) -> str:
        sample = self.dataset.sample(index)
        if not sample.caption.text:
            raise BadSampleError(f"{self.path}: a caption of {sample.key} is empty. Write it, or remove it.")
        return sample.caption.text

    def image(self, index: int, rng: np.random.Generator | None) -> np.ndarray:
        """uint8 [size, size, 3], or the cached float16 [tokens, width]."""
        sample = self.dataset.sample(index)
        if self.cache:
            return np.asarray(self.cache.read(sample)[0])
        pixels: np.ndarray = self.dataset.read_clip(sample, self.sampling, rng).frames[0]
        is_mirrored = rng is not None and self.sampling.crop == "random" and rng.random() < 0.5
        return pixels[:, ::-1] if is_mirrored else pixels

    def texts(self) -> Iterator[str]:
        """Parses each row once, where `caption` would for each of its captions."""
        for media, pairs in itertools.groupby(self.dataset.table.grouped_pairs, key=lambda pair: pair[0]):
            shard, row = self.dataset.locate(int(media))
            with suppress(BadSampleError, IndexError):  # It is reported when it is drawn.
                captions = shard.row(row)[1]
                yield from (captions[number].text for _, number in pairs)


CaptionedImages = PictureCaptions | RegionCaptions
"""Both are indexed by caption, and `owners` [captions] numbers the image that each belongs to."""


def open_captioned_images(data: Path, features: Path | None, sampling: ClipSampling) -> CaptionedImages:
    if data.suffix.lower() not in (".yaml", ".yml", ".tsv"):
        return RegionCaptions(data, features)
    if features:
        raise InputError(f"`features` goes with a caption file, and {data} has its own images. Remove it.")
    return PictureCaptions(data, sampling)


def reading_problems(sets: Collection[CaptionedImages]) -> list[str]:
    problems = start_up_errors(data.path for data in sets if isinstance(data, PictureCaptions))
    for data in sets:
        if isinstance(data, RegionCaptions):
            problems += none_readable(data.path, len(data.owners), partial(data.image, rng=None))
    return problems
