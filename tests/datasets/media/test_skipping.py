import io
from fractions import Fraction

import av
import numpy as np
import pytest
from tests.datasets.sample_files import noise

from metaloom.datasets.captions.caption import WHOLE
from metaloom.datasets.media.video.player import Player
from metaloom.datasets.media.videos import VideoFileReader

X265 = "log-level=none:bframes=4:b-adapt=0:pools=none"


def panning_video(container_format, codec, options):
    """At an uneven rate, with B-frames that depend on their neighbours."""
    file, scene = io.BytesIO(), noise(0, 12, 40).repeat(8, axis=0).repeat(8, axis=1)
    with av.open(file, "w", container_format) as container:
        options = {"g": "30", "bf": "3", "b_strategy": "0", **options}
        stream = container.add_stream(codec, rate=25, width=128, height=96, options=options)
        for n, time in enumerate(np.random.default_rng(0).choice([1, 1, 1, 4], 70).cumsum()):
            frame = av.VideoFrame.from_ndarray(scene[:, 2 * n : 2 * n + 128].copy())
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(
    ("container_format", "codec", "options", "skips"),
    [
        *[(name, "libx264", {}, True) for name in ("mp4", "matroska", "mpegts", "flv")],
        ("mp4", "libx264", {"x264-params": "open-gop=1:bframes=7"}, True),
        ("mp4", "libx265", {"x265-params": X265}, True),
        ("mp4", "mpeg4", {}, True),
        ("matroska", "mpeg2video", {}, True),
        ("mp4", "libx265", {"x265-params": f"{X265}:temporal-layers=3"}, False),
        ("mpegts", "libx264", {"flags": "+ildct"}, False),
    ],
)
def test_skipping_frames_changes_no_pixel(monkeypatch, container_format, codec, options, skips):
    video = panning_video(container_format, codec, options)
    with av.open(io.BytesIO(video)) as container:
        frames = list(container.decode(video=0))
    times = np.array([frame.time - frames[0].time for frame in frames])
    decoded, plain = [], Player._decoded
    monkeypatch.setattr(Player, "_decoded", lambda self: (decoded.append(f.pts) or f for f in plain(self)))
    for seed in range(8):
        # Parts of a twentieth of a second, so that their middles fall inside frames.
        positions = sorted(np.random.default_rng(seed).choice(80, 5, replace=False))
        for position, frame in zip(
            positions, VideoFileReader(video, 80, (0, 4)).take(positions), strict=True
        ):
            expected = frames[times.searchsorted((position + 0.5) / 20) - 1]
            assert np.array_equal(frame.picture, expected.to_ndarray(format="rgb24"))
    decoded.clear()
    list(VideoFileReader(video, 100, WHOLE).take([30]))
    passed = [frame for frame in frames if decoded[0] <= frame.pts <= decoded[-1]]
    assert (len(decoded) < 0.75 * len(passed)) if skips else (len(decoded) == len(passed))
