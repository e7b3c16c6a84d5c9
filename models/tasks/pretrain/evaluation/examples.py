"""A few held-out samples with the model's answers, for `metaloom report`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from metaloom.datasets.loader.source import Loaded
from metaloom.datasets.media.clips import ClipSampling
from metaloom.datasets.sampling import at_most
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.video_text.source import VideoTextSource
from metaloom.engine.evaluation.evaluator import Evaluator, ReportExample, Scores
from metaloom.engine.evaluation.outputs import picture_address
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel
from metaloom.models.tasks.pretrain.objectives.forward import ForwardPass, Output, Pool, moved_to_attention
from metaloom.models.tasks.pretrain.objectives.registry import visual_objectives
from metaloom.models.vision.frames import PATCH

_SHOWN, _MOST_FRAMES, _THUMBNAIL = 4, 4, 96


def masked_examples(
    name: str,
    model: VideoLanguageModel,
    forward: ForwardPass,
    source: VideoTextSource,
    indices: list[int],
    evaluator: Evaluator,
) -> list[ReportExample]:
    """With the masks that the evaluation had."""
    visual = visual_objectives(forward.objectives)
    words = [objective for objective in forward.objectives if objective in ("mlm", "answer")]

    def show(loaded: Loaded) -> list[ReportExample]:
        batch = moved_to_attention(model, loaded.data) if forward.attended_masks else loaded.data
        outputs = replace(forward, objectives=[*words, *visual], attended_masks=False)(model, batch, Pool())
        frames, mask = batch.visual.cpu() / 255, batch.patch_mask.cpu()
        views = {"frames": frames} | ({"masked": _pasted(frames, mask, torch.tensor(0.5))} if visual else {})
        for objective in visual:
            target, output = forward.targets[objective], outputs[objective]
            hidden = mask[:, :-1] | mask[:, 1:] if target.span == 2 else mask
            if hidden.any():
                drawn = target.pictures(output.prediction.float(), output.target)
                for label, patches in zip(("predicted", "true"), drawn, strict=True):
                    views[f"{objective}, {label}"] = _pasted(0.75 + frames / 4, hidden, patches.cpu())
        return [
            ReportExample(
                "Masked patches and words" if visual else "Masked words",
                source.dataset.sample(index).caption.text,
                [note for objective in words for note in _filled_in(outputs[objective], number, source)],
                [(label, _strip(view[number])) for label, view in views.items()],
            )
            for number, index in enumerate(loaded.indices)
        ]

    if not (words or visual):
        return []
    chosen = [indices[place] for place in at_most(_SHOWN, len(indices))]
    return [each for batch in evaluator.map_source(name, source, chosen, _SHOWN, show)[0] for each in batch]


def retrieval_examples(dataset: MediaDataset, indices: list[int], scores: Scores) -> list[ReportExample]:
    queries = [row for row in scores.predictions if row["evaluation"] == "t2v"]
    if not queries:
        return []
    queries = [queries[place] for place in at_most(_SHOWN, len(queries))]
    wanted = {key for query in queries for key in (query["key"], *query["top"])}
    index_of = {key: index for index in reversed(indices) if (key := dataset.key(index)) in wanted}

    def thumbnail(key: str) -> str:
        sampling = ClipSampling(1 if dataset.is_images else 2, _THUMBNAIL, "center")
        return picture_address(
            np.hstack(list(dataset.read_clip(dataset.sample(index_of[key]), sampling).frames))
        )

    return [
        ReportExample(
            "Top retrievals",
            query["text"],
            [f"Its own, {query['key']}, is at rank {query['rank']}."],
            [
                (f"{place}. {key}{' ✓' * (key == query['key'])}", thumbnail(key))
                for place, key in enumerate(query["top"], 1)
            ],
        )
        for query in queries
    ]


def _filled_in(output: Output, sample: int, source: VideoTextSource) -> Iterator[str]:
    rows, word = output.sample == sample, source.tokenizer.word
    for true, best in zip(output.target[rows].tolist(), output.prediction[rows].topk(3).indices, strict=True):
        yield f"For the hidden “{word(true)}” it guessed: {', '.join(map(word, best.tolist()))}."


def _pasted(frames: Tensor, mask: Tensor, patches: Tensor) -> Tensor:
    """Frames [B, T, H, W, 3] with `patches` [N, 32, 32, 3] where `mask` [B, T or fewer, h, w] is true."""
    grid = rearrange(
        frames[:, : mask.shape[1]], "b t (h y) (w x) c -> b t h w y x c", y=PATCH, x=PATCH
    ).clone()
    grid[mask] = patches
    return rearrange(grid, "b t h w y x c -> b t (h y) (w x) c")


def _strip(frames: Tensor) -> str:
    side_by_side = rearrange(frames[:_MOST_FRAMES], "t h w c -> h (t w) c")
    return picture_address((side_by_side.nan_to_num().clamp(0, 1) * 255).round().byte().numpy())
