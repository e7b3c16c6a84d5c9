"""A dataset yaml's `protocol`: which published benchmark the dataset is, and how much of it is there."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metaloom.errors import InputError

_COUNTS = {"media", "queries", "classes"}


@dataclass(frozen=True)
class PublishedProtocol:
    name: str
    published: dict[str, int]
    """Its `media`, and either its `queries` or its `classes`."""
    settings: dict[str, Any]
    """Those of a validation set, not yet checked."""
    place: str
    """The yaml and the line, for messages."""

    @classmethod
    def read(cls, block: dict[str, Any], folder: Path, place: str) -> "PublishedProtocol":
        name, published, settings = block.get("name"), block.get("published"), block.get("settings", {})
        if not (
            block.keys() <= {"name", "published", "settings"}
            and isinstance(name, str)
            and isinstance(settings, dict)
            and isinstance(published, dict)
            and {"media"} <= published.keys() <= _COUNTS
            and all(type(count) is int and count > 0 for count in published.values())
        ):
            raise InputError(
                f"{place} should hold a `name`, the `published` counts and `settings`. "
                "Write it again with `metaloom data protocol`."
            )
        if isinstance(classes := settings.get("classes"), str):
            settings = settings | {"classes": str((folder / classes).absolute())}
        return cls(name, published, settings, place)

    def missing(self, media: int) -> int:
        """Never stored, because the media folder can gain or lose files."""
        return max(0, self.published["media"] - media)

    def differences(self, media: int, queries: int | None = None, classes: int | None = None) -> list[str]:
        """A phrase for each count that is not the published one. Without any, scores compare."""
        if missing := self.missing(media):  # Their queries went with them.
            return [f"{missing:,} of {self.published['media']:,} media are missing"]
        found = {"media": media, "queries": queries, "classes": classes}
        return [
            f"{found[what]:,} {what} in place of {count:,}"
            for what, count in self.published.items()
            if found[what] not in (None, count)
        ]
