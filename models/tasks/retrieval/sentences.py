"""One sentence encoder for all languages: word vectors, from a table or from characters, then a GRU."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from metaloom.datasets.vocabulary import PAD, Vocabulary, split_words
from metaloom.models.padding import on_present
from metaloom.models.precision import full_precision
from metaloom.models.tasks.retrieval.config import TextConfig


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
        ids, present = self._numbered(sentences)
        lengths, device = present.sum(1), next(self.parameters()).device
        vectors = on_present(self.words, ids.to(device), present.to(device))
        # Autocast does not cover a packed GRU on every device, and rounding would build up along a sentence.
        with full_precision(vectors):
            packed = pack_padded_sequence(vectors.float(), lengths, batch_first=True, enforce_sorted=False)
            states: PackedSequence
            states, last = self.gru(packed)
            if pooled:  # Each direction's own last state, which has seen the whole sentence.
                return F.normalize(last.mean(0), dim=-1)
            both, _ = pad_packed_sequence(states, batch_first=True)
            return F.normalize(both.unflatten(-1, (2, -1)).mean(-2), dim=-1)

    def _numbered(self, sentences: Sequence[str]) -> tuple[Tensor, Tensor]:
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
        present = np.arange(lengths.max()) < lengths[:, None]
        flat = np.array([word for row in rows for word in row], np.int64)
        ids = np.full((*present.shape, *flat.shape[1:]), PAD, np.int64)
        ids[present] = flat
        return torch.from_numpy(ids), torch.from_numpy(present)
