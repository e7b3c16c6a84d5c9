import io

import av
import numpy as np
import pytest
from PIL import Image
from tests.datasets.sample_files import image_bytes, noise, write_video

from metaloom.datasets.media.clips import ClipSampling, cut_clip
from metaloom.datasets.media.readers import open_media
from metaloom.errors import BadSampleError, RunError


class Remote(io.BytesIO):
    """Gives short reads, counts them, and fails once."""

    def __init__(self, data, failing_read=None, error=None):
        super().__init__(data)
        self.reads = self.bytes_read = 0
        self.failing_read, self.error = failing_read, error

    def read(self, size):
        self.reads += 1
        if self.reads == self.failing_read:
            raise self.error
        data = super().read(min(size, 3000))
        self.bytes_read += len(data)
        return data


def frames_of(media):
    return cut_clip(open_media(media, 4), ClipSampling(4, 16)).frames


@pytest.fixture(params=["JPEG", "PNG", "GIF", "APNG", "mp4", "mkv", "ts", "avi"])
def path(request, tmp_path):
    if request.param.islower():
        return write_video(tmp_path / f"a.{request.param}")
    if request.param == "APNG":
        first, *rest = (Image.fromarray(noise(seed)) for seed in range(3))
        first.save(tmp_path / "a", "PNG", save_all=True, append_images=rest)
    else:
        (tmp_path / "a").write_bytes(image_bytes(90, kind=request.param))
    return tmp_path / "a"


def test_bytes_and_file_objects_give_the_frames_of_a_path(path):
    file = Remote(path.read_bytes())
    for media in (path.read_bytes(), file, file):
        assert np.array_equal(frames_of(media), frames_of(path))


def test_a_failed_read_comes_out_as_itself_wherever_it_happens(path):
    frames_of(whole := Remote(path.read_bytes()))
    for read in range(1, whole.reads + 1):
        error = RunError("the store is down")
        with pytest.raises(RunError) as caught:
            frames_of(Remote(path.read_bytes(), read, error))
        assert caught.value is error
    with pytest.raises(BadSampleError, match=r"cannot be read \(Input"):
        frames_of(Remote(path.read_bytes(), whole.reads, OSError(5, "Input/output error")))


@pytest.mark.parametrize("container_format", ["mp4", "matroska", "avi"])
def test_only_part_of_a_video_is_read(container_format):
    file = io.BytesIO()
    with av.open(file, "w", container_format) as container:
        stream = container.add_stream("mpeg4", rate=10, width=96, height=96, bit_rate=10**7)
        for n in range(600):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise(n, 96, 96))))
        container.mux(stream.encode())
    frames_of(remote := Remote(file.getvalue()))
    assert remote.bytes_read < len(file.getvalue()) / 4
