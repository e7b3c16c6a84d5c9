"""Rounds a batch's varying sizes up, so that compiled blocks meet only a few shapes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from metaloom.datasets.video_text.batch import Texts, VideoTextBatch

BUCKET = 32
_TOKEN_BUCKETS = 4
"""How many different counts of text tokens a batch of one shape can have."""


def rounded_up(count: int, step: int = BUCKET) -> int:
    return count + -count % step


def first_true(flags: Tensor, count: int) -> Tensor:
    """Along the last axis, the places of the true values, then others, up to `count`.

    Unlike `nonzero`, it need not wait for the device to learn the size of its result.
    """
    return (~flags).byte().argsort(stable=True)[..., :count]


def with_bucketed_text(batch: VideoTextBatch, max_tokens: int) -> VideoTextBatch:
    """More padding, which changes no loss. Some of it joins `slots`, and is computed in vain."""
    ids, present, slots = batch.texts
    more = 0, min(rounded_up(ids.shape[1]), max_tokens) - ids.shape[1]
    present = F.pad(present, more)
    slots = first_true(present.flatten(), rounded_up(len(slots), -(-present.numel() // _TOKEN_BUCKETS)))
    return batch._replace(
        texts=Texts(F.pad(ids, more), present, slots),
        word_mask=F.pad(batch.word_mask, more),
        attention=batch.attention._replace(
            word_noise=F.pad(batch.attention.word_noise, more, value=-torch.inf)
        ),
    )
