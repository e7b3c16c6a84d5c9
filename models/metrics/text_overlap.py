"""How well a text matches its references: BLEU, ROUGE-L and CIDEr-D."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

Words = tuple[str, ...]

_ORDERS = 4
_LENGTH_SIGMA = 6


def words_of(text: str) -> Words:
    """In lower case and without punctuation. An apostrophe, straight or curly, stays inside its word."""
    return tuple(re.findall(r"\w+(?:'\w+)*", text.lower().replace("\u2019", "'")))


def _ngrams(words: Words) -> Counter[Words]:
    return Counter(words[i : i + n] for n in range(1, _ORDERS + 1) for i in range(len(words) - n + 1))


def bleu_counts(words: Words, references: Sequence[Words]) -> np.ndarray:
    """[10], to be summed over a corpus: matches and n-grams by order, its length, the nearest reference's."""
    allowed: Counter[Words] = Counter()
    for reference in references:
        allowed |= _ngrams(reference)
    matches = [0] * _ORDERS
    for ngram, count in (_ngrams(words) & allowed).items():
        matches[len(ngram) - 1] += count
    totals = [max(0, len(words) - n) for n in range(_ORDERS)]
    nearest = min(map(len, references), key=lambda length: (abs(length - len(words)), length))
    return np.array([*matches, *totals, len(words), nearest])


def bleu(counts: np.ndarray, order: int) -> float:
    """Corpus BLEU from 0 to 100, without smoothing, from summed `bleu_counts`."""
    matches, totals, (length, nearest) = counts[:order], counts[_ORDERS:][:order], counts[-2:]
    if not matches.all():
        return 0.0
    return 100 * math.exp(np.log(matches / totals).mean() + min(0, 1 - nearest / length))


def rouge_l(words: Words, references: Sequence[Words]) -> float:
    """The F1 of the longest common subsequence with the best reference, from 0 to 100."""
    return max(200 * _common_length(words, other) / max(1, len(words) + len(other)) for other in references)


def _common_length(words: Words, other: Words) -> int:
    row = [0] * (len(other) + 1)
    for word in words:
        above, row = row, [0]
        for place, candidate in enumerate(other):
            row.append(above[place] + 1 if word == candidate else max(above[place + 1], row[-1]))
    return row[-1]


class CiderD:
    """CIDEr-D, from 0 to 10. An n-gram weighs less, the more examples have it in their references."""

    def __init__(self, references: Sequence[Sequence[Words]]) -> None:
        """Each example has at least one reference."""
        self._counts = np.array(list(map(len, references)))
        self._owners = np.repeat(np.arange(len(references)), self._counts)
        self._lengths = np.array([len(words) for own in references for words in own])
        self._examples_with = Counter(
            ngram for own in references for ngram in set().union(*map(_ngrams, own))
        )
        found: dict[Words, list[tuple[int, float, float]]] = defaultdict(list)
        for number, words in enumerate(words for own in references for words in own):
            for ngram, weight, norm in self._weighted(words):
                found[ngram].append((number, weight, weight / norm))
        self._found = {ngram: np.array(rows).T for ngram, rows in found.items()}

    def scores(self, words: Words) -> np.ndarray:
        """What this one text would score on each example."""
        similarity = np.zeros(len(self._lengths))
        for ngram, weight, norm in self._weighted(words):
            if ngram in self._found:
                numbers, weights, shares = self._found[ngram]
                similarity[numbers.astype(int)] += np.minimum(weight, weights) * shares / norm
        similarity *= np.exp(-((self._lengths - len(words)) ** 2) / (2 * _LENGTH_SIGMA**2))
        scores: np.ndarray = 10 / _ORDERS * np.bincount(self._owners, similarity) / self._counts
        return scores

    def _weighted(self, words: Words) -> list[tuple[Words, float, float]]:
        """Each n-gram that has a TF-IDF weight, with that and the norm of the weights of its order."""
        weights = {
            ngram: count * math.log(len(self._counts) / max(1, self._examples_with[ngram]))
            for ngram, count in _ngrams(words).items()
        }
        squares = [0.0] * (_ORDERS + 1)
        for ngram, weight in weights.items():
            squares[len(ngram)] += weight**2
        return [(ngram, weight, squares[len(ngram)] ** 0.5) for ngram, weight in weights.items() if weight]
