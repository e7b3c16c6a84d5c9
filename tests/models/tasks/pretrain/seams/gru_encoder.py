"""A whole text encoder: a GRU, which takes the place of every model from scratch."""

from typing import Literal

import torch

from metaloom.models.text.encoder import TextEncoder, TextShape


class GruShape(TextShape):
    kind: Literal["gru"] = "gru"

    @classmethod
    def from_config(cls, config, tokenizer):
        sizes = {"width": config.width, "heads": 1, "mlp_width": 8, "encoder_layers": 1, "fusion_layers": 1}
        return None if config.pretrained else cls(vocabulary=len(tokenizer), **sizes)

    def build(self):
        return GruEncoder(self)

    def starting_tensors(self, pretrained):
        return {}


class GruEncoder(TextEncoder):
    def __init__(self, shape):
        super().__init__()
        self.words = torch.nn.Embedding(shape.vocabulary, shape.width)
        self.gru = torch.nn.GRU(shape.width, shape.width, batch_first=True)

    def forward(self, texts):
        return self.gru(self.words(texts.ids))[0] * texts.present[..., None]
