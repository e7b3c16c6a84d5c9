"""Tells from their names which of a record's fields, or a table's columns, hold what."""

import itertools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from metaloom.datasets.captions.caption import CaptionError
from metaloom.datasets.captions.times import NO_TIMES, TimeFields, as_list, looks_like_time

# In order of preference, and spelled as `plain_name` leaves them.
_KEY_FIELDS = (
    *("filename", "file", "filepath", "imagepath", "videopath", "imagefile", "videofile", "imagename"),
    *("videoname", "image", "video", "img", "path", "clipid", "videoid", "imageid", "imgid", "clip", "photo"),
    *("vid", "key", "id", "name", "youtubeid", "ytid"),
)
_CAPTION_FIELDS = (
    *("caption", "captions", "question", "text", "sentence", "sentences", "description", "desc", "comment"),
    *("alttext", "txt", "prompt", "name", "title", "narration", "query", "conversations"),
)
_ANNOTATIONS = {
    **dict.fromkeys(("label", "category", "class"), "label"),
    **dict.fromkeys(("split", "subset"), "split"),
    **{name: name for name in ("answer", "options", "choice")},
    "answertext": "answer_text",
}
_NEVER_TEXT = re.compile(r"|iscc|duration|fps|width|height|resolution|url")
_OPTION = re.compile(r"(option|opt|choice|candidate|distractor|answer|ans)(\d+|[a-e])|a\d|[a-e]")
_OPTION_LIST = re.compile("options|choices|candidates|distractors")


def plain_name(name: str) -> str:
    """`File Name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\W_]", "", name.casefold())


class Fields:
    """`key`, `caption`, `times` and `options` are the user's choices; the last two are parted by commas."""

    def __init__(
        self,
        names: Sequence[str],
        key: str | None = None,
        caption: str | None = None,
        times: str | None = None,
        options: str | None = None,
    ) -> None:
        self._names = names
        self._by_plain_name = {plain_name(name): name for name in reversed(names)}
        usual_keys = (name for name in _KEY_FIELDS if name != plain_name(caption or ""))
        self.key = self._first([key] if key else usual_keys)
        self._by_plain_name.pop(plain_name(self.key or ""), None)
        self.annotations: dict[str, str] = {}
        """From a caption cell's name for it to the field."""
        for plain, meaning in _ANNOTATIONS.items():
            if plain in self._by_plain_name:
                self.annotations.setdefault(meaning, self._by_plain_name[plain])
        self.captions = self._caption_fields(caption)
        self._wants_no_times = plain_name(times or "") == NO_TIMES
        self.times = TimeFields(self._by_plain_name, [] if self._wants_no_times else self._named(times))
        self.options = self._named(options) or self._numbered("option") or self._numbered_answers()
        if len(self.options) == 1 and options:
            self.annotations["options"] = self.options.pop()
        used = {*self.captions, *self.annotations.values(), *self.times.names, *self.options}
        self.others = [name for name in names if name not in used]
        """With the key."""
        # A label stands in for a caption only if no field is left that might hold one under an unknown name.
        unknown = [name for name in self.others if name != self.key and _could_be_text(name)]
        self._is_labels_only = "label" in self.annotations and not unknown and not caption

    @property
    def are_known(self) -> bool:
        return self.key is not None and (bool(self.captions) or self._is_labels_only)

    def unknown(self, missing: str) -> str:
        return (
            f"none of {_quoted(self._names)} is known as the {missing}. "
            f"Name it with {_setting(f'{missing}_column')}"
        )

    def unused(self, record: Mapping[str, Any], has_times: bool) -> list[str]:
        """Warnings about the fields that look like times or options, and were not taken for them."""
        others = [name for name in self.others if name != self.key]
        is_timed = has_times and bool(self.times.pairs or (self.times.start and self.times.end))
        candidates = [] if is_timed or self._wants_no_times else others + self.times.names * (not has_times)
        warnings = []
        if times := [name for name in candidates if looks_like_time(name, record[name])]:
            pair = [self.times.start or times[0], self.times.end or times[-1]] if has_times else times[:2]
            warnings.append(
                f"{_quoted(times)} may hold times, which are not used. To cut the videos by them, give "
                f"{_setting('time_columns', ','.join(pair))}; for whole videos, '{NO_TIMES}'."
            )
        options = [name for name in others if _OPTION.fullmatch(plain_name(name))]
        if len(options) < 2:
            options = [name for name in others if _OPTION_LIST.fullmatch(plain_name(name))]
        if (listed := self.annotations.get("options")) and record[listed] and as_list(record[listed]) is None:
            warnings.append(f"'{listed}' is not a list, so it is not used. Write it as ['one', 'two'].")
        if options:
            warnings.append(
                f"{_quoted(options)} may hold a question's options, which are not used. To use them, give "
                f"{_setting('option_columns', ','.join(self.options + options))}."
            )
        return warnings

    def _first(self, candidates: Iterable[str]) -> str | None:
        return next(filter(None, (self._by_plain_name.get(plain_name(name)) for name in candidates)), None)

    def _named(self, chosen: str | None) -> list[str] | None:
        names = [name.strip() for name in chosen.split(",")] if chosen else []
        for name in names:
            if not self._first([name]):
                raise CaptionError(f"there is no column '{name}', only {_quoted(self._names)}")
        return [self._by_plain_name[plain_name(name)] for name in names] or None

    def _numbered(self, prefix: str) -> list[str]:
        names = (self._by_plain_name.get(f"{prefix}{number}", "") for number in itertools.count())
        return list(itertools.takewhile(bool, names))

    def _numbered_answers(self) -> list[str]:
        """NExT-QA's `a0` to `a4`."""
        return self._numbered("a") if "question" in self._by_plain_name else []

    def _caption_fields(self, chosen: str | None) -> list[str]:
        if chosen:
            return list(filter(None, [self._first([chosen])]))
        is_question = "answer" in self.annotations or "answer_text" in self.annotations
        best = self._first(["question", *_CAPTION_FIELDS] if is_question else _CAPTION_FIELDS)
        numbered = [name for name in self._names if re.fullmatch(r"caption\d+", plain_name(name))]
        return [best, *numbered] if best and (not numbered or plain_name(best) == "caption") else numbered


def _could_be_text(name: str) -> bool:
    return not _NEVER_TEXT.fullmatch(plain_name(name)) and not looks_like_time(name, None)


def _setting(key: str, value: str = "") -> str:
    flag = f"--{key.replace('_', '-')} {shlex.quote(value) if value else ''}".strip()
    return f"{flag}, or '{key}' in a dataset yaml"


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20])
