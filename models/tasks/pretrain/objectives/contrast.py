"""The contrastive objective: each video against the pool's texts, and each text against its videos."""

import torch

from metaloom.datasets.video_text.batch import VideoTextBatch
from metaloom.models.tasks.pretrain.objectives.base import Needs, Objective, Output
from metaloom.models.tasks.pretrain.objectives.forward import Activations, ForwardPass


class Contrastive(Objective):
    needs = Needs(negatives="pool")
    shared_head = "contrast"

    def count(self, batch: VideoTextBatch, forward: ForwardPass) -> int:
        return 2 * len(batch.visual)

    def output(self, activations: Activations) -> Output:
        (video, text), identity, pool = activations.embeddings, activations.batch.identity, activations.pool
        all_videos, all_texts = pool.gather(torch.cat([video, text], dim=1)).chunk(2, dim=1)
        columns = torch.arange(len(all_videos), device=video.device)
        own = columns[pool.offset : pool.offset + len(video)]
        runs = columns // (pool.size or len(columns))
        is_negative = (identity[:, None] != pool.gather(identity)).all(-1) & (runs[own, None] == runs)
        left_out = ~is_negative & (own[:, None] != columns)
        head = activations.model.contrast
        logits = torch.cat([head.logits(video, all_texts), head.logits(text, all_videos)])
        right = own.repeat(2)
        return Output(logits.masked_fill(left_out.repeat(2, 1), -torch.inf), right, right - pool.offset)
