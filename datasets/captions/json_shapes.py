"""Tells the shapes of caption JSON apart by content."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from metaloom.datasets.captions.caption import CaptionError, annotated_caption, captions_in
from metaloom.datasets.captions.keys import same_key
from metaloom.datasets.captions.records import (
    CaptionFile,
    CaptionOptions,
    Entry,
    Fields,
    key_text,
    record_entries,
    split_name,
)
from metaloom.errors import InputError

_USUAL_SPLITS = {"train", "val", "test", "dev", "restval"}
_ABOUT_THE_FILE = {"info", "meta", "metadata", "licenses", "vocab"}


def read_json_captions(text: str, name: str, columns: CaptionOptions) -> CaptionFile:
    documents = list(_documents(text, name))
    reader = _Reader(name, columns)
    if len(documents) == 1:
        entries = reader.read(documents[0][1])
    else:
        entries = reader.each(((f"line {line}", value) for line, value in documents), reader.line)
    return CaptionFile(name, entries, reader.aliases)


def _documents(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
    position, line, counted = 0, 1, 0
    while True:
        while text[position : position + 1].isspace():
            position += 1
        if position == len(text):
            return
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Correct it, or copy the file again if it was cut short."
            ) from error
        except RecursionError as error:
            raise InputError(
                f"{name}, from line {line}: the JSON is nested too deeply to be captions."
            ) from error
        except ValueError as error:
            raise InputError(f"{name}, from line {line}: {error}.") from error
        yield line, value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise CaptionError(
            f"the key '{repeated}' occurs twice, so one would be lost. Put its captions in one list"
        )
    return mapping


class _Reader:
    def __init__(self, name: str, columns: CaptionOptions) -> None:
        self.aliases: dict[str, list[str]] = {}
        self._name = name
        self._columns = columns

    def read(self, document: Any) -> list[Entry]:
        if isinstance(document, list):
            return self._records("", document)
        if _has_records(document, "videos") and _has_records(document, "sentences"):
            return self._msrvtt(document)
        if _has_records(document, "images") and "sentences" in document["images"][0]:
            return self.each(_numbered("images", document["images"]), _karpathy_entries)
        if _has_records(document, "annotations"):
            return self._coco(document)
        if self._is_record(document) and not any(_has_records(document, name) for name in document):
            return self.each([("line 1", document)], self.line)
        if splits := [name for name, value in document.items() if self._is_split(name, value)]:
            return [entry for name in splits for entry in self._split(name, document)]
        return self._by_key(document, None)

    def line(self, value: Any) -> list[Entry]:
        """A line of JSON Lines: a record, or `{key: captions}`."""
        if isinstance(value, dict) and len(value) == 1:
            return self._by_key(value, None)
        return self._record(value)

    def each(self, items: Iterable[tuple[str, Any]], read: Callable[[Any], list[Entry]]) -> list[Entry]:
        """Reads each item, naming its place if that fails."""
        entries = []
        for place, item in items:
            try:
                entries += read(item)
            except CaptionError as error:
                raise InputError(f"{self._name}, {place}: {error}.") from error
            except KeyError as error:
                raise InputError(f"{self._name}, {place}: the field {error} is missing. Add it.") from error
            except (TypeError, AttributeError) as error:
                raise InputError(f"{self._name}, {place}: not shaped like the records before it.") from error
        return entries

    def _record(self, record: Any, split: str | None = None, vocab: Any = ()) -> list[Entry]:
        entries = record_entries(record, self._columns, split, vocab)
        if type(number := record.get("image_id")) is int and entries and entries[0].key == str(number):
            # A JSON number cannot keep the zeros that COCO's file names have.
            prefixes = ("", "COCO_train2014_", "COCO_val2014_")
            self.aliases[str(number)] = [f"{prefix}{number:012}" for prefix in prefixes]
        return entries

    def _records(
        self, name: str, records: list[Any], split: str | None = None, vocab: Any = ()
    ) -> list[Entry]:
        return self.each(_numbered(name, records), lambda record: self._record(record, split, vocab))

    def _by_key(self, mapping: dict[str, Any], split: str | None) -> list[Entry]:
        def read(key: str) -> list[Entry]:
            value = mapping[key]
            if isinstance(value, dict) and self._columns.caption_column:
                return record_entries(value | {"key": key}, self._columns._replace(key_column="key"), split)
            own_split = split_name(value.get("split")) if isinstance(value, dict) else None
            return [Entry(key_text(key), caption, own_split or split) for caption in captions_in(value)]

        return self.each(((f"key '{key}'", key) for key in mapping), read)

    def _is_record(self, value: Any) -> bool:
        return isinstance(value, dict) and len(value) < 100 and Fields(list(value), self._columns).are_known

    def _is_split(self, name: str, value: Any) -> bool:
        """A split holds keys, in a mapping or in records. The value of a key holds only captions."""
        if name in _ABOUT_THE_FILE:
            return False
        is_usual = split_name(name) in _USUAL_SPLITS
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return is_usual or self._names_other_media(value[0], name)
        if isinstance(value, dict) and value and not self._columns.caption_column:
            return is_usual or not {"caption", "captions", "text", "question", "label"} & set(value)
        return False

    def _names_other_media(self, record: dict[str, Any], name: str) -> bool:
        """False of a record that only repeats the key it is listed under, or has an `id` of its own."""
        fields = Fields(list(record), self._columns)
        return fields.are_known and fields.key != "id" and not same_key(str(record[fields.key or ""]), name)

    def _split(self, name: str, document: dict[str, Any]) -> list[Entry]:
        split = None if name in ("data", "items", "records", "rows", "captions") else split_name(name)
        if isinstance(document[name], dict):
            return self._by_key(document[name], split)
        vocab = document.get("vocab") or ()
        if isinstance(vocab, dict):
            vocab = sorted(vocab, key=vocab.__getitem__)
        return self._records(name, document[name], split, vocab)

    def _coco(self, document: dict[str, Any]) -> list[Entry]:
        file_names: dict[str, str] = {}

        def note_image(image: Any) -> list[Entry]:
            identifier = key_text(image["id"])
            file_names[identifier] = key_text(image.get("file_name", identifier))
            self.aliases[file_names[identifier]] = [identifier]
            return []

        self.each(_numbered("images", document.get("images") or []), note_image)
        entries = self._records("annotations", document["annotations"])
        return [entry._replace(key=file_names.get(entry.key, entry.key)) for entry in entries]

    def _msrvtt(self, document: dict[str, Any]) -> list[Entry]:
        # A video's "start time" and "end time" place it in its YouTube source; the file is already cut.
        def describe(video: Any) -> list[Entry]:
            label = annotated_caption("", {"label": video.get("category")})
            return [Entry(key_text(video["video_id"]), label, split_name(video.get("split")))]

        videos = {entry.key: entry for entry in self.each(_numbered("videos", document["videos"]), describe)}
        entries = self._records("sentences", document["sentences"])
        return [
            video._replace(caption=replace(entry.caption, label=video.caption.label))
            if (video := videos.get(entry.key))
            else entry
            for entry in entries
        ]


def _karpathy_entries(image: Any) -> list[Entry]:
    key = "/".join(key_text(part) for part in (image.get("filepath") or None, image["filename"]) if part)
    split = split_name(image.get("split"))
    return [
        Entry(key_text(key), annotated_caption(sentence["raw"], {}), split) for sentence in image["sentences"]
    ]


def _has_records(document: dict[str, Any], name: str) -> bool:
    value = document.get(name)
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _numbered(name: str, items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}[{number}]", item) for number, item in enumerate(items))
