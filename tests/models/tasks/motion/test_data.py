import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from metaloom.datasets.sampling import keyed_rng
from metaloom.errors import BadSampleError, InputError
from metaloom.models.tasks.motion.data import MotionClips, read_experts, read_records
from metaloom.models.tasks.motion.source import MotionSource, T5Tokenizer
from metaloom.tools.demo.motion import write_data

KEYS = ("labels", "augmented_labels")


def counting(frames, start=0):
    """Every coordinate of a frame is its number."""
    return np.arange(start, start + frames, dtype=np.float32)[:, None, None] * np.ones((22, 3), np.float32)


EXPERTS = {"Jab": counting(9, 100), "Cross": counting(7, 200)}


def record(name="a", **changes):
    segment = {"aligned_start_frame": 1, "aligned_std_start_frame": 4, "aligned_seq_len": 3}
    fields = {"motion_type": "Cross", "coordinates": counting(4), "labels": ["Raise your arm."]}
    return {"video_name": name, **fields, **segment, **changes}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("motion"), train=1, val=1)
    return T5Tokenizer((folder / "t5/tokenizer.json").read_text(), "demo")


@pytest.mark.parametrize(
    ("experts", "segment", "expected"),
    [
        (EXPERTS, "aligned", [[1, 2, 3], [204, 205, 206]]),
        (EXPERTS, "whole", [[0, 1, 2, 3], [200, 202, 204, 206]]),
        ({}, "aligned", [[1, 2, 3], [1, 1, 1]]),
    ],
)
def test_each_frame_meets_the_right_frame_of_the_right_expert(experts, segment, expected):
    records = [record("Jab_1", motion_type="Jab", coordinates=counting(6, 50)), record("Jab_2")]
    assert MotionClips(records, "f", experts, segment).pair(1)[:, :, 5, 1].tolist() == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"coordinates": np.zeros((66, 4))}, r"shape \[66, 4\]"),
        ({"coordinates": torch.zeros(0, 66)}, "T above 0"),
        ({"coordinates": counting(4) * np.nan}, "frame 0 is not finite"),
        ({"coordinates": "file.npy"}, "not numbers"),
        ({"labels": [" "]}, "no `labels`"),
        ({"labels": [3]}, "`labels` is not text"),
        ({"motion_type": None}, "Choose from Jab, Cross"),
        ({"aligned_seq_len": None}, "set `segment` to whole"),
        ({"aligned_std_start_frame": 5}, "3 frames from frame 5, and there are 7"),
    ],
)
def test_a_bad_clip_is_one_bad_sample_unless_all_are_bad(changes, message):
    clips = MotionClips([record("bad", **changes), record()], "f.pkl", EXPERTS, "aligned", KEYS)
    with pytest.raises(BadSampleError, match=f"f.pkl, clip 'bad': .*{message}"):
        clips.pair(0)
    assert clips.labels(1) == ["Raise your arm."] and clips.pair(1)[0, 0, 0, 0] == 1
    with pytest.raises(InputError, match=message):
        MotionClips([record(**changes)], "f.pkl", EXPERTS, "aligned", KEYS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"video_name,labels\n", "is damaged, or is not a pickle"),
        (pickle.dumps([record()])[:-40], "is damaged"),
        (pickle.dumps([Path("a")]), "could run code"),
        (pickle.dumps(record()), "no list of clips"),
        (pickle.dumps([record(), {}]), "clip 2: it has no name"),
        (pickle.dumps([record(), record()]), "2 clips are named 'a'"),
        (pickle.dumps([record(motion_type="cross")]), "no expert for 'cross'. Did you mean 'Cross'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fix(tmp_path, content, message):
    (path := tmp_path / "clips.pkl").write_bytes(content)
    with pytest.raises(InputError, match=rf"clips\.pkl.*{message}"):
        MotionClips(read_records(path), str(path), EXPERTS)


def test_targets_are_the_words_and_the_end_without_opening_or_padding(tokenizer):
    records = [
        record(augmented_labels="Raise your left arm a little."),
        record("b", labels=["Pull </s> back"]),
    ]
    clips = MotionClips(records, "f", EXPERTS, "whole", KEYS)
    source = MotionSource(clips, tokenizer, "Motion Instruction ", 9, frame_step=3, labels="all")
    assert [source.key(index) for index in range(len(source))] == ["a", "a", "b"]
    batch = source.collate([source.example(index, keyed_rng()) for index in range(3)])
    assert batch.frames[0, :, 0, 0].tolist() == [0, 3] * 3 and batch.lengths == [2] * 3
    assert batch.tokens[:, :3].tolist() == [[tokenizer.start_id, *tokenizer.encode("Motion Instruction")]] * 3
    whole, cut, odd = (row[mask].tolist() for row, mask in zip(batch.tokens, batch.is_target, strict=True))
    assert whole == [*tokenizer.encode("Raise your arm."), tokenizer.end_id]
    assert cut == tokenizer.encode("Raise your left arm a little")
    assert odd.count(tokenizer.end_id) == 1

    drawing = MotionSource(clips, tokenizer, "", 20, frame_step=1, labels="random")
    assert len(drawing) == 2
    assert len({tuple(drawing.example(0, keyed_rng(visit)).texts[0]) for visit in range(20)}) == 2


def test_the_published_boxing_files_are_read_whole(shared):
    folder = shared / "data/boxing"
    experts = read_experts(folder / "BX_standard.pkl")
    assert {kind: len(clip) for kind, clip in experts.items()} == {"Jab": 109, "Cross": 76}
    for split, count in (("train", 163), ("test", 41)):
        clips = MotionClips(read_records(folder / f"BX_{split}.pkl"), split, experts, "aligned", KEYS)
        assert clips.label_counts.tolist() == [6] * count
