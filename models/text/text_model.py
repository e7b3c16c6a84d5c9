"""Any transformers text encoder, such as DistilBERT, MPNet or T5's, whole, in place of our BERT."""

from typing import Any, Literal, Self

import torch
from torch import Tensor

from metaloom.datasets.video_text.batch import Texts
from metaloom.datasets.video_text.tokenizer import Tokenizer
from metaloom.errors import InputError
from metaloom.models.pretrained.hub import read_config
from metaloom.models.pretrained.loading import build_from_config, config_object, load_pretrained_tensors
from metaloom.models.pretrained.wrappers import Wrapper
from metaloom.models.text.bert import BERT_TYPES
from metaloom.models.text.encoder import TextConfig, TextEncoder, TextShape

_FUSION_LAYERS = 2


class TextModelShape(TextShape):
    kind: Literal["transformers"] = "transformers"
    config: dict[str, Any]

    @classmethod
    def from_config(cls, config: TextConfig, tokenizer: Tokenizer) -> Self | None:
        if (
            config.pretrained is None
            or (values := read_config(config.pretrained))["model_type"] in BERT_TYPES
        ):
            return None
        theirs, kind = config_object(values), values["model_type"]
        if not hasattr(theirs, "vocab_size"):
            raise InputError(f"{config.pretrained} is a {kind} model. Choose a text encoder, such as a BERT.")
        if config.width or config.heads or config.encoder_layers not in (0, theirs.num_hidden_layers):
            raise InputError(f"a {kind} model is used whole. Remove `width`, `heads` and `encoder_layers`.")
        width = theirs.hidden_size
        return cls(
            config=values,
            vocabulary=theirs.vocab_size,
            width=width,
            heads=width // 64 if width % 64 == 0 else 1,
            mlp_width=4 * width,
            encoder_layers=theirs.num_hidden_layers,
            fusion_layers=config.fusion_layers or _FUSION_LAYERS,
        )

    @property
    def auto_class(self) -> str:
        return (
            "AutoModelForTextEncoding"
            if config_object(self.config).is_encoder_decoder or "d_kv" in self.config
            else "AutoModel"
        )

    def build(self) -> "TextModel":
        return TextModel(self)

    def starting_tensors(self, pretrained: str) -> dict[str, Tensor]:
        tensors = load_pretrained_tensors(pretrained, self.auto_class)
        return {
            f"text.model.{name}": value for name, value in tensors.items() if not name.startswith("pooler.")
        }

    def check_length(self, max_tokens: int) -> None:
        # Some count their positions from just past the padding id.
        if max_tokens > (room := self.config.get("max_position_embeddings", 2**31) - 2):
            raise InputError(f"the text model has {room} positions. Lower `max_tokens` to that.")


class TextModel(Wrapper, TextEncoder):
    def __init__(self, shape: TextModelShape) -> None:
        super().__init__(build_from_config(shape.config, shape.auto_class))

    def forward(self, texts: Texts) -> Tensor:
        tokens: Tensor = self.model(
            input_ids=texts.ids, attention_mask=texts.present.to(torch.long)
        ).last_hidden_state
        return tokens * texts.present[..., None]
