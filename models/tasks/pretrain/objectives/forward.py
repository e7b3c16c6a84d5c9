"""One forward pass that serves any set of objectives, and computes nothing that none of them reads."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from metaloom.datasets.video_text.batch import Texts, VideoTextBatch
from metaloom.datasets.video_text.source import VideoTextSource
from metaloom.models.tasks.pretrain.model.fusion import Pairing
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel, summary_pairing
from metaloom.models.tasks.pretrain.objectives.registry import HEAD_OF, MatchingConfig, visual_objectives
from metaloom.models.tasks.pretrain.objectives.targets.base import VisualTarget
from metaloom.models.vision.frames import normalize


def cross_entropy(logits: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Sums over the rows. A tie for the highest logit is not a right answer."""
    logits = logits.float()
    as_high = (~(logits < logits.gather(1, target[:, None]))).sum(1)
    return {
        "loss": F.cross_entropy(logits, target, reduction="sum"),
        "accuracy": (as_high == 1).sum().float(),
    }


class Output(NamedTuple):
    """An objective's predictions and targets, one row each."""

    prediction: Tensor
    target: Tensor
    sample: Tensor
    """Which sample of the batch each row belongs to."""
    compare: Callable[[Tensor, Tensor], dict[str, Tensor]] = cross_entropy

    def sums(self, rows: Tensor | slice = slice(None)) -> dict[str, Tensor]:
        return self.compare(self.prediction[rows], self.target[rows])


@dataclass(frozen=True)
class Pool:
    """Where a batch stands among the samples that it is contrasted with."""

    gather: Callable[[Tensor], Tensor] = lambda rows: rows
    """From a row for each sample of the batch, to one for each sample that any rank holds."""
    offset: int = 0
    """The batch's first row among those."""
    size: int | None = None
    """Only runs of this many rows see each other."""


