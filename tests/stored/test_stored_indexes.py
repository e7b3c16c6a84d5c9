"""index-1 has a tar, a Parquet file and a media folder, each as `data yaml --from` indexed it."""

import tarfile
from pathlib import Path

import pytest

import metaloom


@pytest.mark.parametrize(
    ("name", "fingerprint"), [("tar", "FP_tar"), ("parquet", "FP_parquet"), ("folder", "FP_folder")]
)
def test_a_stored_index_serves_without_a_new_scan(tmp_path, monkeypatch, name, fingerprint):
    with tarfile.open(Path(__file__).with_name("index-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("METALOOM_CACHE", str(tmp_path / "cache"))
    dataset = metaloom.TsvDataset(tmp_path / f"{name}.yaml")
    item = dataset[2]
    assert (len(dataset), item["key"], item["caption"], round(item["frames"].mean())) == (3, "k2", "2.0", 20)
    assert dataset.fingerprint == fingerprint and not list(tmp_path.glob("cache/indexes*"))
