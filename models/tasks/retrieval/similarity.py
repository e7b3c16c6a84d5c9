"""How well each sentence fits each image. Inputs are unit vectors, with zeros as padding."""

import torch
from torch import Tensor
from torch.nn import functional as F

from metaloom.models.precision import full_precision
from metaloom.models.tasks.retrieval.config import Similarity

_SHARPNESS = 9.0


def similarities(kind: Similarity, sentences: Tensor, images: Tensor) -> Tensor:
    """[S, D] and [I, D] for cosine, otherwise [S, words, D] and [I, regions, D] -> float32 [S, I]."""
    with full_precision(sentences):  # bf16 would tie many of the scores.
        if kind == "cosine":
            return sentences @ images.T
        return _attended(sentences, images).T if kind == "scan_t2i" else _attended(images, sentences)


def _attended(queries: Tensor, contexts: Tensor) -> Tensor:
    """Stacked cross-attention: [A, Q, D] and [B, C, D] -> [B, A].

    The mean cosine between each query and its weighted sum of a context. Those sums, [B, A, Q, D], are never
    made: their dot products follow from `dots`, and their lengths from the context's Gram matrix.
    """
    dots = torch.einsum("aqd,bcd->baqc", queries, contexts)
    logits = _SHARPNESS * F.normalize(F.leaky_relu(dots, 0.1), dim=2)
    weights = logits.masked_fill(~contexts.any(-1)[:, None, None], -torch.inf).softmax(-1)
    squared_lengths = (torch.einsum("baqc,bck->baqk", weights, contexts @ contexts.mT) * weights).sum(-1)
    cosines = (weights * dots).sum(-1) * squared_lengths.clamp(min=1e-12).rsqrt()
    return cosines.sum(-1) / queries.any(-1).sum(-1)
