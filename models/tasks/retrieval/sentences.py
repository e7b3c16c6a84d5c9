"""One sentence encoder for all languages: word vectors, from a table or from characters, then a GRU."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from tokenizers import normalizers, pre_tokenizers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from metaloom.models.nn.functional import full_precision, without_padding
from metaloom.models.tasks.retrieval.config import TextConfig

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
        return [START, *self._ids_of(words), END]

    def spellings(self, words: Sequence[str], letters: int) -> list[list[int]]:
        """Each word cut or padded to `letters` ids. The start and end markers join the outer words."""
        spelled = [self._ids_of(word[:letters]) for word in words] or [[]]
        spelled[0] = [START, *spelled[0][: letters - 1]]
        spelled[-1] = [*spelled[-1][: letters - 1], END]
        return [ids + [PAD] * (letters - len(ids)) for ids in spelled]

    def _ids_of(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(token, UNKNOWN) for token in tokens]


class SpelledWords(nn.Module):
    """LIWE: a word's vector is computed from its characters, so the size does not grow with a language."""

    def __init__(self, characters: int, config: TextConfig) -> None:
        super().__init__()
        self.letters = nn.Embedding(characters, config.letter_width, padding_idx=PAD)
        self.layers = nn.Sequential()
        widths = (config.letters * config.letter_width, *config.hidden, config.word_width)
        for before, after in itertools.pairwise(widths):
            linear = weight_norm(nn.Linear(before, after, bias=False))  # BatchNorm would cancel a bias.
            self.layers.extend([linear, nn.BatchNorm1d(after), nn.LeakyReLU(0.1)])

    def forward(self, spellings: Tensor) -> Tensor:
        """[words, letters] -> [words, word_width]"""
        # A rank may be left with one sentence of one word, and BatchNorm refuses a single row.
        rows = spellings.expand(max(len(spellings), 2), -1)
        vectors: Tensor = self.layers(self.letters(rows).flatten(1))
        return vectors[: len(spellings)]


class SentenceEncoder(nn.Module):
    def __init__(self, config: TextConfig, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        self.config, self.vocabulary = config, vocabulary
        self.words: nn.Module
        if config.embedding == "liwe":
            self.words = SpelledWords(len(vocabulary), config)
        else:
            self.words = nn.Embedding(len(vocabulary), config.word_width)
            nn.init.uniform_(self.words.weight, -0.1, 0.1)
        self.gru = nn.GRU(config.word_width, width, bidirectional=True)

    def forward(self, sentences: Sequence[str], pooled: bool = True) -> Tensor:
        """Unit vectors: [B, D], or unpooled [B, L, D] with zeros as padding."""
        ids, attention_mask = self._tokenized(sentences)
        lengths, device = attention_mask.sum(1), next(self.parameters()).device
        vectors = without_padding(self.words, ids.to(device), attention_mask.to(device))
        # Autocast does not cover a packed GRU on every device, and rounding would build up along a sentence.
        with full_precision(vectors):
            packed = pack_padded_sequence(vectors.float(), lengths, batch_first=True, enforce_sorted=False)
            states: PackedSequence
            states, last = self.gru(packed)
            if pooled:  # Each direction's own last state, which has seen the whole sentence.
                return F.normalize(last.mean(0), dim=-1)
            both, _ = pad_packed_sequence(states, batch_first=True)
            return F.normalize(both.unflatten(-1, (2, -1)).mean(-2), dim=-1)

    def _tokenized(self, sentences: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Ids [B, L] or [B, L, letters], and [B, L] that is false at padding. Both are on the CPU."""
        config, vocabulary = self.config, self.vocabulary
        split = (split_words(sentence)[: config.max_words] for sentence in sentences)
        rows = [
            vocabulary.spellings(words, config.letters)
            if config.embedding == "liwe"
            else vocabulary.word_ids(words)
            for words in split
        ]
        lengths = np.array([len(row) for row in rows])
        attention_mask = np.arange(lengths.max()) < lengths[:, None]
        flat = np.array([word for row in rows for word in row], np.int64)
        ids = np.full((*attention_mask.shape, *flat.shape[1:]), PAD, np.int64)
        ids[attention_mask] = flat
        return torch.from_numpy(ids), torch.from_numpy(attention_mask)
