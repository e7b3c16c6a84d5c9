"""What a media folder holds, and what its layout says: which folders are clips, classes or splits."""

import itertools
import re
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from metaloom.datasets.captions.keys import MEDIA_EXTENSIONS, KeyParts
from metaloom.datasets.captions.records import split_name
from metaloom.datasets.captions.sidecars import SIDECAR_SUFFIXES
from metaloom.datasets.files.folders import by_folder
from metaloom.datasets.media.readers import in_number_order, is_image_name

SPLITS = ("train", "val", "test")
METADATA_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_NUMBER = re.compile(r"[0-9]+")


@dataclass
class Listing:
    """Everything is named by its path below the folder."""

    files: list[str] = field(default_factory=list)
    sidecars: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    image_folders: dict[str, list[str]] = field(default_factory=dict)
    """Each could be one clip or a collection of images."""

    @classmethod
    def of(cls, root: Path) -> "Listing":
        listing = cls()
        for prefix, names in by_folder(root):
            media = [prefix + name for name in names if KeyParts.of(name).extension in MEDIA_EXTENSIONS]
            listing.files += media
            listing.sidecars += [prefix + name for name in names if name.lower().endswith(SIDECAR_SUFFIXES)]
            listing.tables += [prefix + name for name in names if name in METADATA_TABLES]
            if prefix and (images := [name for name in media if is_image_name(name)]):
                listing.image_folders[prefix.rstrip("/")] = images
        return listing

    def numbered_folders(self) -> list[str]:
        """Those whose images differ in name only by a number, as frames do."""
        return [
            folder
            for folder, images in self.image_folders.items()
            if len(images) > 1 and len({_NUMBER.sub("0", image) for image in images}) == 1
        ]

    def media(self, clips: Container[str]) -> list[str]:
        """The separate media, if these folders are clips."""
        return in_number_order(name for name in self.names() if self.is_separate(name, clips))

    def names(self) -> Iterator[str]:
        """All that could be media."""
        return itertools.chain(self.image_folders, self.files)

    def is_separate(self, name: str, clips: Container[str]) -> bool:
        return name in clips if name in self.image_folders else self.image_folder_of(name) not in clips

    def image_folder_of(self, name: str) -> str:
        """Empty for a video or a folder."""
        return _parent(name) if is_image_name(name) and name not in self.image_folders else ""

    def are_classes(self, folders: list[str]) -> bool:
        """Whether folders of numbered images are more likely classes of photos than clips."""
        names = [split_of(folder)[1] for folder in folders]
        if all(_NUMBER.search(name) for name in names) and len(set(names)) == len(names):
            uneven = sum(not _are_evenly_numbered(self.image_folders[folder]) for folder in folders)
            return 2 * uneven > len(folders)
        return not self.image_folders[folders[0]][0].rpartition("/")[2].lower().startswith("frame")


def split_of(name: str) -> tuple[str | None, str]:
    """The split that a name's first folder stands for, if any, and the rest of the name."""
    first, _, rest = name.partition("/")
    return (split_name(first), rest) if rest and split_name(first) in SPLITS else (None, name)


def class_of(name: str) -> str | None:
    """`CLASS/media` and `SPLIT/CLASS/media` have one."""
    folder = _parent(split_of(name)[1])
    return folder if folder and "/" not in folder else None


def has_classes(media: list[str]) -> bool:
    sizes = Counter(map(class_of, media))
    return 2 * sizes.pop(None, 0) < len(media) and len(sizes) > 1


def _parent(name: str) -> str:
    return name.rpartition("/")[0]


def _are_evenly_numbered(images: list[str]) -> bool:
    numbers = [int(_NUMBER.findall(f"0 {image.rpartition('.')[0]}")[-1]) for image in images]
    return len({later - earlier for earlier, later in itertools.pairwise(numbers)}) <= 2
