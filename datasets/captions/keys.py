"""Joins keys that name the same media but may differ by a folder or an extension. `007` is never `7`."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

IMAGE_EXTENSIONS = frozenset(
    ["avif", "bmp", "gif", "jfif", "jp2", "jpe", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp"]
)
VIDEO_EXTENSIONS = frozenset(
    [
        "3gp",
        "avi",
        "flv",
        "m2ts",
        "m4v",
        "mkv",
        "mov",
        "mp4",
        "mpeg",
        "mpg",
        "mts",
        "mxf",
        "ogv",
        "ts",
        "webm",
        "wmv",
    ]
)
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS


class KeyParts(NamedTuple):
    stem: str
    """With its folders, parted by "/"."""
    extension: str

    @classmethod
    def of(cls, key: str) -> "KeyParts":
        # macOS writes accents in file names decomposed, and Windows parts folders with backslashes.
        path = unicodedata.normalize("NFC", key.strip()).replace("\\", "/").removeprefix("./").strip("/")
        stem, _, extension = path.rpartition(".")
        return (
            cls(stem, extension.lower()) if stem and extension.lower() in MEDIA_EXTENSIONS else cls(path, "")
        )

    def tails(self) -> list[str]:
        """The stem with one leading folder after another taken off."""
        return [self.stem[slash.end() :] for slash in re.finditer("/", self.stem)]


def same_key(first: str, second: str) -> bool:
    if first == second:
        return True
    one, other = KeyParts.of(first), KeyParts.of(second)
    return one.stem == other.stem or one.stem in other.tails() or other.stem in one.tails()


@dataclass
class Join:
    matches: dict[str, str] = field(default_factory=dict)
    """From each key that matched to the media it names."""
    unmatched: list[str] = field(default_factory=list)
    ambiguous: dict[str, str] = field(default_factory=dict)
    """From each key that was left out for fear of a wrong match to the reason."""


def join_keys(keys: Iterable[str], media: Iterable[str], aliases: Mapping[str, Sequence[str]] = {}) -> Join:
    """Finds the one media name that each key means. A key's `aliases` are tried when it matches nothing."""
    names = _Names(media)
    join = Join()
    claims: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        found = next(filter(None, map(names.find, (key, *aliases.get(key, ())))), [])
        if len(found) == 1:
            claims[found[0]].append(key)
        elif found:
            join.ambiguous[key] = f"could be {found[0]} or {found[1]}"
        else:
            join.unmatched.append(key)
    for name, claimants in claims.items():
        closest = claimants if len(claimants) == 1 or _agree(claimants) else _closest(claimants, name)
        if len(closest) == 1 or _agree(closest):
            join.matches.update(dict.fromkeys(closest, name))
            join.unmatched += [key for key in claimants if key not in closest]
        else:
            join.ambiguous.update(dict.fromkeys(claimants, f"is one of several keys that could be {name}"))
    return join


class _Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys(names):
            parts = KeyParts.of(name)
            self._by_stem[parts.stem].append(name)
            for tail in parts.tails():
                self._by_tail[tail].append(name)

    def find(self, key: str) -> list[str]:
        parts = KeyParts.of(key)
        found = self._by_stem.get(parts.stem) or self._by_tail.get(parts.stem)
        found = found or next(filter(None, map(self._by_stem.get, parts.tails())), [])
        if len(found) > 1:
            if key in found:
                return [key]
            return [name for name in found if KeyParts.of(name).extension == parts.extension] or found
        return found


def _agree(keys: list[str]) -> bool:
    """False of `train/1` and `val/1`, or of `1.jpg` and `1.png`: those name different things."""
    parts = [KeyParts.of(key) for key in keys]
    folders = {part.stem.rpartition("/")[0] for part in parts} - {""}
    return len(folders) <= 1 and len({part.extension for part in parts} - {""}) <= 1


def _closest(keys: list[str], name: str) -> list[str]:
    wanted = KeyParts.of(name)
    similarity = {key: [a == b for a, b in zip(KeyParts.of(key), wanted, strict=True)] for key in keys}
    best = max(similarity.values())
    return [key for key in keys if similarity[key] == best]
