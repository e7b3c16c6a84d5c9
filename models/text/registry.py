"""Where a config, or a saved model, finds its kind of text encoder."""

from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from metaloom.datasets.video_text.tokenizer import Tokenizer
from metaloom.errors import InputError
from metaloom.models.text.bert import BertShape
from metaloom.models.text.encoder import TextConfig, TextShape
from metaloom.models.text.text_model import TextModelShape

TEXT_ENCODERS: dict[str, type[TextShape]] = {
    "bert": BertShape,
    "transformers": TextModelShape,
}
"""By `kind`. Where two would take a config, the later one does."""


def text_shape(config: TextConfig, tokenizer: Tokenizer) -> TextShape:
    shapes = (kind.from_config(config, tokenizer) for kind in reversed(TEXT_ENCODERS.values()))
    shape = next(filter(None, shapes))
    if len(tokenizer) > shape.vocabulary:
        raise InputError(
            f"the tokenizer has {len(tokenizer)} tokens and the model only {shape.vocabulary}. "
            "Use the model's own tokenizer."
        )
    return shape


def _by_kind(value: Any) -> Any:
    # Format 1 knew only BERT, and names no kind.
    return TEXT_ENCODERS[value.get("kind", "bert")](**value) if isinstance(value, dict) else value


AnyTextShape = Annotated[SerializeAsAny[TextShape], BeforeValidator(_by_kind)]
