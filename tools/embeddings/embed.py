"""`metaloom embed`: ranks take whole parts, so the files are the same however the work was shared or cut."""

import contextlib
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from metaloom.engine.config.reading import Problems
from metaloom.engine.distributed.ranks import joined_ranks
from metaloom.engine.machine import Machine, MachineConfig
from metaloom.errors import RunError
from metaloom.models.tasks.pretrain.embedding import Embedder, Embeddings, EmbeddingSource
from metaloom.models.tasks.pretrain.evaluation.config import InputSettings
from metaloom.models.tasks.pretrain.model.loading import load_weights, read_model_config
from metaloom.tools.embeddings.folder import UNREADABLE, EmbeddingFolder, weights_digest
from metaloom.tools.terminal import with_progress

logger = logging.getLogger("metaloom")

_LEAST_BATCHES, _MOST_PARTS, _MOST_IN_A_PART = 4, 2000, 8192


class EmbedConfig(MachineConfig, InputSettings):
    pass


def embed_dataset(model_path: Path, data: Path, overrides: Sequence[str], out: Path) -> None:
    problems = Problems.in_overrides(overrides)
    config = problems.validate(EmbedConfig)
    with problems.at():
        weights, saved = read_model_config(model_path)
        source = EmbeddingSource.of(saved, data, config)
        if config.key_frames and not source.dataset.has_video_files:
            problems.unused({"key_frames": f"{data} has no video files"})
    problems.raise_if_any()

    machine, folder, model = Machine(config), EmbeddingFolder(out), load_weights(weights, saved)
    sampling = source.sampling
    job = {
        "model": str(weights.resolve()) if weights.exists() else saved.architecture.source,
        "weights": weights_digest(model),
        "width": saved.architecture.heads.contrast,
        "dataset": str(data.resolve()),
        "samples": source.fingerprint,
        "settings": {"frames": sampling.frames, "size": sampling.size, "crop": sampling.crop}
        | {"max_tokens": source.max_tokens, "prompt": source.prompt}
        | config.model_dump(include={"captions", "batch"})
        | config.model_dump(include={"key_frames"}, exclude_defaults=True),
        "precision": str(machine.dtype).removeprefix("torch."),
    }
    starts = range(0, len(source), config.batch)
    length = max(_LEAST_BATCHES, min(len(starts) // _MOST_PARTS, _MOST_IN_A_PART // config.batch))
    parts = [starts[first : first + length] for first in range(0, len(starts), length)]
    embedder = Embedder(model.to(machine.device), source, config.batch, machine.workers, machine.take)

    def embed_own(numbers: list[int]) -> None:
        batches = embedder.batches(start for number in numbers for start in parts[number])
        with contextlib.closing(batches), machine.autocast():
            for number in (
                with_progress(numbers, "Embedding, in parts", len(numbers)) if ranks.is_first else numbers
            ):
                folder.write_part(
                    number, Embeddings.joined(list(itertools.islice(batches, len(parts[number]))))
                )

    with joined_ranks(machine.device, config.rank_timeout) as ranks:
        if not ranks.on_first(lambda: folder.begin(job)):
            logger.info("%s already holds these embeddings.", out)
            return
        left = ranks.on_first(lambda: [number for number in range(len(parts)) if not folder.has_part(number)])
        if len(left) < len(parts):
            logger.info("Resuming: %d of %d parts are done.", len(parts) - len(left), len(parts))
        ranks.collect(lambda: embed_own(left[ranks.rank :: ranks.size]))
    if ranks.is_first:  # The others need not wait for it, which could outlast `rank_timeout`.
        _tell(folder.finish(job, len(parts), data), out, source.max_tokens)


def _tell(counts: dict[str, int], out: Path, max_tokens: int) -> None:
    if not counts["media"]:
        raise RunError(f"None of the media can be read. {out / UNREADABLE} says why.")
    if counts["unreadable"]:
        logger.warning(
            "%d clip(s) cannot be read, and are listed in %s.", counts["unreadable"], out / UNREADABLE
        )
    if counts["captions_cut"]:
        logger.warning("%d caption(s) were cut at %d tokens.", counts["captions_cut"], max_tokens)
    logger.info("Wrote %s: %s media and %s captions.", out, f"{counts['media']:,}", f"{counts['captions']:,}")
