"""`metaloom search`: exact nearest neighbours among stored embeddings, a block of rows at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metaloom.datasets.files.text import missing_file
from metaloom.engine.machine import device_named
from metaloom.errors import InputError
from metaloom.models.tasks.pretrain.evaluation.config import InputSettings
from metaloom.models.tasks.pretrain.inference import TrainedModel
from metaloom.tools.embeddings.folder import DESCRIPTION, EmbeddingFolder, weights_digest
from metaloom.tools.terminal import table

_BLOCK_ROWS = 2**14

Match = dict[str, Any]


def search_folder(
    path: Path,
    texts: Sequence[str],
    media: Sequence[Path],
    among: str,
    top: int,
    model: Path | None,
    device: str,
) -> Iterator[tuple[str, list[Match]]]:
    """Each query with its matches, the best first."""
    folder, kind = EmbeddingFolder(path), "media" if among == "media" else "text"
    description, vectors = folder.description(), folder.vectors(kind)
    problems = [missing_file(each) for each in media if not each.exists()]
    problems += ["Give --text or --media to search by."] * (not texts and not media)
    problems += [f"{path} holds no {among}."] * (not len(vectors))
    if problems:
        raise InputError(*problems)
    target, trained = device_named(device), _model_of(path, description, model)
    trained.move_to(target)
    queries = np.concatenate(
        ([trained.embed_text(texts)] if texts else []) + ([trained.embed_media(list(media))] if media else [])
    )
    for query, rows, scores in zip([*texts, *map(str, media)], *nearest(vectors, queries, top), strict=True):
        found = zip(rows.tolist(), scores.tolist(), folder.rows(kind, rows.tolist()), strict=True)
        yield query, [{"score": score, "row": row} | fields for row, score, fields in found]


def nearest(vectors: np.ndarray, queries: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows and cosines, [queries, top] each. Of equal ones, the earlier row comes first."""
    rows, scores = np.empty((len(queries), 0), np.int64), np.empty((len(queries), 0), np.float32)
    for start in range(0, len(vectors), _BLOCK_ROWS):
        block = queries @ vectors[start : start + _BLOCK_ROWS].T
        rows = np.hstack([rows, np.broadcast_to(start + np.arange(block.shape[1]), block.shape)])
        scores = np.hstack([scores, block])
        best = np.argsort(-scores, kind="stable")[:, :top]
        rows, scores = np.take_along_axis(rows, best, 1), np.take_along_axis(scores, best, 1)
    return rows, scores


def match_lines(matches: Sequence[Match]) -> Iterator[str]:
    def detail(match: Match) -> str:
        times = [
            f"{word} {match[end]:g} s"
            for word, end in (("from", "start"), ("to", "end"))
            if match.get(end) is not None
        ]
        return str(match.get("caption", " ".join(times)))

    return table(
        ["cosine", "key", ""], [[f"{each['score']:.4f}", each["key"], detail(each)] for each in matches]
    )


def _model_of(path: Path, description: dict[str, Any], given: Path | None) -> TrainedModel:
    """With the weights and the settings that made the stored embeddings."""
    name = given or Path(description["model"])
    if not given and name.is_absolute() and not name.exists():
        raise InputError(f"{path} was made with {name}, which is gone. Name a copy of it with --model.")
    try:
        settings = InputSettings.model_validate(description["settings"])
    except ValueError:
        raise InputError(f"{path / DESCRIPTION} has damaged settings. Copy it again.") from None
    trained = TrainedModel(name, settings)
    if weights_digest(trained.module) != description["weights"]:
        raise InputError(
            f"{name} does not have the weights that made {path}. Name those with --model, or embed anew."
        )
    return trained
