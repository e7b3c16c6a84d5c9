"""`metaloom embed`: ranks take whole parts, so the files are the same however the work was shared or cut."""

import contextlib
import itertools
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from metaloom.engine.config.reading import Problems
from metaloom.engine.distributed.ranks import Ranks, joined_ranks
from metaloom.engine.machine import Machine, MachineConfig, explaining_out_of_memory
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

    with joined_ranks(machine.device, config.rank_timeout) as ranks:
        if is_new := ranks.on_first(lambda: folder.begin(job)):
            _embed_parts(embedder, parts, folder, machine, ranks)
    if ranks.is_first:  # The others need not wait for it, which could outlast `rank_timeout`.
        counts = folder.finish(job, len(parts), data) if is_new else folder.description()["counts"]
        _tell(counts, out, source.max_tokens, "Wrote" if is_new else "Already done, in")


def _embed_parts(
    embedder: Embedder, parts: list[range], folder: EmbeddingFolder, machine: Machine, ranks: Ranks
) -> None:
    """Ranks meet after each round of parts, so that none waits long enough to time out."""
    left = ranks.on_first(lambda: [number for number in range(len(parts)) if not folder.has_part(number)])
    if len(left) < len(parts):
        logger.info("Resuming: %d of %d parts are done.", len(parts) - len(left), len(parts))
    batches = embedder.batches(start for number in left[ranks.rank :: ranks.size] for start in parts[number])

    def embed(numbers: list[int]) -> None:
        for number in numbers:
            with explaining_out_of_memory("Embedding ran out of memory. Lower `batch`."), machine.autocast():
                found = list(itertools.islice(batches, len(parts[number])))
            folder.write_part(number, Embeddings.joined(found))

    rounds = range(0, len(left), ranks.size)
    with contextlib.closing(batches):
        for first in with_progress(rounds, "Embedding, in parts", len(rounds)) if ranks.is_first else rounds:
            ranks.collect(partial(embed, left[first + ranks.rank :][:1]))


def _tell(counts: dict[str, int], out: Path, max_tokens: int, verb: str) -> None:
    if counts["unreadable"]:
        logger.warning(
            "%d clip(s) could not be read, and are listed in %s.", counts["unreadable"], out / UNREADABLE
        )
    if counts["captions_cut"]:
        logger.warning("%d caption(s) were cut at %d tokens.", counts["captions_cut"], max_tokens)
    logger.info(
        "%s %s: %s media and %s captions.", verb, out, f"{counts['media']:,}", f"{counts['captions']:,}"
    )
