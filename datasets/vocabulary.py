"""Splits sentences of any language into words, and numbers the words or their characters."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from tokenizers import normalizers, pre_tokenizers

SPECIAL = ("<pad>", "<unk>", "<start>", "<end>")
PAD, UNKNOWN, START, END = range(len(SPECIAL))

_NORMALIZER = normalizers.Sequence([normalizers.NFKC(), normalizers.BertNormalizer(strip_accents=False)])
_SPLITTER = pre_tokenizers.BertPreTokenizer()


def split_words(sentence: str) -> list[str]:
    """In lower case. Each punctuation mark and each Chinese character is a word."""
    return [word for chunk in sentence.split() for word in _words_in(chunk)]


@lru_cache(2**16)
def _words_in(chunk: str) -> tuple[str, ...]:
    encodable = chunk.encode(errors="replace").decode()  # The library refuses half of a surrogate pair.
    return tuple(word for word, _ in _SPLITTER.pre_tokenize_str(_NORMALIZER.normalize_str(encodable)))


def frequent_tokens(sentences: Iterable[str], by_character: bool, min_count: int) -> list[str]:
    """The words, or characters, that occur at least `min_count` times, in alphabetical order."""
    counts: Counter[str] = Counter()
    for sentence in sentences:
        words = split_words(sentence)
        counts.update("".join(words) if by_character else words)
    return sorted(token for token, count in counts.items() if count >= min_count)


class Vocabulary:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: number for number, token in enumerate(tokens, len(SPECIAL))}

    def __len__(self) -> int:
        return len(SPECIAL) + len(self.tokens)

    def word_ids(self, words: Sequence[str]) -> list[int]:
        return [START, *self._numbered(words), END]

    def spellings(self, words: Sequence[str], letters: int) -> list[list[int]]:
        """Each word cut or padded to `letters` ids. The start and end markers join the outer words."""
        spelled = [self._numbered(word[:letters]) for word in words] or [[]]
        spelled[0] = [START, *spelled[0][: letters - 1]]
        spelled[-1] = [*spelled[-1][: letters - 1], END]
        return [ids + [PAD] * (letters - len(ids)) for ids in spelled]

    def _numbered(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(token, UNKNOWN) for token in tokens]
