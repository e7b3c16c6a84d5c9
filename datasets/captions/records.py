"""What any caption file comes down to: records with a key, captions and perhaps a split."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from metaloom.datasets.captions.caption import Caption, CaptionError, TooLongError
from metaloom.datasets.captions.drafts import (
    Draft,
    annotations_in,
    fits_a_cell,
    json_value,
    texts_in,
    timed_drafts,
)
from metaloom.datasets.captions.fields import Fields
from metaloom.datasets.captions.times import NO_TIMES
from metaloom.errors import InputError

MAX_LEFT_OUT = 1000
"""A file is refused once more records than this are bad, and more than a tenth of those so far."""
_KINDS_OF_RECORD = 256

_SPLIT_SYNONYMS = {"training": "train", "testing": "test"} | dict.fromkeys(
    ("valid", "validate", "validation"), "val"
)

_Item = TypeVar("_Item")


class CaptionOptions(NamedTuple):
    """What the user says of a caption file. Each is a dataset yaml's key and a flag. None is found out."""

    key_column: str | None = None
    caption_column: str | None = None
    encoding: str | None = None
    time_columns: str | None = None
    option_columns: str | None = None


class Entry(NamedTuple):
    key: str
    caption: Caption
    split: str | None = None
    aliases: tuple[str, ...] = ()
    """Tried when the key names no media, such as a COCO image's id beside its file name."""


@dataclass(frozen=True)
class Rereadable:
    """Entries that are read from the start each time that they are iterated, and never held."""

    read: Callable[[], Iterator[Entry]]

    def __iter__(self) -> Iterator[Entry]:
        return self.read()


@dataclass(frozen=True)
class CaptionFile:
    """Reading the entries may raise InputError, and fills the ordered sets `left_out` and `warnings`."""

    name: str
    entries: Iterable[Entry]
    left_out: dict[str, None] = field(default_factory=dict)
    """The place and the fault of each bad record."""
    warnings: dict[str, None] = field(default_factory=dict)

    def only(self, split: str | None) -> "CaptionFile":
        return self if split is None else replace(self, entries=Rereadable(lambda: self._entries_of(split)))

    def _entries_of(self, split: str) -> Iterator[Entry]:
        wanted = split_name(split)
        seen: dict[str | None, None] = {}
        for entry in self.entries:
            seen[entry.split] = None
            if entry.split == wanted:
                yield entry
        if wanted not in seen:
            known = ", ".join(filter(None, seen))
            choice = f"It has {known}." if known else "It has no splits, so do not name one."
            raise InputError(f"{self.name} has no split '{split}'. {choice}")


