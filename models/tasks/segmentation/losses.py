"""The prediction and clip-contrastive losses, for each frame and each clip."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from metaloom.models.precision import full_precision
from metaloom.models.tasks.segmentation.model import frames_present

FEWEST_CLIPS = 4
"""With fewer, some clip has no negative."""


def frame_errors(predicted: Tensor, features: Tensor) -> Tensor:
    """The mean squared error of each frame of [..., T, D]."""
    return (predicted.float() - features).square().mean(-1)


def clip_counts(lengths: Tensor, clip: int) -> Tensor:
    """Each window's whole clips, or 0 where there are too few to contrast."""
    counts = lengths // clip
    return counts * (counts >= FEWEST_CLIPS)


def contrast_losses(terms: Tensor, lengths: Tensor, clip: int, temperature: float) -> Tensor:
    """From the frames' terms [B, T, H] to each clip's loss [B, T // clip], which is 0 at padding.

    A clip is drawn to its neighbours and pushed from the rest of its window. The sum over negatives
    leaves the positive out, so the loss can be below zero.
    """
    most = terms.shape[1] // clip
    present = frames_present(clip_counts(lengths, clip), most)
    with full_precision(terms):
        clips = normalize(terms[:, : most * clip].unflatten(1, (most, clip)).sum(2), dim=-1)
        similarity = clips @ clips.mT / temperature
    places = torch.arange(most, device=terms.device)
    gaps = (places[:, None] - places).abs()
    neighbours, others = (gaps == 1) & present[:, None], (gaps > 1) & present[:, None]
    pull = (similarity * neighbours).sum(-1) / neighbours.sum(-1).clamp(min=1)
    push = similarity.masked_fill(~others, torch.finfo(similarity.dtype).min).logsumexp(-1)
    return torch.where(present, push - pull, 0)
