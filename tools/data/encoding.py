"""Turns one image, video or frame folder into a TSV row."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import simplejpeg

from metaloom.datasets.captions.caption import Span
from metaloom.datasets.media.images import plain_jpeg_shape, resize, scaled_shape
from metaloom.datasets.media.readers import open_media
from metaloom.datasets.media.reels import Frame, StillReel
from metaloom.datasets.spreading import at_most
from metaloom.datasets.storage.tsv.line_index import MAX_ROW_BYTES
from metaloom.datasets.storage.tsv.rows import format_row
from metaloom.errors import BadSampleError

_MAX_JPEG_SIDE = 65500
_FULL_COLOUR_BELOW = 128  # in smaller frames, halved colour resolution visibly blurs shapes


@dataclass(frozen=True)
class Encoding:
    frames: int
    size: int
    quality: int

    def row(self, key: str, path: Path, span: Span) -> bytes:
        """Raises BadSampleError unless every frame kept was decoded."""
        reel = open_media(path, self.frames, span)
        images: list[bytes] = []
        moments: list[float] = []
        for frame in reel.take(at_most(self.frames, len(reel))):
            images.append(images[-1] if moments[-1:] == [frame.moment] else self._jpeg(frame))
            moments.append(frame.moment)
        row = format_row(key, images, None if isinstance(reel, StillReel) else moments, span)
        if len(row) > MAX_ROW_BYTES:
            raise BadSampleError(
                f"its row is over the limit of {MAX_ROW_BYTES >> 20} MiB. Lower --frames or --size"
            )
        return row

    def _jpeg(self, frame: Frame) -> bytes:
        """Never enlarges, and keeps a JPEG that is small enough as it is."""
        pixels = frame.pixels(self.size)
        if isinstance(frame.picture, bytes):
            shape = plain_jpeg_shape(frame.picture)
            if shape and min(shape) <= self.size:
                return frame.picture
        if min(pixels.shape[:2]) > self.size:
            pixels = resize(pixels, *scaled_shape(pixels, self.size))
        if max(pixels.shape) > _MAX_JPEG_SIDE:
            raise BadSampleError(f"a side of {max(pixels.shape):,} pixels is more than JPEG can hold")
        subsampling = "444" if min(pixels.shape[:2]) < _FULL_COLOUR_BELOW else "420"
        return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), self.quality, "RGB", subsampling))
