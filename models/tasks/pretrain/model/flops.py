"""The floating-point operations of a training step's matrix products, from which the log has utilisation."""

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from metaloom.datasets.video_text.batch import VideoTextBatch
from metaloom.engine.optim.freezing import is_frozen
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel
from metaloom.models.tasks.pretrain.objectives.forward import ForwardPass
from metaloom.torch_internals import CPU_ATTENTION

_WITH_BACKWARD = 3


def vision_flops(
    model: VideoLanguageModel, frames: int, is_cached: bool, size: int, device: torch.device
) -> float:
    """For one clip, counted in a real pass, because the encoder may be any transformers model."""
    formulas = {CPU_ATTENTION: lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model.vision(torch.zeros(1, frames, 3, size, size, device=device))
    forward: float = counter.get_total_flops()
    frozen = 1.0 if is_frozen(model.vision) else model.vision.share_frozen
    return forward * (frozen * (not is_cached) + (1 - frozen) * _WITH_BACKWARD * model.vision.share_computed)


def step_flops(
    model: VideoLanguageModel, batch: VideoTextBatch, forward: ForwardPass, per_clip: float
) -> float:
    """Teachers, recomputation, gradient caching's first pass and small heads are left out."""
    flops, passes = _language_flops(model, batch, forward), 1.0
    if model.text_tower and (forward.contrasts or forward.aligned):
        kept = 1 - forward.contrastive.drop_patches
        is_shared = kept == 1 and not any(each.needs.pixels for each in forward.objectives)
        has_others = len(forward.objectives) > forward.contrasts + bool(forward.aligned)
        passes = kept + (has_others and not is_shared)
    if model.text_tower and forward.contrasts and batch.texts.tower is not None:
        weights = [value for block in model.text_tower.blocks() for value in block.parameters()]
        if_frozen = forward.cached_texts is None
        per_token = sum(
            2 * value.numel() * (_WITH_BACKWARD if value.requires_grad else if_frozen) for value in weights
        )
        texts = len(batch.distinct[0] if batch.distinct and not forward.bucketed_to else batch.texts.tower)
        flops += per_token * texts * batch.texts.tower.shape[1]
    return flops + passes * per_clip * len(batch.visual)


def _language_flops(model: VideoLanguageModel, batch: VideoTextBatch, forward: ForwardPass) -> float:
    """The text encoder, fusion and the word head."""
    shape, counts = model.architecture.text, batch.counts
    if shape is None or (forward.towers and not any(each.fusion(True) for each in forward.objectives)):
        return 0
    texts, length = batch.texts.ids.shape
    frames, rows, columns = batch.patch_mask.shape[1:]
    tokens, width = frames * (1 + rows * columns) + length, shape.width

    def layer(queries: float, keys: int) -> float:
        """One sequence's share, but for projecting its keys and values."""
        return queries * (4 * width * (width + shape.mlp_width) + 4 * width * keys)

    keys_values = 4 * width * width
    reads = [1 + counts.most_words + counts.most_patches] * forward.fuses_own_pairs
    reads += [read for objective in forward.objectives for read in objective.other_pairs(batch, forward)]
    deeper = (shape.fusion_layers - 1) * (layer(tokens, tokens) + tokens * keys_values)
    fusion = sum(deeper + layer(read, tokens) for read in reads) + bool(reads) * tokens * keys_values
    text = shape.encoder_layers * len(batch.texts.slots) * (layer(1, length) + keys_values)
    word_heads = sum(objective.head == "words" for objective in forward.objectives)
    words = word_heads * counts.words * 2 * width * (width + shape.vocabulary)
    return _WITH_BACKWARD * (texts * fusion + text + words)
