"""What the two towers of CLIP and SigLIP have in common: embeddings, then a stack of blocks."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from metaloom.engine.optim.freezing import freeze
from metaloom.models.nn.encoder import Encoder
from metaloom.models.pretrained.loading import published_names


class Tower(Encoder):
    """Wraps transformers' class of that name. Its weights are left unset, since they are always loaded."""

    def __init__(self, class_name: str, config: Mapping[str, Any]) -> None:
        import transformers
        from transformers.initialization import no_init_weights

        super().__init__()
        model_class = getattr(transformers, class_name)
        with no_init_weights():
            self.model = model_class(model_class.config_class(**config))
        self._published = published_names(self.model)
        self.frozen_blocks = 0

    @property
    def body(self) -> Any:
        """Early versions of transformers 5 wrap it once more."""
        return getattr(self.model, "vision_model", getattr(self.model, "text_model", self.model))

    def stored_name(self, name: str) -> str:
        return "model." + self._published(name.removeprefix("model.")) if name.startswith("model.") else name

    def blocks(self) -> list[nn.Module]:
        return list(self.body.encoder.layers)

    def freeze_blocks(self, count: int) -> None:
        """With all that comes before them."""
        self.frozen_blocks = count
        for part in self.lower_parts():
            freeze(part)

    def lower_parts(self) -> list[nn.Module]:
        first = [part for name, part in self.body.named_children() if name in ("embeddings", "pre_layrnorm")]
        return [*first, *self.body.encoder.layers[: self.frozen_blocks]] if self.frozen_blocks else []
