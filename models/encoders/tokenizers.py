"""Finds the tokenizer that a name, a folder or a file means."""

import re
import string
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers

from metaloom.datasets.files.text import read_text
from metaloom.datasets.video_text.tokenizer import Tokenizer, read_definition
from metaloom.errors import InputError
from metaloom.models.pretrained.hub import find_file, read_config
from metaloom.models.pretrained.loading import from_pretrained, quietly


def load_tokenizer(name: str) -> Tokenizer:
    path = Path(name)
    if path.suffix == ".txt":
        return Tokenizer.from_vocabulary(read_text(path).removesuffix("\n").split("\n"), name)
    if path.suffix == ".json":
        return Tokenizer(read_definition(path), name)
    if (definition := tokenizer_definition(name)) is None:
        raise InputError(f"{name} has no tokenizer. Name one in `model.text.tokenizer`.")
    return Tokenizer(definition, name)


def tokenizer_definition(name: str) -> str | None:
    """The contents of a model's tokenizer.json, or of one made from its older files."""
    if file := find_file(name, "tokenizer.json"):
        return read_definition(file)
    read_config(name)  # Says what is wrong with a name or folder, without importing transformers.
    try:
        with quietly(name):
            theirs = from_pretrained("AutoTokenizer", name)
            is_siglip = type(theirs).__name__ == "SiglipTokenizer"
            converted = _of_siglip(theirs) if is_siglip else theirs.backend_tokenizer
    except InputError:
        return None
    # Given no vocabulary file, transformers makes a tokenizer of the special tokens alone.
    has_words = converted.get_vocab_size() > len(converted.get_added_tokens_decoder())
    return converted.to_str() if has_words else None


def _of_siglip(theirs: Any) -> tokenizers.Tokenizer:
    """transformers runs this one in Python around sentencepiece, and has no converter for it."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(theirs.sp_model.serialized_model_proto())
    pieces = [(each.piece, each.score) for each in model.pieces]
    spec = model.trainer_spec
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, spec.unk_id, spec.byte_fallback))
    characters = model.normalizer_spec.precompiled_charsmap
    backend.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(tokenizers.Regex(f"[{re.escape(string.punctuation)}]"), ""),
            *([normalizers.Precompiled(characters)] if characters else []),
            normalizers.Replace(tokenizers.Regex(r"\s+"), " "),
            normalizers.Strip(),
        ]
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.add_special_tokens(theirs.all_special_tokens)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        ["$A", theirs.eos_token], special_tokens=[(theirs.eos_token, theirs.eos_token_id)]
    )
    return backend
