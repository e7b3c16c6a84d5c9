"""Writes videos whose frames show their number, with sound, in any container."""

import io
from fractions import Fraction

import av
import numpy as np

from metaloom.datasets.captions.caption import WHOLE
from metaloom.datasets.media.readers import open_media

RATE = 25
FORMS = {  # container, video codec, sound codec, muxer options
    "mp4": ("mp4", "libx264", "aac", {"movflags": "faststart"}),
    "fragmented.mp4": ("mp4", "libx264", "aac", {"movflags": "frag_keyframe+empty_moov+delay_moov"}),
    "mov": ("mov", "mpeg4", "pcm_s16le", {"movflags": "faststart"}),
    "mkv": ("matroska", "libx264", "pcm_s16le", {}),
    "webm": ("webm", "libvpx", "libopus", {}),
    "avi": ("avi", "mpeg4", "mp2", {}),
    "ts": ("mpegts", "libx264", "mp2", {}),
    "mpg": ("mpeg", "mpeg2video", "mp2", {}),
    "flv": ("flv", "libx264", "libmp3lame", {}),
    "wmv": ("asf", "wmv2", "wmav2", {}),
    "ogv": ("ogg", "libvpx", "libopus", {}),
    "nut": ("nut", "mpeg4", "mp2", {}),
    "rm": ("rm", "rv20", "ac3", {}),
    "gif": ("gif", "gif", None, {}),
}


class Pipe(io.BytesIO):
    """A muxer cannot go back to fill in lengths."""

    def seekable(self):
        return False


def numbered(number):
    """Eight bars for the bits, above noise that gives each frame some bytes to lose."""
    picture = np.random.default_rng(number).integers(0, 256, (48, 64, 1), np.uint8).repeat(3, axis=2)
    picture[:16] = 255 * (number >> np.arange(8) & 1).repeat(8)[:, None]
    return picture


def number_in(picture):
    return int((picture[4:12, 4:64:8].mean(axis=(0, 2)) > 128) @ 2 ** np.arange(8))


def numbers(media, span=WHOLE, positions=range(32)):
    return [number_in(frame.pixels()) for frame in open_media(media, 32, span).take(positions)]


def middles(first, end):
    """What `numbers` gives for these frames."""
    return [int(first + (part + 0.5) * (end - first) / 32) for part in range(32)]


def write_numbered(file, form, shown=range(100), delay=0, sound=0, pixels="yuv420p"):
    """Frame n appears n + `delay` frames after the start of `sound` frames of silence."""
    container_format, codec, sound_codec, options = FORMS[form]
    with av.open(file, "w", container_format, options=options) as container:
        quick = {"deadline": "realtime"} if codec == "libvpx" else {}
        video = container.add_stream(codec, rate=RATE, width=64, height=48, options={"g": "12", **quick})
        video.thread_count = 1
        video.pix_fmt = "rgb8" if codec == "gif" else pixels
        if sound := sound if sound_codec else 0:
            audio = container.add_stream(sound_codec, rate=48000, layout="mono", bit_rate=32000)
        for time in range(max(sound, delay + shown[-1] + 1)):
            if time < sound:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 48000 // RATE), np.int16), layout="mono")
                silence.sample_rate, silence.pts = 48000, time * silence.samples
                container.mux(audio.encode(silence))
            if time - delay in shown:
                frame = av.VideoFrame.from_ndarray(numbered(time - delay))
                frame.pts, frame.time_base = time, Fraction(1, RATE)
                container.mux(video.encode(frame))
        for stream in container.streams:
            container.mux(stream.encode())
    return file.getvalue() if isinstance(file, io.BytesIO) else file.read_bytes()
