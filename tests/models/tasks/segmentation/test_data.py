import pickle

import numpy as np
import pytest

from metaloom.errors import BadSampleError, InputError
from metaloom.models.tasks.segmentation.data import FeatureVideos, Windows, read_stored
from metaloom.models.tasks.segmentation.labels import FrameLabels


def frames(count, width=3):
    return np.arange(count * width, dtype=np.float32).reshape(count, width) / 2


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            (np.save if name.endswith(".npy") else np.savetxt)(folder / name, content)
    return folder


@pytest.mark.parametrize("suffix", [".npy", ".txt"])
@pytest.mark.parametrize("frames_in", ["rows", "columns"])
def test_windows_cover_every_frame_and_only_short_videos_are_padded(tmp_path, suffix, frames_in):
    turn = np.asarray if frames_in == "rows" else np.transpose
    write(tmp_path, {f"features/tea/a{suffix}": turn(frames(11)), f"features/b{suffix}": turn(frames(3))})
    windows = pickle.loads(pickle.dumps(Windows(FeatureVideos(tmp_path, frames_in), window=6, stride=2)))
    assert [windows.key(i) for i in range(len(windows))] == ["b", "tea/a", "tea/a@2", "tea/a@4", "tea/a@5"]
    batch = windows.collate([windows.example(index, None) for index in (0, 4)])
    assert batch.lengths.tolist() == [3, 6]
    np.testing.assert_array_equal(batch.features, [np.pad(frames(3), ((0, 3), (0, 0))), frames(11)[5:]])


def test_linked_folders_are_read_and_only_the_labels_are_passed_over(tmp_path):
    elsewhere = write(tmp_path / "elsewhere", {"features/a.npy": frames(3), "labels/a.txt": "x\nx\ny\n"})
    files = {"mapping_room.npy": frames(2), "mapping.txt": "0 x\n1 y\n", "groundTruth/mapping_room": "x\ny\n"}
    folder = write(tmp_path / "set", files)
    (folder / "tea").symlink_to(elsewhere / "features")
    (folder / "groundTruth/tea").symlink_to(elsewhere / "labels")
    (folder / "loop").symlink_to(folder)
    videos = FeatureVideos(folder, "rows")
    labels = FrameLabels(videos, folder / "groundTruth", None)
    found = {videos.key(index): classes.tolist() for index, classes in labels.classes.items()}
    assert found == {"mapping_room": [0, 1], "tea/a": [0, 0, 1]}


def test_orientation_is_never_guessed(tmp_path):
    write(tmp_path, {"a.npy": frames(11), "b.npy": frames(9)})
    with pytest.raises(InputError, match=r"rows`, .*a\.npy is 11 frames of 3 .*columns`, 3 frames of 11"):
        FeatureVideos(tmp_path, None)
    with pytest.raises(InputError, match=r"a\.npy has 11 features per frame and .*b\.npy has 9"):
        FeatureVideos(tmp_path, "columns")


@pytest.mark.parametrize(
    "content",
    [
        b"1.5 -2\n3 4e1",
        "1.5\t-2\r\n3\t40\r\n\r\n".encode("utf-16"),
        '# made by hand\n"1.5",-2\n3, 40\n,\n'.encode("utf-8-sig"),
        b"1.5;-2;\r3;40;\r",
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert read_stored(tmp_path / "a.txt").tolist() == [[1.5, -2], [3, 40]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2\n\n3 x", "line 3: 'x' is not a number"),
        ("1,2\n#N/A,4", "line 2: '#N/A' is not a number"),
        ("1 2\n3", "line 2: 1 numbers, where the first row has 2"),
        ("1,5 2,5\n3,5 4,5", "line 1: '5 2' is not a number"),
        ("0,1,2\n5,5,5", "line 1: these are column numbers"),
        ("\n", "holds no numbers"),
    ],
)
def test_a_wrong_table_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        FeatureVideos(write(tmp_path, {"a.txt": text}), "rows")


def test_one_bad_video_is_a_bad_sample(tmp_path):
    holed = frames(5)
    holed[3, 1] = np.nan
    files = {
        "a.npy": "cut short",
        "b.npy": holed,
        "c.npy": np.array([{}]),
        "d.npy": frames(1),
        "e.npy": frames(4),
    }
    windows = Windows.whole(FeatureVideos(write(tmp_path, files), "rows"))
    for index, message in enumerate(["not a whole", "frame 3 holds NaN", "not a whole", "has one frame"]):
        with pytest.raises(BadSampleError, match=message):
            windows.example(index, None)
    assert windows.example(4, None).shape == (4, 3)


def test_the_fingerprint_follows_the_contents_and_not_the_place(tmp_path):
    first, moved, changed = (
        FeatureVideos(write(tmp_path / name, {"a.txt": frames(5) + shift}), "rows").fingerprint
        for name, shift in (("first", 0), ("moved", 0), ("changed", 1))
    )
    assert first == moved != changed


LABELLED = {
    "features/tea/a.npy": frames(4),
    "groundTruth/a": "SIL\n-1\ncut tomato\ncut cheese\n\n",
    "mapping/mapping.txt": "-1 SIL\n0 cut tomato\n1 cut cheese\n",
    "coarse.txt": "-1 SIL\n0 cut tomato\n0 cut cheese\n",
}


def test_labels_pair_by_stem_and_a_coarse_mapping_joins_classes(tmp_path):
    videos = FeatureVideos(write(tmp_path, LABELLED), "rows")
    fine = FrameLabels(videos, tmp_path / "groundTruth", None)
    coarse = FrameLabels(videos, tmp_path / "groundTruth", tmp_path / "coarse.txt")
    assert (fine.classes[0].tolist(), fine.classes_per_video()) == ([0, 0, 1, 2], 3)
    assert (coarse.classes[0].tolist(), coarse.names) == ([0, 0, 1, 1], ["SIL", "cut tomato/cut cheese"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groundTruth/a": "SIL\nSIL\n"}, "2 labels for the 4 frames"),
        ({"groundTruth/a": "SIL\ncut tomatoe\n"}, "line 2: .* Did you mean 'cut tomato'"),
        ({"features/b.npy": frames(4)}, "no labels for 'b'"),
        ({"features/milk/a.npy": frames(4)}, "one of several keys that could be a"),
        ({"features/tea/a.txt": frames(4)}, "both the video 'tea/a'"),
        ({"mapping/mapping.txt": "SIL 0"}, "line 1: 'SIL 0' is not an id and a name"),
        ({"mapping/mapping.txt": "0 SIL\n1 SIL"}, "line 2: 'SIL' has the id 0 too"),
    ],
)
def test_wrong_labels_are_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        FrameLabels(FeatureVideos(write(tmp_path, LABELLED | change), "rows"), tmp_path / "groundTruth", None)


def test_the_coffee_videos(shared):
    folder = shared / "data" / "breakfast_coffee"
    videos = FeatureVideos(folder, "rows")
    assert (videos.lengths.tolist(), videos.width) == ([917, 1119, 472, 271, 571], 64)
    assert FrameLabels(videos, folder / "groundTruth", None).classes_per_video() == 4
    assert len(FeatureVideos(folder, "rows", only="*webcam*")) == 1
