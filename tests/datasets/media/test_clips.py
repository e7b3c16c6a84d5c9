import io
import socket

import av
import numpy as np
import pytest
import torch
from PIL import Image
from tests.datasets.sample_files import image_bytes, levels, noise, write_video

from metaloom.datasets.captions.caption import WHOLE
from metaloom.datasets.media.clips import ClipSampling, cut_clip, is_image, read_media
from metaloom.datasets.media.images import decode_image
from metaloom.datasets.media.readers import FrameListReader
from metaloom.datasets.media.videos import VideoFileReader
from metaloom.datasets.sampling import spread
from metaloom.errors import BadSampleError, InputError


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_frames_are_spread_evenly():
    assert spread(32, 4) == [4, 12, 20, 28]
    assert [spread(8, 2, view=(i, 2)) for i in range(2)] == [[1, 5], [3, 7]]
    assert spread(2, 4, np.random.default_rng(0)) == [0, 0, 1, 1]
    drawn = {tuple(spread(12, 4, np.random.default_rng(seed))) for seed in range(40)}
    assert drawn == {(start, start + 3, start + 6, start + 9) for start in range(3)}


def test_a_clip_gets_one_random_crop_and_fixed_modes_ignore_the_generator():
    frame = noise(0, 8, 11)
    reader = FrameListReader(lambda _: frame, range(9))
    lefts = set()
    for rng in map(np.random.default_rng, range(30)):
        frames = cut_clip(reader, ClipSampling(3, 8), rng).frames
        lefts |= {next(x for x in range(4) if (frames == frame[:, x : x + 8]).all())}
        assert (cut_clip(reader, ClipSampling(3, 8, "center"), rng).frames == frame[:, 1:9]).all()
    assert lefts == {0, 1, 2, 3}


@pytest.mark.parametrize("shape", [(90, 121), (121, 90), (20, 31)])
def test_resizing_equals_pillow(shape):
    frame = noise(1, *shape)
    height, width = (side * 32 // min(shape) for side in shape)
    whole = np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR))
    top, left = (height - 32) // 2, (width - 32) // 2
    ours = read_media(frame, ClipSampling(1, 32)).frames[0].astype(int)
    assert np.abs(ours - whole[top : top + 32, left : left + 32]).max() <= 1


@pytest.mark.parametrize(("resample", "rounding"), [("bilinear", 1), ("bicubic", 2)])
@pytest.mark.parametrize("shape", [(90, 150), (200, 100), (40, 41)])
def test_a_random_crop_is_pillows_resizing_of_one_square(shape, resample, rounding):
    picture, side = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8), min(shape)
    reader = FrameListReader(lambda number: picture, [0])
    [frame] = cut_clip(
        reader, ClipSampling(1, 64, resample=resample), np.random.default_rng(1)
    ).frames.astype(int)
    squares = np.lib.stride_tricks.sliding_window_view(picture, (side, side, 3)).reshape(-1, side, side, 3)
    resized = [
        Image.fromarray(square).resize((64, 64), Image.Resampling[resample.upper()]) for square in squares
    ]
    assert sum(np.abs(frame - np.asarray(image)).max() <= rounding for image in resized) == 1


@pytest.mark.parametrize("resample", ["bilinear", "bicubic"])
@pytest.mark.parametrize("frames", [9, 18])
def test_frames_of_any_sizes_are_resized_exactly_as_torch_resizes_each(resample, frames):
    pictures = [noise(n, side, side) for n, side in enumerate([30, 30, 30, 30, 30, 16, 1, 9, 30])]
    sampling = ClipSampling(frames, 16, resample=resample)
    clip = cut_clip(FrameListReader(pictures.__getitem__, range(9)), sampling, np.random.default_rng(0))
    for slot, frame in enumerate(clip.frames):
        picture = torch.from_numpy(pictures[slot * 9 // frames])[None].permute(0, 3, 1, 2)
        expected = torch.nn.functional.interpolate(picture, (16, 16), mode=resample, antialias=True)
        assert np.array_equal(frame, expected[0].permute(1, 2, 0))
    assert clip.stretched == (frames > 9)


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.parametrize(("crop", "levels_off"), [("center", 2.5), ("squash", 1)])
def test_scaled_decoding_stays_close_to_pillow(request, tmp_path, is_real, crop, levels_off):
    Image.fromarray(noise(0)).resize((1000, 750)).save(tmp_path / "smooth.jpg")
    folder = request.getfixturevalue("shared") / "data/coco/val2017" if is_real else tmp_path
    for path in sorted(folder.iterdir())[:5]:
        fast, exact = (
            read_media(source, ClipSampling(1, 112, crop)).frames for source in (path, Image.open(path))
        )
        assert np.abs(fast.astype(int) - exact).mean() < levels_off


@pytest.mark.parametrize("shape", [(90, 121), (121, 90), (20, 31)])
def test_a_tower_gets_the_pictures_of_its_own_processor(shape):
    from transformers import CLIPImageProcessorPil, SiglipImageProcessorPil

    frame, square = noise(1, *shape), {"height": 32, "width": 32}
    processors = {
        ("squash", "bilinear"): SiglipImageProcessorPil(size=square, resample=Image.Resampling.BILINEAR),
        ("squash", "bicubic"): SiglipImageProcessorPil(size=square),
        ("center", "bicubic"): CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=square),
    }
    for (crop, resample), processor in processors.items():
        [theirs] = processor(Image.fromarray(frame), do_rescale=False, do_normalize=False).pixel_values
        [ours] = read_media(frame, ClipSampling(1, 32, crop, resample)).frames.astype(int)
        assert np.abs(ours - np.asarray(theirs).transpose(1, 2, 0)).max() <= (crop == "center")


def test_padding_and_stretching():
    clip = read_media(
        [np.full((8, 16, 3), level, np.uint8) for level in (100, 200)], ClipSampling(4, 8, "pad")
    )
    assert clip.stretched and levels(clip.frames[:, 2:6]) == [100, 100, 200, 200]
    assert not clip.frames[:, :2].any() and not clip.frames[:, 6:].any()


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (0, 0, 255, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGB", (8, 8), (0, 0, 255)).convert("P"), "GIF", (0, 0, 255)),
        (Image.fromarray(np.full((8, 8), 32896, np.uint16)), "PNG", (128, 128, 128)),
        (Image.new("F", (8, 8), 0.5), "TIFF", (128, 128, 128)),
    ],
)
def test_colour_modes(image, kind, colour):
    assert np.abs(decode_image(saved(image, kind)) - np.array(colour)).max() <= 2


