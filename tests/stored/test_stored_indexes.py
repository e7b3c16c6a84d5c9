"""index-1 has a tar, a Parquet file and a media folder, each as `data yaml --from` indexed it.

It also has that tar packed, with its metadata in the caption rows. The first release reads that pack,
and gives it the same fingerprint.
"""

import tarfile
from pathlib import Path

import pytest

import metaloom


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [
        ("tar", "a328b2c51f631906"),
        ("parquet", "0a71867d4b2724e5"),
        ("folder", "926194778c2d039b"),
        ("packed", "67de01d98305dc87"),
    ],
)
def test_a_stored_index_serves_without_a_new_scan(tmp_path, monkeypatch, name, fingerprint):
    with tarfile.open(Path(__file__).with_name("index-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("METALOOM_CACHE", str(tmp_path / "cache"))
    dataset = metaloom.TsvDataset(tmp_path / f"{name}.yaml")
    item = dataset[2]
    assert (len(dataset), item["key"], item["caption"], round(item["frames"].mean())) == (3, "k2", "2.0", 20)
    assert dataset.sample(1).caption.meta == {"n": 1, "parity": "odd"}
    assert dataset.fingerprint == fingerprint and not list(tmp_path.glob("cache/indexes*"))
