"""Writes small real media and TSV files for the tests of the data layer and the data commands."""

import base64
import io
import json
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from metaloom.datasets.media.clips import ClipSampling


def image_bytes(level, size=(24, 16), kind="JPEG"):
    """One flat grey, so that a decoded frame tells which it is."""
    file = io.BytesIO()
    Image.new("RGB", size, (level,) * 3).save(file, kind)
    return file.getvalue()


def field(level, **options):
    return base64.b64encode(image_bytes(level, **options)).decode()


def noise(seed, height=16, width=24):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def levels(frames, step=1):
    return [round(frame.mean() / step) for frame in frames]


def read_levels(dataset, index, frames=1, step=1):
    return levels(dataset.read_clip(dataset.sample(index), ClipSampling(frames, 8)).frames, step)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    return path


def cell(*texts):
    return json.dumps([{"caption": text} for text in texts])


def write_shard(folder, name="a", rows=4, first=0, captions=2):
    """Row n has the key kn, the grey level 10 n and the captions "n.0", "n.1" and so on."""
    numbers = range(first, first + rows)
    write_rows(folder / f"{name}.img.tsv", [(f"k{n}", field(10 * n % 256)) for n in numbers])
    write_rows(
        folder / f"{name}.caption.tsv",
        [(f"k{n}", cell(*(f"{n}.{c}" for c in range(captions)))) for n in numbers],
    )
    return write_yaml(folder, name, img=f"{name}.img.tsv", caption=f"{name}.caption.tsv")


def write_yaml(folder, name="data", **keys):
    path = folder / f"{name}.yaml"
    path.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items()))
    return path


def write_images(folder, count, suffix=".jpg"):
    """Returns the caption file."""
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        Image.fromarray(noise(n)).save(folder / f"m{n}{suffix}")
    captions = folder.parent / f"{folder.name}.json"
    captions.write_text(json.dumps({f"m{n}": [f"{n}.0", f"{n}.1"] for n in range(count)}))
    return captions


def write_video(path, times=None, codec="libx264", step=4, container_options=None, **options):
    """Frame n has the grey level `step` n and appears at `times[n]` tenths of a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, rate=10, options={"g": "12", **options})
        # On frames as small as the others', x265's lookahead writes past its buffers and corrupts the heap.
        stream.width, stream.height = (128, 96) if codec == "libx265" else (48, 32)
        stream.pix_fmt = "yuv420p"
        if codec == "mpeg4":
            stream.codec_context.qmax = 2
        for n, time in enumerate(times or range(60)):
            pixels = np.full((stream.height, stream.width, 3), step * n, np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def pairs(dataset):
    return [(sample.key, sample.caption.text) for sample in map(dataset.sample, range(len(dataset)))]
