"""The text tower of CLIP or SigLIP."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metaloom.engine.config.settings import Settings
from metaloom.errors import InputError
from metaloom.models.pretrained.wrappers import LoraShape, Tower

_MISNAMED_END, _TEXTS_AT_ONCE = 2, 32


class TextTowerShape(Settings):
    family: Literal["CLIP", "Siglip"]
    config: dict[str, Any]
    padding: tuple[int, int] | None
    """SigLIP pools its last position and has no attention mask, so every text gets this (id, length)."""
    lora: LoraShape | None = None

    @property
    def positions(self) -> int:
        return int(self.config["max_position_embeddings"])

    def check_length(self, max_tokens: int) -> None:
        if max_tokens > self.positions:
            raise InputError(f"the text tower has {self.positions} positions. Lower `max_tokens` to that.")


class TextTower(Tower):
    def __init__(self, shape: TextTowerShape) -> None:
        super().__init__(f"{shape.family}TextModel", shape.config, shape.lora)
        self._is_clip = shape.family == "CLIP"

    @property
    def word_table(self) -> nn.Module:
        return self.body.embeddings.token_embedding  # type: ignore[no-any-return]

    def forward(self, ids: Tensor, cached: "CachedTexts | None" = None) -> Tensor:
        """[N, L] -> [N, width]. CLIP's tokens see only those before them, so its padding needs no mask."""
        *blocks, last = self.body.encoder.layers
        tokens = self.frozen_output(ids) if cached is None else cached.frozen_output(ids)
        for block in blocks[self.frozen_blocks :]:
            tokens = block(tokens, self._is_clip)
        pooled = self.body.final_layer_norm(last(tokens, self._is_clip, self._pooled_places(ids)))
        return pooled if self._is_clip else self.body.head(pooled)  # type: ignore[no-any-return]

    def frozen_output(self, ids: Tensor) -> Tensor:
        """[N, L, width]. The last block is never part of it, since it computes only the pooled place."""
        tokens: Tensor = self.body.embeddings(input_ids=ids)
        for block in list(self.body.encoder.layers)[:-1][: self.frozen_blocks]:
            tokens = block(tokens, self._is_clip)
        return tokens

    def _pooled_places(self, ids: Tensor) -> Tensor:
        """SigLIP's last position, or CLIP's first end token. Old configs misname that; its id is the top."""
        if not self._is_clip:
            return torch.full_like(ids[:, 0], ids.shape[1] - 1)
        end: int = self.body.config.eos_token_id
        return (ids if end == _MISNAMED_END else ids == end).int().argmax(1)


class CachedTexts:
    """The frozen blocks' output for every text of a dataset that has few, such as the names of classes."""

    def __init__(self, tower: TextTower, ids: Tensor) -> None:
        # Compiled blocks get texts padded further, but never beyond the positions.
        self._ids = F.pad(ids, (0, tower.body.config.max_position_embeddings - ids.shape[1]))
        self._tokens = torch.cat([tower.frozen_output(some) for some in self._ids.split(_TEXTS_AT_ONCE)])

    def frozen_output(self, ids: Tensor) -> Tensor:
        """Not finite for a text that it lacks, since an error would have to wait for the device."""
        is_known, rows = (ids[:, None] == self._ids[:, : ids.shape[1]]).all(2).max(1)
        return self._tokens[rows, : ids.shape[1]] / is_known[:, None, None]
