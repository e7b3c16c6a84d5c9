"""`metaloom search`: exact nearest neighbours among stored embeddings, a block of rows at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from metaloom.datasets.files.text import missing_file
from metaloom.datasets.media.clips import ClipSampling, is_image, read_media
from metaloom.datasets.video_text.batch import pad_texts
from metaloom.engine.machine import device_named
from metaloom.errors import InputError
from metaloom.models.tasks.pretrain.model.loading import load_model
from metaloom.tools.embeddings.folder import EmbeddingFolder, weights_digest
from metaloom.tools.terminal import say, table
from metaloom.torch_internals import map_tensors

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
    queries = _embed(path, description, texts, media, model, device)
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


def _embed(
    path: Path,
    description: dict[str, Any],
    texts: Sequence[str],
    media: Sequence[Path],
    given: Path | None,
    device: str,
) -> np.ndarray:
    """With the model and the settings that made the stored embeddings."""
    name, settings, target = (
        given or Path(description["model"]),
        description["settings"],
        device_named(device),
    )
    if not given and name.is_absolute() and not name.exists():
        raise InputError(f"{path} was made with {name}, which is gone. Name a copy of it with --model.")
    model, saved = load_model(name)
    if weights_digest(model) != description["weights"]:
        raise InputError(
            f"{name} does not have the weights that made {path}. Name those with --model, or embed anew."
        )
    model.to(target)
    found = []
    with torch.no_grad():
        for text in texts:
            tokens = saved.tokenizer.encode(text, settings["max_tokens"], settings["prompt"])
            if tokens.is_cut:
                say(f"warning: '{text[:40]}...' is cut at {settings['max_tokens']} tokens.")
            padded = pad_texts([tokens], saved.tokenizer.pad_id)
            found.append(model.embed_text(map_tensors(lambda tensor: tensor.to(target), padded)))
        for each in media:
            sampling = ClipSampling(
                1 if is_image(each) else settings["frames"],
                settings["size"],
                settings["crop"],
                saved.preprocessing.resample,
                key_frames=settings.get("key_frames", False),
            )
            clip = torch.tensor(read_media(each, sampling).frames, device=target)
            found.append(model.embed_video(model.encode_video(clip[None])))
    return torch.cat(found).cpu().numpy()
