"""Reads the annotation files whose lines are parted by spaces: MSVD, Charades-STA, UCF101 and HMDB51."""

import re
from collections.abc import Iterator
from functools import cache

from metaloom.datasets.captions.caption import CaptionError
from metaloom.datasets.captions.class_names import ClassNames
from metaloom.datasets.captions.keys import is_file_name
from metaloom.datasets.captions.records import Entry, RecordReader
from metaloom.datasets.files.text import TextFile

_CHARADES = re.compile(r"(?P<key>\S+)\s+(?P<start>\S+)\s+(?P<end>[^\s#]+)\s*##(?P<caption>.*)")
_NUMBERED = re.compile(r"(?P<key>.+?)(\s+(?P<number>[0-9]+))?")
_HMDB_LIST = re.compile(r"(?P<label>.+)_test_split[123]")
_HMDB_SPLITS = {"0": "unused", "1": "train", "2": "test"}


def plain_line_entries(file: TextFile, reader: RecordReader) -> Iterator[Entry]:
    has_times = any(map(_CHARADES.match, file.head.split("\n", 20)[:20]))
    hmdb = _HMDB_LIST.fullmatch(file.path.stem)

    @cache
    def classes() -> ClassNames | None:
        path = file.path.with_name("classInd.txt")
        return ClassNames.read(path) if path.is_file() else None

    def labelled(key: str, number: str | None) -> dict[str, str]:
        if hmdb and number in _HMDB_SPLITS:
            label = hmdb["label"]
            return {"caption": label.replace("_", " "), "label": label, "split": _HMDB_SPLITS[number]}
        # UCF101's test lists have no numbers, and leave the class to the folder.
        label = number or key.replace("\\", "/").rpartition("/")[0].rpartition("/")[2]
        if not label:
            raise CaptionError(f"'{key}' has no caption. Put a space and one after the key")
        if names := classes():
            label = names.names[names.place_of(label, key)]
        return {"label": label} if label.isdigit() else {"caption": label.replace("_", " "), "label": label}

    def read(line: str) -> list[Entry]:
        if has_times:
            if not (timed := _CHARADES.fullmatch(line)):
                raise CaptionError("expected 'VIDEO START END##sentence', as on other lines")
            return reader.entries(timed.groupdict())
        if (numbered := _NUMBERED.fullmatch(line)) and is_file_name(key := numbered["key"]):
            return reader.entries({"key": key} | labelled(key, numbered["number"]))
        key, *caption = line.split(maxsplit=1)
        if not caption:
            raise CaptionError(f"'{key[:60]}' has no caption. Put a space and one after the key")
        return reader.entries_under(key, caption)

    lines = ((f"line {number}", line.strip()) for number, line in enumerate(file.lines(), 1))
    return reader.each(((place, line) for place, line in lines if line and line[0] != "#"), read)
