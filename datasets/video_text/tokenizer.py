"""Text to token ids, for any tokenizer.json."""

import copy
import hashlib
import itertools
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from metaloom.datasets.files.text import read_bytes
from metaloom.datasets.sampling import keyed_seed
from metaloom.errors import InputError

_SPECIAL_TOKENS = (
    ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    ("<pad>", "<unk>", "<s>", "</s>", "<mask>"),
    ("<pad>", "<unk>", "<pad>", "</s>", "<extra_id_0>"),  # T5 has nothing for [CLS].
)
_BLANK = re.compile(r" ?(?:\[MASK\]|<mask>|_{3,})")
_SENTENCE = re.compile(r""".+?(?:[.!?…]["'”)\]]*\s+|[\u3002\uff01\uff1f]+[”」]*\s*|\n\s*|$)""", re.DOTALL)


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.int64]
    ordinary: NDArray[np.bool_]
    """The tokens that may be masked: not special ones, and not the prompt."""
    pad_id: int
    is_cut: bool = False
    others: Mapping[str, "Tokens"] = field(default_factory=dict)
    """The same text for a model's other text encoders, by their names."""

    @property
    def key(self) -> tuple[int, ...]:
        """Equal for texts that the model cannot tell apart."""
        return (*self.ids.tolist(), *(number for other in self.others.values() for number in other.key))


def read_definition(path: Path) -> str:
    """A tokenizer.json. `read_text` would take U+FEFF out of its tokens, and Gemma's vocabulary has some."""
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")  # So that it has one fingerprint.
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8. Copy or download it again.") from None


def open_backend(definition: str, origin: str) -> tokenizers.Tokenizer:
    """From the contents of a tokenizer.json. It neither pads nor cuts, whatever the file says."""
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{origin}: this is not a tokenizer.json file ({error}).") from None
    backend.no_padding()
    backend.no_truncation()
    return backend


class OwnFrame(NamedTuple):
    """For a vocabulary that frames a text as its file says, and so has no [CLS] or [MASK] of ours."""

    lower_case: bool = False
    padding: tuple[int, int] | None = None
    """An id, and the length to which it fills every text."""
    end: int | None = None
    """A language model's end token, which is then all that frames a text."""


