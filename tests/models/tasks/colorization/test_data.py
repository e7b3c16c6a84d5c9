import json
import pickle

import numpy as np
import pytest
from PIL import Image
from tests.datasets.sample_files import cell, field, image_bytes, noise, write_rows, write_shard, write_yaml

from metaloom.errors import BadSampleError, InputError
from metaloom.models.tasks.colorization.data import PhotoSource, open_photos, reading_problems


def contents(path):
    photos = pickle.loads(pickle.dumps(open_photos(path)))
    return [(photos.key(n), round(photos.read(n, 8).mean())) for n in range(len(photos))]


def test_a_folder_is_sorted_and_filtered(tmp_path):
    for name, level in {"10.jpg": 30, "2.JPG": 20, "été.jpeg": 40, "._2.jpg": 0, "notes.txt": 0}.items():
        (tmp_path / name).write_bytes(image_bytes(level))
    assert contents(tmp_path) == [("2.JPG", 20), ("10.jpg", 30), ("été.jpeg", 40)]
    before = open_photos(tmp_path).fingerprint
    (tmp_path / "10.jpg").write_bytes(image_bytes(30, size=(64, 64)))
    assert open_photos(tmp_path).fingerprint != before


def test_a_dataset_gives_each_image_once_whatever_its_captions(tmp_path):
    everything = [("k0", 0), ("k1", 10), ("k2", 20)]
    captioned = write_shard(tmp_path, rows=3)
    assert contents(captioned) == contents(write_yaml(tmp_path, img="a.img.tsv")) == everything
    write_rows(tmp_path / "some.tsv", [("k0", cell("a", "b")), ("k1", cell()), ("k2", cell("c"))])
    assert contents(write_yaml(tmp_path, img="a.img.tsv", caption="some.tsv")) == everything
    write_rows(tmp_path / "rows.tsv", [("2",), ("1",), ("2",)])
    listed = write_yaml(tmp_path, img="a.img.tsv", caption="some.tsv", linelist="rows.tsv")
    assert contents(listed) == everything[1:]


def test_a_split_keeps_the_other_rows_out(tmp_path):
    write_shard(tmp_path, rows=3)
    (tmp_path / "splits.json").write_text(json.dumps({"train": {"k0": ["a"]}, "val": {"k2": ["b", "c"]}}))
    assert contents(write_yaml(tmp_path, img="a.img.tsv", caption="splits.json", split="val")) == [("k2", 20)]


def test_bad_input_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        open_photos(tmp_path)
    (tmp_path / "a.jpg").write_text("no picture")
    with pytest.raises(InputError, match="is one image"):
        open_photos(tmp_path / "a.jpg")
    assert "a.jpg: not an image" in reading_problems(open_photos(tmp_path))[0]
    (tmp_path / "b.jpg").write_bytes(image_bytes(9))
    assert reading_problems(open_photos(tmp_path)) == []
    write_rows(tmp_path / "cut.tsv", [("k0", field(9)), ("k1", field(9)[:400])])
    with pytest.raises(BadSampleError, match=r"cut\.tsv, row 1"):
        open_photos(write_yaml(tmp_path, img="cut.tsv")).read(1, 8)


def test_photos_are_squashed_and_augmented_only_as_asked(tmp_path):
    image = Image.fromarray(noise(0))
    image.save(tmp_path / "a.png")

    def view(seed, **augmentation):
        source = PhotoSource(open_photos(tmp_path), (8,), **augmentation)
        return source.collate([source.example(0, np.random.default_rng(seed))])[0][0].numpy()

    assert np.array_equal(view(0), image.resize((8, 8), Image.Resampling.BILINEAR))
    assert np.array_equal(view(0, flip=1), view(0)[:, ::-1])
    assert np.array_equal(view(0, jitter=0.3), view(0, jitter=0.3))
    assert not np.array_equal(view(0, jitter=0.3), view(1, jitter=0.3))
