"""Text to T5's token ids, and back."""

from metaloom.datasets.video_text.tokenizer import open_backend
from metaloom.errors import InputError


class T5Tokenizer:
    """Wraps the contents of a tokenizer.json."""

    def __init__(self, definition: str, origin: str) -> None:
        self.definition = definition
        self._backend = open_backend(definition, origin)
        start, end = map(self._backend.token_to_id, ("<pad>", "</s>"))
        if start is None or end is None:
            raise InputError(f"{origin}: the vocabulary needs the tokens <pad> and </s>. Give a T5's.")
        self.start_id: int = start
        """T5 starts its decoder with the padding token."""
        self.end_id: int = end

    def __len__(self) -> int:
        return int(max(self._backend.get_vocab().values())) + 1

    def encode(self, text: str) -> list[int]:
        """A text that spells out </s> does not end there."""
        ids = self._backend.encode(text.strip(), add_special_tokens=False).ids
        return [token for token in ids if token not in (self.start_id, self.end_id)]

    def opening(self, prefix: str) -> list[int]:
        """What the decoder is given before it writes, in training and in generation alike."""
        return [self.start_id, *self.encode(prefix)]

    def decode(self, ids: list[int]) -> str:
        words = [token for token in ids if token not in (self.start_id, self.end_id)]
        return str(self._backend.decode(words)).strip()
