"""When a video's pictures begin and end. Each container states this in its own way, and some not at all."""

from dataclasses import dataclass

import av

from metaloom.datasets.captions.caption import Span
from metaloom.datasets.media.video.demuxer import JOINABLE_FORMATS, Demuxer, tagged_end
from metaloom.datasets.media.video.endings import is_complete, is_cut_short

SLACK_SECONDS = 0.5
"""How far a whole file's last frame may end from where its header says."""

# These state one length for all their streams, or none. What FFmpeg gives for a stream is that, or a guess.
_ONE_LENGTH_FORMATS = {"asf", "rm", "flv", "matroska", "nut"}
_UNCOUNTED_FRAMES = 2**30  # or more, is what FFmpeg writes when it cannot go back to fill in the count


@dataclass(frozen=True)
class Timeline:
    """In seconds."""

    origin: float
    """The first picture's timestamp."""
    delay: float
    """From the start of the file, where players count from, to the first picture."""
    duration: float
    """Of the pictures. Where a header states it, this includes any that are lost."""
    is_cut_short: bool
    """An unknown length is lost after `duration`."""


def read_timeline(demuxer: Demuxer, span: Span) -> Timeline:
    """Reads the packets through only if the header will not do."""
    stream, tick = demuxer.stream, demuxer.tick
    start = first = stream.start_time or 0
    if demuxer.format == "avi" and len(stream.index_entries):  # late pictures follow empty chunks
        first = stream.index_entries[0].timestamp
    origin = first * tick
    delay = max(0.0, round(origin - max(0, demuxer.container.start_time or 0) / av.time_base, 5))
    cut_short = is_cut_short(demuxer)
    duration = _stated_duration(demuxer, first - start, origin)
    # A joined file's stated length is that of its last part.
    if not duration or (demuxer.format in JOINABLE_FORMATS and (span[1] is None or span[1] > duration)):
        duration = _measured_duration(demuxer, origin)
    return Timeline(origin, delay, duration, cut_short)


def _stated_duration(demuxer: Demuxer, empty_ticks: int, origin: float) -> float | None:
    stream = demuxer.stream
    if demuxer.format in _ONE_LENGTH_FORMATS:
        return max(0.0, (tagged_end(stream) or origin) - origin) if demuxer.format == "matroska" else None
    if stream.frames >= _UNCOUNTED_FRAMES:
        return None
    # FFmpeg shortens the duration of an AVI in proportion to its missing bytes, but not the count.
    ticks = stream.frames if demuxer.format == "avi" else stream.duration
    return max(0, (ticks or 0) - empty_ticks) * demuxer.tick


def _measured_duration(demuxer: Demuxer, origin: float) -> float:
    promised = _promised_end(demuxer)
    stated = (demuxer.stream.duration or 0) * demuxer.tick
    pictures_end = streams_end = 0.0
    for packet in demuxer.packets():
        end = ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * float(packet.time_base or 0)
        streams_end = max(streams_end, end)
        if demuxer.is_video(packet):
            pictures_end = max(pictures_end, end)
    demuxer.rewind()
    if streams_end < promised - SLACK_SECONDS:
        return promised - origin
    measured = max(0.0, pictures_end - origin)
    return stated if stated and abs(stated - measured) <= SLACK_SECONDS else measured


def _promised_end(demuxer: Demuxer) -> float:
    """Where the header says that the longest stream ends; 0 if it does not say, or nothing can be missing."""
    if demuxer.format not in _ONE_LENGTH_FORMATS or is_complete(demuxer):
        return 0.0
    if demuxer.format in ("asf", "rm"):
        return (demuxer.stream.duration or 0) * demuxer.tick
    is_guess = bool(demuxer.stream.duration)  # from the bit rate; only then does FFmpeg give a stream one
    return 0.0 if is_guess else (demuxer.container.duration or 0) / av.time_base
