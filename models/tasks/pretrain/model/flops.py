"""The floating-point operations of a training step's matrix products, from which the log has utilisation."""

from collections.abc import Collection

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from metaloom.datasets.video_text.batch import VideoTextBatch
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel
from metaloom.models.tasks.pretrain.objectives.registry import HEAD_OF
from metaloom.models.vision.config import SwinShape
from metaloom.torch_internals import CPU_ATTENTION

_WITH_BACKWARD = 3


def vision_flops(model: VideoLanguageModel, frames: int, size: int, device: torch.device) -> float:
    """For one clip, counted in a real pass, because the encoder may be any transformers model."""
    formulas = {CPU_ATTENTION: lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model.vision(torch.zeros(1, frames, 3, size, size, device=device))
    forward: float = counter.get_total_flops()
    if not any(parameter.requires_grad for parameter in model.vision.parameters()):
        return forward
    shape = model.architecture.vision
    survival = 1 - shape.drop_path / 2 if isinstance(shape, SwinShape) else 1
    return _WITH_BACKWARD * survival * forward


def language_flops(
    model: VideoLanguageModel, batch: VideoTextBatch, objectives: Collection[str], negatives: int
) -> float:
    """The text encoder, fusion and the word head. Teachers, recomputation and small heads are left out."""
    shape, counts = model.architecture.text, batch.counts
    texts, length = batch.texts.ids.shape
    frames, rows, columns = batch.patch_mask.shape[1:]
    tokens, width = frames * (1 + rows * columns) + length, shape.width

    def layer(queries: float, keys: int) -> float:
        """One sequence's share, but for projecting its keys and values."""
        return queries * (4 * width * (width + shape.mlp_width) + 4 * width * keys)

    keys_values = 4 * width * width
    reads = []
    if set(objectives) - {"vtc", "causal_mlm"}:
        reads.append(1 + counts.most_words + counts.most_patches)
    reads += [1 + counts.most_words] * ("causal_mlm" in objectives) + [1] * negatives * ("vtm" in objectives)
    deeper = (shape.fusion_layers - 1) * (layer(tokens, tokens) + tokens * keys_values)
    fusion = sum(deeper + layer(read, tokens) for read in reads) + bool(reads) * tokens * keys_values
    text = shape.encoder_layers * len(batch.texts.slots) * (layer(1, length) + keys_values)
    word_heads = sum(HEAD_OF.get(name) == "words" for name in objectives)
    words = word_heads * counts.words * 2 * width * (width + shape.vocabulary)
    return _WITH_BACKWARD * (texts * fusion + text + words)
