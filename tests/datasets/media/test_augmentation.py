import numpy as np

from metaloom.datasets.media.augmentation import Augmentation
from metaloom.datasets.media.clips import ClipSampling, cut_clip
from metaloom.datasets.media.readers import FrameListReader

# Red counts the columns and green the rows, so a clip shows where it was cut from.
RAMP = np.stack([*np.indices((200, 200))[::-1], np.full((200, 200), 90)], -1).astype(np.uint8)


def clips(augmentation, count=40):
    reader, sampling = (
        FrameListReader(lambda _: RAMP, range(3)),
        ClipSampling(3, 50, "squash", augmentation=augmentation),
    )
    return np.stack([cut_clip(reader, sampling, np.random.default_rng(seed)).frames for seed in range(count)])


def test_all_frames_of_a_clip_get_the_same_change():
    drawn = clips(Augmentation(min_area=0.3, flip=0.5, jitter=0.4))
    assert (drawn == drawn[:, :1]).all()
    assert len({clip.tobytes() for clip in drawn}) == len(drawn)


def test_a_crop_keeps_at_least_its_share_of_the_area():
    frames = clips(Augmentation(min_area=0.3))[:, 0].astype(float)
    areas = np.ptp(frames[..., :2], axis=(1, 2)).prod(1) / 196**2
    assert 0.29 < areas.min() < 0.4 and 0.85 < areas.max() <= 1.01


def test_flips_are_as_frequent_as_asked_and_nothing_else_changes():
    [[plain, *_]], frames = clips(None, 1), clips(Augmentation(flip=0.25))[:, 0]
    mirrored = [np.array_equal(frame, plain[:, ::-1]) for frame in frames]
    assert 4 < sum(mirrored) < 17
    assert (frames[np.logical_not(mirrored)] == plain).all()