@dataclass(frozen=True)
class ForwardPass:
    objectives: Collection[str]
    targets: Mapping[str, VisualTarget]
    matching: MatchingConfig
    mask_id: int
    attended_masks: bool = False
    bucketed_to: int | None = None
    """For a compiled model: the most tokens that a text can have."""

    @classmethod
    def for_source(
        cls,
        source: VideoTextSource,
        objectives: Collection[str],
        targets: Mapping[str, VisualTarget],
        matching: MatchingConfig,
    ) -> "ForwardPass":
        has_masks = source.form == "caption" and (source.word_rate > 0 or source.patch_rate > 0)
        attended = has_masks and "attended" in source.mask_kinds
        return cls(objectives, targets, matching, source.tokenizer.mask_id, attended)

    def counts(self, batch: VideoTextBatch) -> dict[str, int]:
        """What each objective's summed loss is divided by, once added up over the whole step."""
        counts, samples = batch.counts, len(batch.visual)
        others = {"vtm": counts.with_negatives * (1 + self._both_ways), "vtc": 2 * samples, "choice": samples}
        for name in visual_objectives(self.objectives):
            others[name] = counts.patch_pairs if self.targets[name].span == 2 else counts.patches
        return {name: others.get(name, counts.words) for name in self.objectives}

    @property
    def _both_ways(self) -> bool:
        # One way leaves a video's scores free to shift together, which spoils re-ranking videos for a text.
        return "vtc" in self.objectives if self.matching.both_ways is None else self.matching.both_ways

    def __call__(self, model: VideoLanguageModel, batch: VideoTextBatch, pool: Pool) -> dict[str, Output]:
        if self.bucketed_to:
            batch = with_bucketed_text(batch, self.bucketed_to)
        if "choice" in self.objectives:
            return {"choice": self._choose(model, batch)}
        if self.attended_masks:
            batch = moved_to_attention(model, batch)
        visual = visual_objectives(self.objectives)
        texts = batch.texts._replace(ids=batch.texts.ids.masked_fill(batch.word_mask, self.mask_id))
        video = model.encode_video(batch.visual, batch.patch_mask if visual else None)
        text = model.text(texts)

        outputs: dict[str, Output] = {}
        similarity = None
        if "vtc" in self.objectives:
            embeddings = model.contrast.embed_video(video), model.contrast.embed_text(text, texts.present)
            outputs["vtc"] = _contrast(model, *embeddings, batch.identity, pool)
            if self.matching.hard:
                similarity = model.contrast.logits(*embeddings).detach()

        frames, video = video.shape[1], video.flatten(1, 2)
        pairings = self._own_pairings(batch)
        if "vtm" in self.objectives:
            negatives, is_negative = self._draw_negatives(batch, similarity)
            owners = torch.arange(len(video), device=video.device).repeat_interleave(negatives.shape[1])
            pairings["negatives"] = summary_pairing(video, owners, negatives.flatten())
        fused = model.fusion(video, text, texts.present, pairings)

        def own_tokens(name: str) -> tuple[Tensor, Tensor]:
            """The patches [B, T, h*w, D] and text [B, L, D] of a pairing, valid where they were read."""
            tokens = _put_back(fused[name], pairings[name].read, video.shape[1] + text.shape[1])
            visual_part, text_part = tokens[:, : video.shape[1]], tokens[:, video.shape[1] :]
            return visual_part.unflatten(1, (frames, -1))[:, :, 1:], text_part

        patches, words = own_tokens("own") if "own" in fused else (video, text)
        for name in self.objectives:
            if HEAD_OF.get(name) == "words":
                outputs[name] = _words(
                    model, batch, own_tokens("causal")[1] if name == "causal_mlm" else words
                )
        if "vtm" in self.objectives:
            summaries = torch.cat([words[:, :1], fused["negatives"].view(*negatives.shape, -1)], dim=1)
            outputs["vtm"] = self._match(
                model, batch, summaries, negatives.masked_fill(~is_negative, len(video))
            )
        if visual:
            unmasked = normalize(batch.visual)
            outputs |= {name: self._patches(name, model, batch, patches, unmasked) for name in visual}
        return {name: outputs[name] for name in self.objectives}

    def _own_pairings(self, batch: VideoTextBatch) -> dict[str, Pairing]:
        """Each video with its own caption, read at [CLS] and wherever something is to be predicted."""
        patches, most_patches = batch.patch_mask.flatten(2), batch.counts.most_patches
        if any(self.targets[name].span == 2 for name in visual_objectives(self.objectives)):
            padded = F.pad(patches, (0, 0, 1, 1))
            patches, most_patches = patches | padded[:, 2:] | padded[:, :-2], 3 * most_patches
        words = batch.word_mask.clone()
        words[:, 0] = True
        patches = F.pad(patches, (1, 0)).flatten(1)

        def places(wanted: Tensor, most: int) -> Tensor:
            return first_true(wanted, rounded_up(most) if self.bucketed_to else most)

        pairings = {}
        if set(self.objectives) - {"vtc", "causal_mlm"}:
            wanted = torch.cat([patches, words], dim=1)
            pairings["own"] = Pairing(read=places(wanted, 1 + batch.counts.most_words + most_patches))
        if "causal_mlm" in self.objectives:
            read = patches.shape[1] + places(words, 1 + batch.counts.most_words)
            pairings["causal"] = Pairing(read=read, causal=True)
        return pairings

    def _draw_negatives(self, batch: VideoTextBatch, similarity: Tensor | None) -> tuple[Tensor, Tensor]:
        """[B, K] rows of other captions, and whether each really is a negative."""
        noise = batch.negative_noise
        samples, group = noise.shape
        starts = torch.arange(samples, device=noise.device) // group * group
        members = (starts[:, None] + torch.arange(group, device=noise.device)).clamp(max=samples - 1)
        # The top K of logits plus Gumbel noise is a draw without replacement from their softmax.
        keys = noise if similarity is None else noise + similarity.gather(1, members).nan_to_num()
        drawn = keys.topk(self.matching.negatives)
        return members.gather(1, drawn.indices), drawn.values.isfinite()

    def _match(
        self, model: VideoLanguageModel, batch: VideoTextBatch, summaries: Tensor, negatives: Tensor
    ) -> Output:
        """`summaries` [B, 1 + K, D] are each video with its caption, then with `negatives` (B for none)."""
        samples = len(summaries)
        scores = model.heads["match"](summaries.flatten(0, 1)).view(samples, -1) / self.matching.temperature
        captions = torch.cat([torch.arange(samples, device=negatives.device)[:, None], negatives], dim=1)
        table = scores.new_full((samples, samples + 1), -torch.inf).scatter(1, captions, scores)[:, :samples]
        rows = first_true((negatives < samples).any(1), batch.counts.with_negatives)
        ways = [table, table.T] if self._both_ways else [table]
        logits, own = torch.cat([way.index_select(0, rows) for way in ways]), rows.repeat(len(ways))
        return Output(logits, own, own)

    def _patches(
        self, name: str, model: VideoLanguageModel, batch: VideoTextBatch, tokens: Tensor, frames: Tensor
    ) -> Output:
        target, mask = self.targets[name], batch.patch_mask
        if target.span == 2:
            mask, tokens = mask[:, :-1] | mask[:, 1:], torch.cat([tokens[:, :-1], tokens[:, 1:]], dim=-1)
        places = first_true(mask.flatten(), self.counts(batch)[name])
        where = _unravel(places, mask.shape)
        with torch.no_grad():
            answers = target.targets(frames, where)
        prediction = model.heads[name](tokens.flatten(0, 2).index_select(0, places))
        return Output(prediction, answers, where[:, 0], target.compare)

    def _choose(self, model: VideoLanguageModel, batch: VideoTextBatch) -> Output:
        places = first_true(batch.options.flatten(), len(batch.texts.ids))
        video, text = model.encode_video(batch.visual), model.text(batch.texts)
        rows = torch.arange(len(places), device=places.device)
        scores = model.match(video, text, batch.texts.present, places // batch.options.shape[1], rows)
        logits = scores.new_full((batch.options.numel(),), -torch.inf)
        logits = logits.index_copy(0, places, scores / self.matching.temperature).view_as(batch.options)
        return Output(logits, batch.choice, rows[: len(logits)])


def _words(model: VideoLanguageModel, batch: VideoTextBatch, tokens: Tensor) -> Output:
    places = first_true(batch.word_mask.flatten(), batch.counts.words)
    logits = model.heads["words"](tokens.flatten(0, 1).index_select(0, places))
    return Output(logits, batch.texts.ids.flatten()[places], places // batch.word_mask.shape[1])


def _contrast(model: VideoLanguageModel, video: Tensor, text: Tensor, identity: Tensor, pool: Pool) -> Output:
    """Each video against the pool's texts, then each text against its videos."""
    all_videos, all_texts = pool.gather(torch.cat([video, text], dim=1)).chunk(2, dim=1)
    columns = torch.arange(len(all_videos), device=video.device)
    own = columns[pool.offset : pool.offset + len(video)]
    runs = columns // (pool.size or len(columns))
    is_negative = (identity[:, None] != pool.gather(identity)).all(-1) & (runs[own, None] == runs)
    left_out = ~is_negative & (own[:, None] != columns)
    logits = torch.cat([model.contrast.logits(video, all_texts), model.contrast.logits(text, all_videos)])
    return Output(
        logits.masked_fill(left_out.repeat(2, 1), -torch.inf), own.repeat(2), own.repeat(2) - pool.offset
    )


def _put_back(tokens: Tensor, read: Tensor | None, length: int) -> Tensor:
    assert read is not None
    whole = tokens.new_zeros(len(tokens), length, tokens.shape[-1])
    return whole.scatter(1, read[..., None].expand_as(tokens), tokens)


def _unravel(places: Tensor, shape: torch.Size) -> Tensor:
    """[N] -> [N, len(shape)]. torch.unravel_index would copy the shape to the device."""
    return torch.stack([places // shape[axis + 1 :].numel() % size for axis, size in enumerate(shape)], dim=1)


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


@torch.no_grad()
def moved_to_attention(model: VideoLanguageModel, batch: VideoTextBatch) -> VideoTextBatch:
    """Redraws the masks of the samples that ask for it. Their sizes stay, and so do the step's counts."""
    patches, words = attention_received(model, batch)
    samples, patch_noise, word_noise = batch.attention
    patch_mask = _redrawn(batch.patch_mask.flatten(1), patches, patch_noise, samples)
    word_mask = _redrawn(batch.word_mask, words, word_noise, samples)
    return batch._replace(patch_mask=patch_mask.view_as(batch.patch_mask), word_mask=word_mask)


def attention_received(model: VideoLanguageModel, batch: VideoTextBatch) -> tuple[Tensor, Tensor]:
    """[B, T*h*w] and [B, L], summed over the layers and queries of an unmasked pass without dropout."""
    was_training, maps = model.training, list[Tensor]()
    model.eval()
    video, present = model.encode_video(batch.visual), batch.texts.present
    model.fusion(video.flatten(1, 2), model.text(batch.texts), present, {"own": Pairing(attention_maps=maps)})
    model.train(was_training)
    video_length = video.shape[1] * video.shape[2]
    is_query = F.pad(present, (video_length, 0), value=True)[..., None]
    received = torch.stack([(attention * is_query).sum(1) for attention in maps]).sum(0)
    patches = received[:, :video_length].view(video.shape[:3])[:, :, 1:]
    return patches.flatten(1), received[:, video_length:]


def _redrawn(mask: Tensor, attention: Tensor, noise: Tensor, samples: Tensor) -> Tensor:
    keys = attention.nan_to_num().clamp(min=1e-30).log() + noise
    ranks = keys.argsort(descending=True, stable=True).argsort()
    return torch.where(samples[:, None], ranks < mask.sum(1, keepdim=True), mask)
