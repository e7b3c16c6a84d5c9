"""What any caption file comes down to: records with a key, captions and perhaps a split."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from metaloom.datasets.captions.caption import Caption, CaptionError, annotated_caption, captions_in
from metaloom.errors import InputError

_SPLIT_SYNONYMS = {
    "training": "train",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "testing": "test",
}


class CaptionOptions(NamedTuple):
    """What the user says of a caption file. Each is a dataset yaml's key and a flag. None is found out."""

    key_column: str | None = None
    caption_column: str | None = None
    encoding: str | None = None


Columns = CaptionOptions


class Entry(NamedTuple):
    key: str
    caption: Caption
    split: str | None = None


@dataclass(frozen=True)
class CaptionFile:
    name: str
    entries: list[Entry]
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """Other names for a key, such as a COCO image's id beside its file name."""

    def keys(self) -> list[str]:
        return list(dict.fromkeys(entry.key for entry in self.entries))

    def only(self, split: str | None) -> "CaptionFile":
        if split is None:
            return self
        wanted = split_name(split)
        entries = [entry for entry in self.entries if entry.split == wanted]
        if not entries:
            known = ", ".join(dict.fromkeys(entry.split for entry in self.entries if entry.split))
            choice = f"It has {known}." if known else "It has no splits, so do not name one."
            raise InputError(f"{self.name} has no split '{split}'. {choice}")
        return replace(self, entries=entries)

    def nothing_matches(self, where: str, media: Sequence[str], ambiguous: Mapping[str, str]) -> str:
        """The message for a join that came out empty."""
        problem = f"No key in {self.name} names media in {where}"
        if ambiguous:
            key, reason = next(iter(ambiguous.items()))
            return f"{problem} for sure: '{key}' {reason}. Add the folder or extension that tells them apart."
        return (
            f"{problem}. The captions have keys such as {self.keys()[:3]}, and the media {list(media[:3])}. "
            "Keys may differ by a folder or an extension, but not by letter case or leading zeros."
        )


def split_name(written: object) -> str | None:
    name = "" if written is None else str(written).strip().lower()
    return _SPLIT_SYNONYMS.get(name, name) or None


# In order of preference, and spelled as `plain_name` leaves them.
_KEY_FIELDS = (
    *("filename", "file", "filepath", "imagepath", "videopath", "imagefile", "videofile", "imagename"),
    *("videoname", "image", "video", "img", "path", "clipid", "videoid", "imageid", "imgid", "clip", "photo"),
    *("vid", "key", "id", "name"),
)
_CAPTION_FIELDS = (
    *("caption", "captions", "question", "text", "sentence", "sentences", "description", "desc", "comment"),
    *("alttext", "txt", "prompt", "name", "title"),
)
_ANNOTATIONS = {
    **dict.fromkeys(("start", "starttime", "startsec", "startseconds", "starts"), "start"),
    **dict.fromkeys(("end", "endtime", "endsec", "endseconds", "ends"), "end"),
    **dict.fromkeys(("label", "category", "class"), "label"),
    **dict.fromkeys(("split", "subset"), "split"),
    **{name: name for name in ("answer", "options", "choice")},
    **{f"option{number}": f"option_{number}" for number in range(26)},
    "answertext": "answer_text",
}


def plain_name(name: str) -> str:
    """`File Name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\W_]", "", name.casefold())


class Fields:
    """Which of a record's fields hold what."""

    def __init__(self, names: Sequence[str], columns: CaptionOptions) -> None:
        self._names = names
        self._by_plain_name = {plain_name(name): name for name in reversed(names)}
        self.key = self._first([columns.key_column] if columns.key_column else _KEY_FIELDS)
        self._by_plain_name.pop(plain_name(self.key or ""), None)
        self.annotations: dict[str, str] = {}
        for plain, meaning in _ANNOTATIONS.items():
            if plain in self._by_plain_name:
                self.annotations.setdefault(meaning, self._by_plain_name[plain])
        self.captions = self._caption_fields(columns.caption_column)
        # A label stands in for a caption only if no field is left that might hold one under an unknown name.
        has_other_fields = any(plain and plain not in _ANNOTATIONS for plain in self._by_plain_name)
        self._is_labels_only = (
            "label" in self.annotations and not has_other_fields and not columns.caption_column
        )

    @property
    def are_known(self) -> bool:
        return self.key is not None and (bool(self.captions) or self._is_labels_only)

    def unknown(self) -> str:
        missing = "caption" if self.key else "key"
        return (
            f"none of {', '.join(repr(name[:40]) for name in self._names[:20])} is known as the {missing}. "
            f"Name it with --{missing}-column, or with '{missing}_column' in a dataset yaml"
        )

    def entries(
        self, record: Mapping[str, Any], split: str | None = None, vocab: Sequence[Any] = ()
    ) -> list[Entry]:
        assert self.key is not None
        key = key_text(record[self.key])
        notes = {meaning: record[name] for meaning, name in self.annotations.items()}
        split = split_name(notes.get("split")) or split
        captions = []
        for name in self.captions:
            value = record[name]
            # Under a split, as VIOLET writes it, a list is the sentences of one paragraph.
            is_paragraph = (
                name == "caption" and "video" in record and split is not None and "split" not in notes
            )
            for text in value if isinstance(value, list) and not is_paragraph else [value]:
                is_record = isinstance(text, dict)
                captions += captions_in(text) if is_record else [annotated_caption(text, notes, vocab)]
        if len(self.captions) > 1:
            captions = [caption for caption in captions if caption.text]
        return [Entry(key, caption, split) for caption in captions or [annotated_caption("", notes, vocab)]]

    def _first(self, candidates: Iterable[str]) -> str | None:
        return next(filter(None, (self._by_plain_name.get(plain_name(name)) for name in candidates)), None)

    def _caption_fields(self, chosen: str | None) -> list[str]:
        if chosen:
            return list(filter(None, [self._first([chosen])]))
        is_question = "answer" in self.annotations or "answer_text" in self.annotations
        best = self._first(["question", *_CAPTION_FIELDS] if is_question else _CAPTION_FIELDS)
        numbered = [name for name in self._names if re.fullmatch(r"caption\d+", plain_name(name))]
        return [best, *numbered] if best and (not numbered or plain_name(best) == "caption") else numbered


def record_entries(
    record: Any, columns: CaptionOptions, split: str | None = None, vocab: Sequence[Any] = ()
) -> list[Entry]:
    if not isinstance(record, dict):
        raise CaptionError("expected an object with a key field and a caption field")
    fields = _fields(tuple(record), columns)
    if fields.key and columns.caption_column and not fields.captions:
        return []  # a field that the user chose, such as one language, may be in only some records
    if not fields.are_known:
        raise CaptionError(fields.unknown())
    return fields.entries(record, split, vocab)


def key_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise CaptionError("the key is empty, or is not a name. Give every caption the name of its media")
    return str(value).strip()


@lru_cache(256)
def _fields(names: tuple[str, ...], columns: CaptionOptions) -> Fields:
    return Fields(names, columns)
