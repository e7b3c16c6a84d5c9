"""Reads captions that lie beside their media, one file each: plain text, or SubRip and WebVTT subtitles."""

import html
import io
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from metaloom.datasets.captions.caption import MAX_CHARACTERS, Caption
from metaloom.datasets.captions.keys import KeyParts
from metaloom.datasets.captions.records import CaptionFile, CaptionOptions, Entry, Rereadable
from metaloom.datasets.captions.times import NO_TIMES
from metaloom.datasets.files.text import Warn, decode_text, read_bytes
from metaloom.errors import InputError

logger = logging.getLogger("metaloom")

SUBTITLE_SUFFIXES = (".srt", ".vtt")
SIDECAR_SUFFIXES = (".txt", *SUBTITLE_SUFFIXES)
MAX_SIDECAR_BYTES = 2**24

_LANGUAGE = re.compile(r"(?P<owner>.+)\.(?P<language>[a-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})*)")
_MARKUP = re.compile(r"</?[A-Za-z][^<>]*>|<[\d:.]+>|\{\\[^{}]*\}")
_WORD_TIME = re.compile(r"<[\d:]+\.\d+>")


def read_sidecars(
    folder: Path, names: Iterable[str], options: CaptionOptions, media: Iterable[str] | None = None
) -> CaptionFile:
    """`names` are below `folder`. With `media`, only those beside one of them are read."""
    owners = None if media is None else {key for name in media for key in (name, KeyParts.of(name).stem)}
    chosen: dict[tuple[str, str | None], str] = {}
    warnings: dict[str, None] = {}
    # A video's own caption comes before its subtitles, which may be there in both formats.
    for name in sorted(names, key=lambda name: SIDECAR_SUFFIXES.index(_suffix(name))):
        owner, language = _owner(name, owners)
        if owners is not None and owner not in owners:
            continue
        rival = chosen.get((owner, None)) or chosen.get((owner, language))
        if rival and (_suffix(rival) == ".txt" or (owner, language) in chosen):
            warnings[f"{folder / name} is not used, because {rival} is."] = None
        else:
            chosen[owner, language] = name

    def read() -> Iterator[Entry]:
        for (owner, language), name in chosen.items():
            data = read_bytes(folder / name, MAX_SIDECAR_BYTES)
            for caption in sidecar_captions(data, str(folder / name), options.encoding, warnings.setdefault):
                if options.time_columns == NO_TIMES:
                    caption = Caption(caption.text)
                yield Entry(owner, replace(caption, meta={"language": language}) if language else caption)

    kinds = " and ".join(dict.fromkeys(map(_suffix, chosen.values()))) or ".txt"
    return CaptionFile(
        f"the {kinds} files in {folder}", Rereadable(read) if chosen else [], warnings=warnings
    )


def sidecar_captions(
    data: bytes, name: str, encoding: str | None = None, warn: Warn = logger.warning
) -> list[Caption]:
    """The one caption of a text file, or a caption for each cue of a subtitle file."""
    text = decode_text(data, name, encoding, warn)
    if _suffix(name) not in SUBTITLE_SUFFIXES:
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters for a caption.")
        return [Caption(" ".join(text.split()))]
    cues = _cues(text, name)
    written = len(re.findall(r"^.*\d *--> *\d.*\n.*\S", text, re.MULTILINE))
    if len(cues) < written:
        warn(f"{name}: only {len(cues)} of {written} cues could be read. Check the times of the others.")
    captions, shown = [], ""
    is_rolling = _WORD_TIME.search(text)  # YouTube's own captions repeat each line in the next two cues
    for start, end, cue in cues:
        lines = [" ".join(line.split()) for line in html.unescape(_MARKUP.sub("", cue)).split("\n")]
        lines = [line for line in lines if line and not (is_rolling and line == shown)]
        if lines and end > start:
            captions.append(Caption(" ".join(lines), start, end))
            shown = lines[-1]
        elif lines:
            warn(f"{name}: the cue at {start:g} s does not end after it starts, and is left out.")
    return captions


def _cues(text: str, name: str) -> list[tuple[float, float, str]]:
    import av  # slow to import, and only subtitles need it here

    if not text.strip():
        return []
    kind = "webvtt" if text.lstrip().startswith("WEBVTT") else "srt"
    try:
        with av.open(io.BytesIO(text.lstrip().encode()), "r", format=kind) as container:
            packets = [packet for packet in container.demux() if packet.size]
            # Both formats count milliseconds.
            return [
                (
                    (each.pts or 0) / 1000,
                    ((each.pts or 0) + (each.duration or 0)) / 1000,
                    bytes(each).decode(),
                )
                for each in packets
            ]
    except av.FFmpegError as error:
        raise InputError(f"{name} is neither SubRip nor WebVTT ({error.strerror}). Remove it.") from error


def _owner(name: str, owners: set[str] | None) -> tuple[str, str | None]:
    """`clip.en.vtt` is `clip`'s, in English, unless there is a `clip.en`."""
    stem = name[: -len(_suffix(name))]
    tagged = _LANGUAGE.fullmatch(stem) if _suffix(name) in SUBTITLE_SUFFIXES else None
    if not tagged or KeyParts.of(stem).extension or (owners and stem in owners):
        return stem, None
    return tagged["owner"], tagged["language"]


def _suffix(name: str) -> str:
    return "." + name.rpartition(".")[2].lower()