def test_exif_rotation():
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = decode_image(saved(Image.fromarray(pixels), "JPEG", exif=exif))
    assert upright.shape == (32, 16, 3) and levels([upright[:16], upright[16:]], 255) == [1, 0]


JPEG = saved(Image.fromarray(noise(0, 64, 64)), "JPEG")
SIZE_AT = JPEG.index(b"\xff\xc0") + 5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (JPEG[: len(JPEG) // 2], "cut short"),
        (JPEG[:900] + JPEG[-2:], "cut short"),
        (saved(Image.fromarray(noise(0, 64, 64)), "JPEG", progressive=True)[:1500], "cut short"),
        (saved(Image.fromarray(noise(0)), "PNG")[:300], "cannot be decoded"),
        (JPEG[:SIZE_AT] + b"\xea\x60" * 2 + JPEG[SIZE_AT + 4 :], "60000x60000 pixels is over the limit"),
        (saved(Image.new("L", (8, 8)), "EPS"), "not an image"),
        (b"", "empty"),
    ],
    ids=range(7),
)
def test_bad_images_are_refused(data, message):
    with pytest.raises(BadSampleError, match=message):
        decode_image(data)


def test_frame_folders_sort_by_number_and_skip_hidden_files(tmp_path):
    for number in (10, 2, 1):
        (tmp_path / f"f{number}.JPG").write_bytes(image_bytes(10 * number))
    (tmp_path / "._f1.jpg").write_text("not an image")
    assert levels(read_media(tmp_path, ClipSampling(3, 8)).frames) == [10, 20, 100]
    assert is_image(tmp_path / "f1.JPG") and not is_image(tmp_path)


@pytest.mark.parametrize("source", [np.zeros((8, 8, 3)), np.zeros((2, 3, 8, 8), np.uint8), []])
def test_wrong_arrays_are_refused(source):
    with pytest.raises(InputError, match="frame"):
        read_media(source, ClipSampling(1, 8))


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *[(f"a:b.{ending}", "libx264") for ending in ("mp4", "mkv", "ts", "avi", "flv")],
        *[("a.webm", "libvpx-vp9"), ("a.avi", "mpeg4"), ("a.mp4", "libx265")],
    ],
)
def test_seeking_finds_the_frame_on_screen(tmp_path, name, codec):
    path = write_video(tmp_path / name, codec=codec, bf="3", crf="4", b_strategy="0")
    reader = VideoFileReader(path, 60, WHOLE)
    for positions in (range(60), [11, 12, 13, 47], *([n] for n in range(0, 60, 7)), [23], [59]):
        assert levels((frame.picture for frame in reader.take(positions)), 4) == list(positions)
    assert not is_image(path)


def test_a_variable_frame_rate_is_sampled_by_time(tmp_path):
    path = write_video(tmp_path / "a.mkv", [*range(10), 40, 79], step=20)
    clip = read_media(path, ClipSampling(4, 8))
    assert levels(clip.frames, 20) == [9, 9, 10, 10] and clip.stretched


def test_a_video_file_and_its_frames_in_memory_give_one_clip(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    with av.open(path) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    for view in ((0, 1), (2, 3)):
        from_file, from_memory = (read_media(source, ClipSampling(5, 16), view) for source in (path, frames))
        assert np.array_equal(from_file.frames, from_memory.frames)


def test_a_video_cut_short_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", container_options={"movflags": "faststart"}, codec="mpeg4")
    path.write_bytes(path.read_bytes()[:-600])
    with pytest.raises(InputError, match=r"a\.mp4: .*(cut short|damaged|not a readable)"):
        read_media(path, ClipSampling(8, 8))


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4"])
def test_a_playlist_makes_no_request_and_opens_no_other_file(tmp_path, name):
    write_video(tmp_path / "real.mp4")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for playlist in (hls, "ffconcat version 1.0\nfile real.mp4\n"):
            (tmp_path / name).write_text(playlist)
            with pytest.raises(InputError, match="not a readable image or video"):
                read_media(tmp_path / name, ClipSampling(1, 8))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_rotated_video_is_upright(shared):
    path = shared / "data/containers/sideways movie.mov"
    with av.open(path) as container:
        stored = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert np.array_equal(next(VideoFileReader(path, 32, WHOLE).take([0])).picture, np.rot90(stored, -1))
