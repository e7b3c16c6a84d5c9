"""What any caption file comes down to: keys, captions and perhaps splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from metaloom.datasets.captions.caption import Caption
from metaloom.errors import InputError

_SPLIT_SYNONYMS = {
    "training": "train",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "testing": "test",
}


class Columns(NamedTuple):
    """The user's choice of columns or fields. None picks one by its name."""

    key: str | None = None
    caption: str | None = None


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
