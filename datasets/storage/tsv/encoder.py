"""Makes a TSV row of JPEG frames from any media."""

from dataclasses import dataclass

import numpy as np
import simplejpeg

from metaloom.datasets.captions.caption import Span
from metaloom.datasets.media.images import plain_jpeg_shape, resize, scaled_shape
from metaloom.datasets.media.readers import Frame, FrameListReader, VideoReader
from metaloom.datasets.sampling import at_most
from metaloom.datasets.storage.tsv.line_index import MAX_ROW_BYTES
from metaloom.datasets.storage.tsv.rows import format_row
from metaloom.errors import BadSampleError

_MAX_JPEG_SIDE = 65500
_FULL_COLOUR_BELOW = 128  # in smaller frames, halved colour resolution visibly blurs shapes


@dataclass(frozen=True)
class RowEncoder:
    frames: int
    size: int
    quality: int

    def row(self, key: str, reader: VideoReader, span: Span) -> bytes:
        """Raises BadSampleError unless every frame kept was decoded."""
        images: list[bytes] = []
        moments: list[float] = []
        for frame in reader.take(at_most(self.frames, len(reader))):
            images.append(images[-1] if moments[-1:] == [frame.moment] else self._jpeg(frame))
            moments.append(frame.moment)
        row = format_row(key, images, None if isinstance(reader, FrameListReader) else moments, span)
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
