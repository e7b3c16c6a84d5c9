"""Fills a feature cache with a frozen vision encoder's output, the ranks sharing the work."""

import hashlib
import json
import logging
import math
import shutil
import uuid
from pathlib import Path

import numpy as np
import torch

from metaloom.datasets import feature_cache
from metaloom.datasets.clips import ClipSampling
from metaloom.datasets.gallery import GallerySource, gallery_items
from metaloom.datasets.source import Loaded
from metaloom.datasets.tsv_dataset import TsvDataset
from metaloom.engine import durable
from metaloom.engine.evaluation import Evaluator
from metaloom.engine.periods import Cadence
from metaloom.models.frames import PATCH, normalize
from metaloom.models.video_language import VideoLanguageModel

logger = logging.getLogger("metaloom")

_FRAMES_AT_ONCE = 32


def cached_features(
    model: VideoLanguageModel,
    data: Path,
    sampling: ClipSampling,
    whole_media: bool,
    root: Path,
    evaluator: Evaluator,
) -> Path:
    """The folder that holds them, named after everything that they depend on. Made if need be."""
    dataset, ranks = TsvDataset(data), evaluator.ranks
    settings = (
        feature_cache.FORMAT_VERSION,
        dataset.fingerprint,
        ranks.on_first(dataset.pixel_stamp),
        sampling,
        whole_media,
        evaluator.machine.dtype,
    )
    digest = hashlib.sha256(f"{settings} {model.architecture.vision.model_dump_json()}".encode())
    for value in model.vision.state_dict().values():
        digest.update(value.cpu().contiguous().numpy().data)
    folder = root / digest.hexdigest()[:24]
    if ranks.on_first(folder.is_dir):
        return folder

    items, _ = gallery_items(data.name, dataset, range(len(dataset)), whole_media)
    clip_ids = np.array(sorted(feature_cache.clip_id(item.sample) for item in items), dtype=np.int64)
    source = GallerySource(dataset, {item.index: item for item in items}, sampling)
    shape = (len(items), sampling.frames, 1 + (sampling.size // PATCH) ** 2, model.vision.width)
    row_bytes = 2 * math.prod(shape[1:])
    logger.info(
        "Encoding %d clips of %s once, into %s (%.2f GB).",
        len(items),
        data.name,
        folder,
        len(items) * row_bytes / 1e9,
    )
    draft = root / f".{ranks.on_first(lambda: uuid.uuid4().hex)}.partial"

    progress = Cadence("30s", int)

    def begin() -> int:
        draft.mkdir(parents=True)
        np.save(draft / feature_cache.CLIP_IDS, clip_ids)
        return int(np.lib.format.open_memmap(draft / feature_cache.FEATURES, "w+", np.float16, shape).offset)

    def encode(loaded: Loaded) -> None:
        features = model.vision(normalize(loaded.data[:, 0])).to("cpu", torch.float16).numpy()
        # Plain writes, because ranks on different machines cannot share a mapping.
        with (draft / feature_cache.FEATURES).open("r+b") as file:
            for index, values in zip(loaded.indices, features, strict=True):
                row = int(clip_ids.searchsorted(feature_cache.clip_id(source.items[index].sample)))
                file.seek(header_bytes + row * row_bytes)
                file.write(values.tobytes())
        if progress.is_due(0):
            progress.restart()
            logger.info("Encoded %d of %d.", list(source.items).index(loaded.indices[-1]) + 1, len(items))

    def finish(reasons: dict[int, str]) -> None:
        (draft / feature_cache.UNREADABLE).write_text(json.dumps(reasons))
        if not folder.is_dir():  # Another job may have been quicker.
            durable.publish_folder(draft, folder)

    try:
        header_bytes = ranks.on_first(begin)
        batch = max(1, _FRAMES_AT_ONCE // sampling.frames)
        _, bad = evaluator.map_source(data.name, source, list(source.items), batch, encode)
        reasons = {feature_cache.clip_id(source.items[sample.index].sample): sample.reason for sample in bad}
        ranks.on_first(lambda: finish(reasons))
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder
