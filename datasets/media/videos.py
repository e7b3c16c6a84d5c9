"""Takes frames from a video file by time. Imported only when a video is read, because av loads slowly."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import av
import numpy as np

from metaloom.datasets.captions.caption import Span
from metaloom.datasets.media.images import MAX_PIXELS, check_pixel_count
from metaloom.datasets.media.readers import Frame
from metaloom.datasets.media.streams import MediaFile, MediaStream, open_stream
from metaloom.errors import BadSampleError

# Only containers that hold their own frames. Playlists (HLS, DASH, concat, SDP) name other files and hosts.
_OPEN_OPTIONS = {
    "protocol_whitelist": "none",
    "format_whitelist": "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,asf,mxf,ivf,nut,rm,dv,yuv4mpegpipe",
    "max_pixels": str(MAX_PIXELS),
}
_INDEXED_FORMATS = {"mov", "matroska", "avi"}
_BLIND_SEEK_SECONDS = 10.0
_MISSING_END_SECONDS = 0.5
_ROUNDING_SECONDS = 1e-6


@dataclass(frozen=True)
class VideoFileReader:
    """What is on screen at the middle of each of `count` equal parts of `span`."""

    media: MediaFile
    count: int
    span: Span

    def __len__(self) -> int:
        return self.count

    def take(self, positions: Sequence[int]) -> Iterator[Frame]:
        with open_stream(self.media) as file:
            try:
                with closing(_Player(file)) as player:
                    start, end = self._bounds(player.duration)
                    step = (end - start) / self.count
                    for position in positions:
                        frame = player.frame_at(start + (position + 0.5) * step)
                        file.raise_failure()
                        yield frame
            except (av.FFmpegError, ValueError) as error:
                reason = getattr(error, "strerror", None) or error
                raise BadSampleError(f"not a readable image or video ({reason})") from error

    def _bounds(self, duration: float) -> tuple[float, float]:
        start, end = self.span
        if start and start >= duration:
            raise BadSampleError(f"the caption starts at {start:g} s, but the video lasts {duration:.2f} s")
        return start or 0.0, duration if end is None else min(end, duration)


class _Player:
    """Plays forward through one file, seeking over what need not be decoded. Times start at 0."""

    def __init__(self, file: MediaStream) -> None:
        self._file = file
        self._container: av.container.InputContainer | None = None
        self._shown: av.VideoFrame | None = None
        self._shown_at = 0.0
        self._open()
        self._origin = float((self._stream.start_time or 0) * self._tick)
        self.duration = self._stated_duration() or self._measure_duration()
        if self._is_avi:  # its stamps run late by as many frames as the decoder holds back
            self._origin += next(self._timed_frames(from_start=True), (None, 0.0))[1]

    def close(self) -> None:
        assert self._container
        self._container.close()

    def frame_at(self, time: float) -> Frame:
        if self._seeking_helps(time):
            self._seek(time)
        while self._next and (self._shown is None or self._next_at <= time + _ROUNDING_SECONDS):
            self._advance()
        frame = self._shown
        if frame is None:
            raise BadSampleError("the video has no frames")
        if frame.is_corrupt:
            raise BadSampleError(f"the video is damaged at {self._shown_at:.2f} s")
        ends_at = self._shown_at + (frame.duration or 0) * self._tick
        if self._next is None and time > ends_at + _MISSING_END_SECONDS:
            raise BadSampleError(
                f"the video is cut short: it stops at {ends_at:.2f} of {self.duration:.2f} s"
            )
        pixels = frame.to_ndarray(format="rgb24", threads=1)
        upright = np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)), np.uint8)
        return Frame(upright, round(self._shown_at, 4))

    def _open(self) -> None:
        if self._container:
            self._container.close()
        self._file.seek(0)
        self._container = av.open(self._file, "r", options=_OPEN_OPTIONS, metadata_errors="replace")
        cover = av.stream.Disposition.attached_pic
        streams = [s for s in self._container.streams.video if s.codec_context and not s.disposition & cover]
        if not streams or not streams[0].time_base:
            raise BadSampleError("the file has no video stream that can be decoded")
        self._stream = streams[0]
        check_pixel_count(self._stream.width, self._stream.height)
        self._stream.codec_context.thread_count = 1  # workers already fill the cores
        self._tick = float(streams[0].time_base)
        self._is_avi = self._container.format.name == "avi"
        self._can_seek = self._container.format.name.split(",")[0] in _INDEXED_FORMATS
        self._frames: Iterator[tuple[av.VideoFrame, float]] | None = None

    def _stated_duration(self) -> float | None:
        """The container's own duration is no use here: it covers the sound too."""
        if self._stream.duration and self._stream.duration > 0:
            return self._stream.duration * self._tick
        if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self._stream.metadata.get("DURATION", "")):
            return max(0.0, int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3]) - self._origin)
        return None

    def _measure_duration(self) -> float:
        assert self._container
        end = 0
        for packet in self._container.demux(self._stream):
            end = max(end, (packet.pts or packet.dts or 0) + (packet.duration or 0))
        self._open()
        return max(0.0, end * self._tick - self._origin)

    def _seeking_helps(self, time: float) -> bool:
        if self._frames is None:
            return True
        if not self._can_seek or self._next is None or time < self._next_at:
            return False
        index = self._stream.index_entries
        keyframe = index.search_timestamp(self._timestamp(time))
        has_keyframe_ahead = keyframe >= 0 and index[keyframe].timestamp > self._timestamp(self._next_at)
        return has_keyframe_ahead or time - self._next_at > _BLIND_SEEK_SECONDS

    def _seek(self, time: float) -> None:
        """Indexes list decoding times, so a seek can land just after the frame wanted. Then it backs off."""
        assert self._container
        for lead in (0.0, 1.0) if self._can_seek else ():
            try:
                self._container.seek(self._timestamp(max(0.0, time - lead)), stream=self._stream)
            except av.FFmpegError:
                break
            self._play(from_start=False)
            if self._next and self._next_at <= time + _ROUNDING_SECONDS:
                return
        if self._can_seek:
            self._open()
        self._play(from_start=True)

    def _play(self, from_start: bool) -> None:
        self._frames = self._timed_frames(from_start)
        self._next: av.VideoFrame | None = None
        self._next_at = 0.0
        self._advance()

    def _advance(self) -> None:
        assert self._frames
        self._shown, self._shown_at = self._next, self._next_at
        self._next, self._next_at = next(self._frames, (None, math.inf))

    def _timed_frames(self, from_start: bool) -> Iterator[tuple[av.VideoFrame, float]]:
        assert self._container
        due = 0.0 if from_start else None
        for frame in self._container.decode(self._stream):
            # AVI stores no presentation times, and those guessed for it are out of order around B-frames.
            stamp = frame.dts if self._is_avi or frame.pts is None else frame.pts
            time = due if stamp is None else stamp * self._tick - self._origin
            if time is not None:
                yield frame, time
                due = time + (frame.duration or 1) * self._tick

    def _timestamp(self, time: float) -> int:
        return math.floor((time + self._origin + _ROUNDING_SECONDS) / self._tick)
