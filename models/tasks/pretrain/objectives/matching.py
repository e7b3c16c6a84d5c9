"""Objectives that score pairs: a video's caption among negatives, and a question's options."""

from typing import ClassVar

import torch
from torch import Tensor

from metaloom.datasets.video_text.batch import VideoTextBatch
from metaloom.models.nn.functional import first_true
from metaloom.models.tasks.pretrain.model.fusion import summary_pairing
from metaloom.models.tasks.pretrain.objectives.base import Needs, Objective, Output, SharedHead
from metaloom.models.tasks.pretrain.objectives.forward import Activations, ForwardPass


class Matching(Objective):
    needs = Needs(negatives="group", fusion="own pair")
    shared_head: ClassVar[SharedHead] = "match"

    def count(self, batch: VideoTextBatch, forward: ForwardPass) -> int:
        return batch.counts.with_negatives * (1 + _both_ways(forward))

    def output(self, activations: Activations) -> Output:
        forward, samples = activations.forward, len(activations.video)
        negatives, is_negative = _draw_negatives(activations)
        own = torch.arange(samples, device=negatives.device)
        scores = self._scores(activations, own, negatives).view(samples, -1)
        # A draw that is no negative goes into a spare last column.
        captions = torch.cat([own[:, None], negatives.masked_fill(~is_negative, samples)], dim=1)
        table = scores.new_full((samples, samples + 1), -torch.inf)
        table = table.scatter(1, captions, scores / forward.matching.temperature)[:, :samples]
        rows = first_true(is_negative.any(1), activations.batch.counts.with_negatives)
        ways = [table, table.T] if _both_ways(forward) else [table]
        logits, right = torch.cat([way.index_select(0, rows) for way in ways]), rows.repeat(len(ways))
        return Output(logits, right, right)

    def other_pairs(self, batch: VideoTextBatch, forward: ForwardPass) -> list[int]:
        return [1] * forward.matching.negatives

    def _scores(self, activations: Activations, own: Tensor, negatives: Tensor) -> Tensor:
        """[B * (1 + K)]: each video with its own caption, and then with its negatives."""
        videos = own.repeat_interleave(negatives.shape[1])
        fused = activations.fuse(summary_pairing(activations.video, videos, negatives.flatten()))
        summaries = torch.cat([activations.words[:, :1], fused.view(*negatives.shape, -1)], dim=1)
        return activations.model.heads[self.head](summaries.flatten(0, 1))  # type: ignore[no-any-return]


class LateMatching(Matching):
    """The same question without fusion. The comparison is built in, so it takes few steps to learn."""

    needs = Needs(negatives="group")
    shared_head = "late_match"

    def other_pairs(self, batch: VideoTextBatch, forward: ForwardPass) -> list[int]:
        return []

    def _scores(self, activations: Activations, own: Tensor, negatives: Tensor) -> Tensor:
        texts = torch.cat([own[:, None], negatives], dim=1)
        pairs = own.repeat_interleave(texts.shape[1]), texts.flatten()
        head, present = activations.model.heads[self.head], activations.batch.texts.present
        return head(activations.video, activations.text, present, *pairs)  # type: ignore[no-any-return]


class MultipleChoice(Objective):
    needs = Needs(text="choice", fusion="other pairs")
    shared_head = "match"

    def count(self, batch: VideoTextBatch, forward: ForwardPass) -> int:
        return len(batch.visual)

    def output(self, activations: Activations) -> Output:
        batch = activations.batch
        places = first_true(batch.options.flatten(), len(batch.texts.ids))
        rows = torch.arange(len(places), device=places.device)
        fused = activations.fuse(summary_pairing(activations.video, places // batch.options.shape[1], rows))
        scores = activations.model.heads[self.head](fused[:, 0]) / activations.forward.matching.temperature
        logits = scores.new_full((batch.options.numel(),), -torch.inf)
        logits = logits.index_copy(0, places, scores).view_as(batch.options)
        return Output(logits, batch.choice, rows[: len(logits)])

    def other_pairs(self, batch: VideoTextBatch, forward: ForwardPass) -> list[int]:
        return [1]


def _both_ways(forward: ForwardPass) -> bool:
    # One way leaves a video's scores free to shift together, which spoils re-ranking videos for a text.
    return forward.contrasts if forward.matching.both_ways is None else forward.matching.both_ways


def _draw_negatives(activations: Activations) -> tuple[Tensor, Tensor]:
    """[B, K] rows of other captions, and whether each really is a negative."""
    forward, keys = activations.forward, activations.batch.negative_noise
    samples, group = keys.shape
    starts = torch.arange(samples, device=keys.device) // group * group
    members = (starts[:, None] + torch.arange(group, device=keys.device)).clamp(max=samples - 1)
    if forward.matching.hard and forward.contrasts:
        # The top K of logits plus Gumbel noise is a draw without replacement from their softmax.
        similarity = activations.model.contrast.logits(*activations.embeddings).detach()
        keys = keys + similarity.gather(1, members).nan_to_num()
    drawn = keys.topk(forward.matching.negatives)
    return members.gather(1, drawn.indices), drawn.values.isfinite()