class RecordReader:
    """Turns the records of one file into captions, and notes what it could not use."""

    def __init__(self, options: CaptionOptions, name: str = "") -> None:
        self.options, self.name = options, name
        self.warnings: dict[str, None] = {}
        self.left_out: list[str] = []
        self.meta_value: Callable[[Any], Any] = json_value
        self._kept = 0
        self._place = ""
        self._inspected: set[tuple[Fields, bool]] = set()

    def fields(self, names: Iterable[str]) -> Fields:
        return _fields(tuple(names), self.options)

    def known_fields(self, names: Iterable[str]) -> Fields | None:
        """None unless these names could be those of a record, with a key and a caption."""
        fields = _fields(tuple(names), self.options._replace(option_columns=None, time_columns=None))
        return fields if fields.are_known else None

    def captions(self, record: Mapping[str, Any]) -> list[Caption]:
        """Of a record that needs no key, such as a tar's JSON member. Raises CaptionError."""
        fields = self.fields(record)
        key = fields.key if self.options.key_column or fields.key == "key" else None
        return [caption for draft in self._drafts(record, fields, key) for caption in draft.captions()]

    def entries(self, record: Any, split: str | None = None, vocab: Sequence[Any] = ()) -> list[Entry]:
        """Of a record with a key field."""
        if not isinstance(record, dict):
            raise CaptionError("expected an object with a key field and a caption field")
        fields = self.fields(record)
        if fields.key and self.options.caption_column and not fields.captions:
            return []  # a field that the user chose, such as one language, may be in only some records
        if not (fields.key and fields.are_known):
            raise CaptionError(fields.unknown("caption" if fields.key else "key"))
        # Under a split, as VIOLET writes it, a list is the sentences of one paragraph.
        is_paragraph = split is not None and "video" in record and "split" not in fields.annotations
        drafts = self._drafts(record, fields, fields.key, is_paragraph and not fields.times.pairs)
        return self._entries(key_text(record[fields.key]), drafts, split, vocab)

    def entries_under(self, key: str, value: Any, split: str | None = None) -> list[Entry]:
        """Of what a file lists under a key: a text, a record, or a list of either."""
        if isinstance(value, dict) and self.options.caption_column and not self.fields(value).captions:
            return []
        drafts = [
            draft for item in (value if isinstance(value, list) else [value]) for draft in self._item(item)
        ]
        return self._entries(key_text(key), drafts, split, ())

    def each(
        self, items: Iterable[tuple[str, _Item]], read: Callable[[_Item], list[Entry]]
    ) -> Iterator[Entry]:
        """Reads each item. A bad one is left out, and listed by the place that comes with it."""
        for place, item in items:
            self._place = place
            try:
                entries = read(item)
            except CaptionError as error:
                self._leave_out(error)
            except KeyError as error:
                self._leave_out(CaptionError(f"the field {error} is missing. Add it"))
            except (TypeError, AttributeError):
                self._leave_out(CaptionError("not shaped like the other records"))
            else:
                self._kept += len(entries)
                yield from entries

    def warn_of_unused_options(self) -> None:
        """After the last record. A file of bare keys and texts has no columns to choose from."""
        for option, value in self.options._asdict().items():
            if not self._inspected and option != "encoding" and value not in (None, NO_TIMES):
                self.warn(f"it has no named columns or fields, so {option} '{value}' is not used.")

    def warn(self, message: str) -> None:
        self.warnings[f"{self.name}: {message}" if self.name else message] = None

    def _leave_out(self, error: CaptionError) -> None:
        problem = f"{self.name}, {self._place}: {error}."
        if isinstance(error, TooLongError):
            raise InputError(problem) from error
        self.left_out.append(problem)
        if len(self.left_out) > max(MAX_LEFT_OUT, self._kept // 10):
            raise InputError(f"{self.left_out[0]} Over {len(self.left_out) - 1:,} records are bad.")

    def _entries(self, key: str, drafts: list[Draft], split: str | None, vocab: Sequence[Any]) -> list[Entry]:
        entries = []
        for draft in drafts:
            try:
                entries += [
                    Entry(key, each, draft.meta.get("split", split)) for each in draft.captions(vocab)
                ]
            except CaptionError as error:
                self._leave_out(error)
        return entries

    def _drafts(
        self, record: Mapping[str, Any], fields: Fields, key: str | None, is_paragraph: bool = False
    ) -> list[Draft]:
        texts = texts_in(record, fields, is_paragraph)
        spans = fields.times.spans(record, len(texts)) if fields.times.names else None
        self._inspect(record, fields, spans is not None)
        kept = fields.others if spans is not None else fields.others + fields.times.names
        values = ((name, self.meta_value(record[name])) for name in kept if name != key)
        meta = {name: value for name, value in values if value is not None}
        notes = annotations_in(record, fields)
        if split := split_name(notes.pop("split", None)):
            meta["split"] = split
        drafts = []
        for draft in timed_drafts(texts, spans, notes, meta):
            if isinstance(draft.text, dict):
                drafts += [inner._replace(meta=meta | inner.meta) for inner in self._item(draft.text)]
            else:
                drafts.append(draft)
        return drafts

    def _item(self, item: Any) -> list[Draft]:
        """A text or a record that stands under a key, or in another record's list of captions."""
        if not isinstance(item, dict):
            return [Draft(item, {}, {})]
        fields = self.fields(item)
        is_chosen = bool(self.options.caption_column and fields.captions)
        if not is_chosen:
            fields = _fields(tuple(item), self.options._replace(caption_column=None))
        if not (is_chosen or self.options.time_columns) and fits_a_cell(item, fields):
            self._inspect(item, fields, bool(fields.times.names))
            split = split_name(item.get("split"))
            return [Draft(item, {}, {"split": split} if split else {})]
        if not fields.captions and "label" not in item:
            raise CaptionError(fields.unknown("caption"))
        return self._drafts(item, fields, None)

    def _inspect(self, record: Mapping[str, Any], fields: Fields, has_times: bool) -> None:
        if (fields, has_times) not in self._inspected and len(self._inspected) < _KINDS_OF_RECORD:
            self._inspected.add((fields, has_times))
            for warning in fields.unused(record, has_times):
                self.warn(warning)


def split_name(written: object) -> str | None:
    name = "" if written is None else str(written).strip().lower()
    return _SPLIT_SYNONYMS.get(name, name) or None


def key_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise CaptionError("the key is empty, or is not a name. Give every caption the name of its media")
    return str(value).strip()


@lru_cache(_KINDS_OF_RECORD)
def _fields(names: tuple[str, ...], chosen: CaptionOptions) -> Fields:
    return Fields(names, chosen.key_column, chosen.caption_column, chosen.time_columns, chosen.option_columns)
