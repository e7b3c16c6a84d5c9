"""Text to the ids of a CLIP-like text tower, and beside them to the words that fusion reads."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from metaloom.datasets.video_text.tokenizer import Tokenizer, Tokens, open_backend, small_vocabulary
from metaloom.errors import InputError

TOWER_FILE = "tower_tokenizer.json"


class TowerTokenizer(Tokenizer):
    """`tower` is the text of a tokenizer.json. With `padding`, every text gets that (id, length).

    `words` is fusion's tokenizer. A model without fusion has none, and its words are [CLS] and [SEP] alone.
    """

    def __init__(
        self,
        tower: str,
        padding: tuple[int, int] | None,
        words: Tokenizer | None = None,
        origin: str = TOWER_FILE,
    ) -> None:
        super().__init__((words or Tokenizer.from_vocabulary(small_vocabulary([]))).definition)
        self.tower, self.padding, self.words = tower, padding, words
        self._tower = _lower_casing(tower, origin)
        self._tower.encode_special_tokens = True

    def __reduce__(self) -> tuple[Any, ...]:
        return TowerTokenizer, (self.tower, self.padding, self.words)

    def with_words(self, words: Tokenizer) -> "TowerTokenizer":
        return TowerTokenizer(self.tower, self.padding, words)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.tower.encode()).hexdigest()[:16] + super().fingerprint

    def added_ids(self) -> dict[str, int]:
        return {token.content: number for number, token in self._tower.get_added_tokens_decoder().items()}

    def save(self, path: Path) -> None:
        path.with_name(TOWER_FILE).write_text(self.tower, encoding="utf-8")
        if self.words:
            super().save(path)

    def standalone(self, max_tokens: int) -> tokenizers.Tokenizer:
        """The tower's. CLIP pools at the first end token, and pads with more of them."""
        backend = _lower_casing(self.tower, TOWER_FILE)
        pad_id, length = self.padding or (backend.encode("").ids[-1], max_tokens)
        backend.enable_truncation(max_tokens)
        backend.enable_padding(pad_id=pad_id, pad_token=backend.id_to_token(pad_id), length=length)
        return backend

    def encode(self, text: str, max_tokens: int, prompt: str = "", ending: str = "") -> Tokens:
        words = super().encode(text, max_tokens, prompt, ending) if self.words else super().encode("", 2)
        room = max_tokens - self._tower.num_special_tokens_to_add(is_pair=False)
        if prompt and len(self._encoded(prompt)) >= room:
            raise InputError(f"The prompt leaves no room for text in {max_tokens} tokens. Raise max_tokens.")
        encoding = self._encoded(prompt, text, ending)
        is_cut = len(encoding) > room
        encoding.truncate(room)
        ids = self._tower.post_process(encoding).ids
        if self.padding:
            ids += [self.padding[0]] * (self.padding[1] - len(ids))
        return replace(words, is_cut=is_cut or words.is_cut, tower=np.array(ids, dtype=np.int64))

    def _encoded(self, *parts: str) -> Any:
        whole = " ".join(filter(None, map(str.strip, parts))).encode(errors="replace").decode()
        return self._tower.encode(whole, add_special_tokens=False)


def _lower_casing(definition: str, origin: str) -> tokenizers.Tokenizer:
    """All towers learned from lower case, and SigLIP 2's file leaves that to its caller."""
    backend, kinds = open_backend(definition, origin), tokenizers.normalizers
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = kinds.Sequence([kinds.Lowercase(), *own])
    return backend
