"""The `model.text` section of a config, and the tokenizer and shape that it leads to."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from metaloom.datasets.files.text import read_text
from metaloom.datasets.video_text.tokenizer import Tokenizer
from metaloom.engine.config.settings import NameOrPath, Settings
from metaloom.errors import InputError
from metaloom.models.pretrained.hub import find_file, read_config
from metaloom.models.text.bert import TextShape

BERT_BASE = "google-bert/bert-base-uncased"
_POSITIONS_FOLLOW_PADDING = {"bert": False, "roberta": True, "xlm-roberta": True}


class TextConfig(Settings):
    pretrained: NameOrPath | None = None
    """A BERT or RoBERTa model, by name or folder. Without one, the layers start from scratch."""
    tokenizer: NameOrPath | None = None
    """A model's name or folder, a tokenizer.json or a vocab.txt. By default `pretrained`'s, or BERT's."""
    encoder_layers: NonNegativeInt = 0
    """Layers that see the text alone, before fusion. They start as `pretrained`'s first."""
    fusion_layers: PositiveInt | None = None
    """Layers that see video and text. They start as `pretrained`'s last; by default all, or 12."""
    width: PositiveInt | None = None
    """From scratch only; by default 768."""
    heads: PositiveInt | None = None
    """From scratch only; by default one for every 64 of width."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """In the embeddings, layers and heads. By default `pretrained`'s, or 0.1."""

    def load_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer or self.pretrained or BERT_BASE)

    def shape(self, tokenizer: Tokenizer) -> TextShape:
        values = self._pretrained_shape(self.pretrained) if self.pretrained else self._new_shape(tokenizer)
        values |= {"encoder_layers": self.encoder_layers}
        if self.fusion_layers:
            values["fusion_layers"] = self.fusion_layers
        if len(tokenizer) > values["vocabulary"]:
            raise InputError(
                f"the tokenizer has {len(tokenizer)} tokens and the model only {values['vocabulary']}. "
                "Use the model's own tokenizer."
            )
        return TextShape(**values)

    def _new_shape(self, tokenizer: Tokenizer) -> dict[str, Any]:
        width = self.width or 768
        heads = self.heads or max(1, width // 64)
        if width % heads:
            raise InputError(f"a width of {width} cannot be split into {heads} heads. Change `heads`.")
        sizes = {"width": width, "heads": heads, "mlp_width": 4 * width}
        return {"vocabulary": len(tokenizer), **sizes, "fusion_layers": 12}

    def _pretrained_shape(self, name: str) -> dict[str, Any]:
        if self.width or self.heads:
            raise InputError("`pretrained` decides `width` and `heads`. Remove them.")
        config = read_config(name)
        kind, activation = config.get("model_type"), config.get("hidden_act", "gelu")
        if kind not in _POSITIONS_FOLLOW_PADDING:
            raise InputError(f"{name} is a {kind} model. Choose a BERT or RoBERTa one.")
        if config.get("position_embedding_type", "absolute") != "absolute" or activation not in (
            "gelu",
            "gelu_new",
            "relu",
        ):
            raise InputError(f"{name} needs absolute positions, and GELU or ReLU. Choose another model.")
        layers = config["num_hidden_layers"]
        if max(self.encoder_layers, self.fusion_layers or 0) > layers:
            raise InputError(
                f"{name} has {layers} layers. Lower `encoder_layers` or `fusion_layers` to that."
            )
        return {
            "vocabulary": config["vocab_size"],
            "width": config["hidden_size"],
            "heads": config["num_attention_heads"],
            "mlp_width": config["intermediate_size"],
            "fusion_layers": layers,
            "positions": config["max_position_embeddings"],
            "first_position": config.get("pad_token_id", 1) + 1 if _POSITIONS_FOLLOW_PADDING[kind] else 0,
            "token_types": config.get("type_vocab_size", 2),
            "activation": activation,
            "eps": config.get("layer_norm_eps", 1e-12),
            "dropout": config.get("hidden_dropout_prob", 0.1),
            "attention_dropout": config.get("attention_probs_dropout_prob", 0.1),
        }


def load_tokenizer(name: str) -> Tokenizer:
    path = Path(name)
    if path.suffix == ".txt":
        return Tokenizer.from_vocabulary(read_text(path).removesuffix("\n").split("\n"), name)
    if path.suffix == ".json":
        return Tokenizer(read_text(path), name)
    if file := find_file(name, "tokenizer.json"):
        return Tokenizer(read_text(file), name)
    read_config(name)  # Says what is wrong with a name or folder, without importing transformers.
    from transformers import AutoTokenizer

    try:
        converted = AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer
    except (OSError, ValueError, AttributeError, TypeError):
        converted = None
    # Given no vocabulary file, transformers makes a tokenizer of the special tokens alone.
    if converted is None or converted.get_vocab_size() <= len(converted.get_added_tokens_decoder()):
        raise InputError(f"{name} has no tokenizer. Name one in `model.text.tokenizer`.")
    return Tokenizer(converted.to_str(), name)