class Tokenizer:
    """Wraps the contents of a tokenizer.json. A caption that spells out a special token stays plain text.

    A vocabulary such as BERT's, RoBERTa's or T5's gives [CLS] text [SEP], and its words can be masked.
    """

    def __init__(self, definition: str, origin: str = "tokenizer", frame: OwnFrame | None = None) -> None:
        self.definition, self.origin, self._frame = definition, origin, frame or OwnFrame()
        self.others: Mapping[str, Tokenizer] = {}
        self._backend = self._open()
        self._backend.encode_special_tokens = True
        framed = self._backend.encode("a")
        self._special = [] if frame else self._find_special(framed.tokens)
        if self._special:
            self.pad_id, self._opening, self._closing = self._special[0], [self.cls_id], [self.sep_id]
            return
        start = len(list(itertools.takewhile(bool, framed.special_tokens_mask)))
        end = start + framed.special_tokens_mask.count(0)
        self._opening, self._closing = framed.ids[:start], framed.ids[end:]
        if self._frame.end is not None:
            self._opening, self._closing = [], [self._frame.end]
        # CLIP pools at the first end token, and pads with more of them.
        self.pad_id = (self._frame.padding or self._closing[-1:] or [0])[0]

    @classmethod
    def from_vocabulary(cls, vocabulary: list[str], origin: str = "vocabulary") -> "Tokenizer":
        """A WordPiece tokenizer over the lines of a BERT vocab.txt. It is cased if any word has a capital."""
        ids = {token: number for number, token in enumerate(vocabulary)}
        if not ids.keys() >= set(_SPECIAL_TOKENS[0]):
            raise InputError(f"{origin}: the vocabulary needs the tokens {', '.join(_SPECIAL_TOKENS[0])}.")
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
        cased = any(token[:1].isascii() and token[:1].isupper() for token in vocabulary)
        backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=not cased)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        return cls(backend.to_str(), origin)

    def beside(self, others: Mapping[str, "Tokenizer"]) -> Self:
        """This one, giving each text the `others`' tokens too. A text is cut where any of them cuts it."""
        joined = copy.copy(self)
        joined.others = others
        return joined

    def pad_to(self, token: str, length: int) -> None:
        if (number := self._backend.token_to_id(token)) is None:
            raise InputError(
                f"{self.origin}: tokenizer_config.json names no pad_token of its vocabulary. Add it."
            )
        self.pad_id, self._frame = number, self._frame._replace(padding=(number, length))

    def __copy__(self) -> Self:
        """Without parsing it again, as `__reduce__` would."""
        same = object.__new__(type(self))
        vars(same).update(vars(self))
        return same

    def __reduce__(self) -> tuple[Any, ...]:
        """The library's own pickle forgets `encode_special_tokens`."""
        frame = None if self._special else self._frame
        return Tokenizer, (self.definition, self.origin, frame), {"others": self.others}

    def __len__(self) -> int:
        return int(max(self._backend.get_vocab().values())) + 1

    @property
    def fingerprint(self) -> str:
        others = "".join(other.fingerprint for other in self.others.values())
        if not self._special:
            # Runs of 0.1.0 know it by its text without U+FEFF. They resume, with those tokens mended.
            return others + hashlib.sha256(self.definition.replace("\ufeff", "").encode()).hexdigest()[:16]
        vocabulary = sorted(f"{number} {token}" for token, number in self._backend.get_vocab().items())
        return f"{others}{keyed_seed(*vocabulary):x}"

    def require_masks(self) -> list[int]:
        """The ids of the five special tokens."""
        if not self._special:
            raise InputError(
                f"{self.origin}: fusion and masked words need the tokens {', '.join(_SPECIAL_TOKENS[0])}. "
                "Give a vocabulary such as BERT's, or train `vtc` alone."
            )
        return self._special

    unknown_id = property(lambda self: self.require_masks()[1])
    cls_id = property(lambda self: self.require_masks()[2])
    sep_id = property(lambda self: self.require_masks()[3])
    mask_id = property(lambda self: self.require_masks()[4])

    def standalone(self, max_tokens: int) -> tokenizers.Tokenizer:
        """For other code: one that frames, cuts and pads a text by itself, to `max_tokens`."""
        backend = self._open()
        if self._special:
            first, last = map(backend.id_to_token, (self.cls_id, self.sep_id))
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                [first, "$A", last], special_tokens=[(first, self.cls_id), (last, self.sep_id)]
            )
        length = self._frame.padding[1] if self._frame.padding else max_tokens
        backend.enable_truncation(max_tokens)
        backend.enable_padding(pad_id=self.pad_id, pad_token=backend.id_to_token(self.pad_id), length=length)
        return backend

    def word(self, token_id: int) -> str:
        return str(self._backend.decode([token_id], skip_special_tokens=False)).strip()

    def decode(self, ids: Sequence[int]) -> str:
        """The text up to the first end token."""
        ids = list(itertools.takewhile(lambda token: token not in self._closing, ids))
        if self._backend.decoder is None:  # As in one made from a vocab.txt.
            pieces = [self._backend.id_to_token(token) or "" for token in ids]
            return str(tokenizers.decoders.WordPiece().decode(pieces))
        return str(self._backend.decode(ids, skip_special_tokens=False)).strip()

    def answer_ids(self, answer: str, length: int) -> list[int] | None:
        """Its tokens in mid-sentence, filled up with end tokens. None if too many, or unknown."""
        ids = self._pieces(" " + answer.strip())
        fits = 0 < len(ids) <= length and self.unknown_id not in ids
        return ids + [self.sep_id] * (length - len(ids)) if fits else None

    def encode(self, text: str, max_tokens: int, prompt: str = "", ending: str = "") -> Tokens:
        """[CLS] prompt text [SEP], then `ending` and another [SEP] if given. The text is cut to fit."""
        others = {name: each.encode(text, max_tokens, prompt, ending) for name, each in self.others.items()}
        if not self._special:
            text, prompt, ending = f"{text.strip()} {ending.strip()}".strip(), prompt.strip(), ""
        if not text:
            text, ending = ending, ""
        head, last = self._pieces(prompt), self._pieces(ending)
        tail = [self.sep_id, *last[: (max_tokens - len(head) - 2) * 2 // 3]] if ending else []
        body = self._pieces(f" {text}" if prompt and text else text)
        room = max(0, max_tokens - len(self._opening + head + tail + self._closing))
        is_cut = len(body) > room or len(last) >= max(1, len(tail))
        return self._framed(head, body[:room] + tail, max_tokens, is_cut, others)

    def encode_runs(self, text: str, max_tokens: int, prompt: str = "") -> list[Tokens]:
        """Each of its `runs`. A text that fits is encoded only once."""
        if not (whole := self.encode(text, max_tokens, prompt)).is_cut:
            return [whole]
        return [self.encode(run, max_tokens, prompt) for run in self.runs(text, max_tokens, prompt)]

    def runs(self, text: str, max_tokens: int, prompt: str = "") -> list[str]:
        """The text as consecutive runs of whole sentences, none of which `encode` cuts.

        A sentence that is too long by itself is split between words.
        """

        def fits(run: str) -> bool:
            return not self.encode(run.strip(), max_tokens, prompt).is_cut

        if not self.encode(text, max_tokens, prompt).is_cut:
            return [text]
        runs: list[str] = []
        for sentence in _SENTENCE.findall(text.strip()):
            if runs and fits(runs[-1] + sentence):
                runs[-1] += sentence
            else:
                runs += _halved(sentence, fits)
        return [run.strip() for run in runs] or [""]

    def encode_blanks(self, text: str, max_tokens: int, prompt: str = "", width: int = 1) -> Tokens:
        """Turns each `[MASK]` or `___` into the mask token, or appends one.

        The first is `width` masks wide, and is never cut off.
        """
        first, *rest = _BLANK.split(text)
        head = self._pieces(prompt)
        room = max(width, max_tokens - 2 - len(head))
        body = self._pieces(f" {first}" if prompt else first)
        lost = max(0, len(body) - room + width)
        body = body[lost:] + [self.mask_id] * (width - 1)
        for part in rest or [""]:
            body += [self.mask_id, *self._pieces(part)]
        return self._framed(head, body[:room], max_tokens, lost > 0 or len(body) > room, {})

    def _framed(
        self, prompt: list[int], body: list[int], max_tokens: int, is_cut: bool, others: Mapping[str, Tokens]
    ) -> Tokens:
        before = self._opening + prompt
        ids = (before + body + self._closing) or [self.pad_id]
        if len(ids) > max_tokens or (prompt and len(before + self._closing) >= max_tokens):
            raise InputError(f"The prompt leaves no room for text in {max_tokens} tokens. Raise max_tokens.")
        ids += [self.pad_id] * (self._frame.padding[1] - len(ids) if self._frame.padding else 0)
        ordinary = np.zeros(len(ids), bool)
        ordinary[len(before) : len(before + body)] = [token not in self._special for token in body]
        is_cut = is_cut or any(other.is_cut for other in others.values())
        return Tokens(np.array(ids, dtype=np.int64), ordinary, self.pad_id, is_cut, others)

    def _open(self) -> tokenizers.Tokenizer:
        backend = open_backend(self.definition, self.origin)
        if self._frame.lower_case:
            steps = filter(None, [tokenizers.normalizers.Lowercase(), backend.normalizer])
            backend.normalizer = tokenizers.normalizers.Sequence(list(steps))
        return backend

    def _find_special(self, framing: list[str]) -> list[int]:
        # MPNet's vocabulary has BERT's tokens too, but frames a text with RoBERTa's.
        for names in sorted(_SPECIAL_TOKENS, key=lambda names: names[2] not in framing):
            found = [number for number in map(self._backend.token_to_id, names) if number is not None]
            if len(found) == len(names):
                return found
        return []

    def _pieces(self, text: str) -> list[int]:
        if not text:
            return []
        # JSON can hold half of a surrogate pair, which the library refuses.
        whole = text.encode(errors="replace").decode()
        return list(self._backend.encode(whole, add_special_tokens=False).ids)


def _halved(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Even parts, since filling each in turn could leave a last one of a single word."""
    if fits(text) or len(text.strip()) < 2:
        return [text]
    middle = len(text.rstrip()) // 2
    word_starts = (gap.end() for gap in re.finditer(r"\s+(?=\S)", text))
    cut = min(word_starts, key=lambda start: abs(start - middle), default=middle)
    return _halved(text[:cut], fits) + _halved(text[cut:], fits)


def small_vocabulary(words: Iterable[str]) -> list[str]:
    """A vocab.txt that holds `words` whole and spells any other ASCII word letter by letter."""
    characters = string.ascii_lowercase + string.digits
    pieces = [*characters, *string.punctuation, *(f"##{character}" for character in characters)]
    return list(dict.fromkeys([*_SPECIAL_TOKENS[0], *pieces, *sorted(words)]))
