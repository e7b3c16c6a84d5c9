"""The text tower of CLIP or SigLIP."""

from typing import Any, Literal

from torch import Tensor, nn

from metaloom.engine.config.settings import Settings
from metaloom.errors import InputError
from metaloom.models.pretrained.wrappers import LoraShape, Tower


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

    @property
    def word_table(self) -> nn.Module:
        return self.body.embeddings.token_embedding  # type: ignore[no-any-return]

    def forward(self, ids: Tensor) -> Tensor:
        """[N, L] -> [N, width]. CLIP's tokens see only those before them, so its padding needs no mask."""
        return self.model(input_ids=ids).pooler_output  # type: ignore[no-any-return]
