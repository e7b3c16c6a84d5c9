"""Seeded damage to tars, Parquet files and indexes gives an error that names the file, never another row."""

import os

import numpy as np
import pytest
from tests.datasets.sample_files import pairs, read_levels, write_shard, write_yaml
from tests.datasets.shard_files import flat_samples, write_parquet_samples, write_webdataset

from metaloom.datasets.files.ranges import ArrayFile
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.errors import BadSampleError, InputError, RunError

SAMPLES = flat_samples(12)


def damaged(data, rng, unit=1, places=None):
    """Cut short, with a part lost, doubled, zeroed or swapped, or with a bit flipped at one of `places`."""
    first, second = sorted(unit * rng.choice(len(data) // unit, 2, replace=False))
    length, bit = min(second - first, unit * rng.integers(1, 8)), rng.choice(places or len(data))
    one, other = data[first : first + length], data[second : second + length]
    forms = [
        data[: rng.integers(len(data))],
        data[:first] + data[first + length :],
        data[:first] + one + data[first:],
        data[:first] + bytes(length) + data[first + length :],
        data[:first] + other + data[first + length : second] + one + data[second + length :],
        data[:bit] + bytes([data[bit] ^ 1 << rng.integers(8)]) + data[bit + 1 :],
    ]
    return forms[rng.integers(len(forms))]


def overwrite_unnoticed(path, data):
    status = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def errors_in_reading(open_dataset, victim):
    """Fails on a wrong or missing row."""
    errors = []
    try:
        dataset = open_dataset()
        assert len(dataset) == len(SAMPLES)
        for n in range(len(dataset)):
            try:
                sample = dataset.sample(n)
                assert (sample.key, sample.caption.text, read_levels(dataset, n)) == (
                    f"k{n}",
                    f"{n}.0",
                    [10 * n],
                )
            except RunError as error:
                errors.append(error)
    except InputError as error:
        errors.append(error)
    assert all(victim.name in str(error) for error in errors)
    return errors


@pytest.mark.parametrize("victim", ["a.tar", "a.parquet", "index"])
def test_damage_after_indexing(tmp_path, monkeypatch, victim):
    found = 0
    for seed in range(40):
        monkeypatch.setenv("METALOOM_CACHE", str(tmp_path / f"cache{seed}"))
        if victim == "a.parquet":
            file, key = write_parquet_samples(tmp_path / victim, SAMPLES, compression="none"), "parquet"
        else:
            file, key = write_webdataset(tmp_path / "a.tar", SAMPLES), "webdataset"
        dataset = MediaDataset(write_yaml(tmp_path, **{key: file.name}))
        file = dataset.shards[0].visual.index.file.path if victim == "index" else file
        overwrite_unnoticed(
            file, damaged(file.read_bytes(), np.random.default_rng(seed), 8 if seed % 2 else 128)
        )
        errors = errors_in_reading(lambda dataset=dataset: dataset, file)
        if victim == "index":
            errors += errors_in_reading(lambda path=dataset.path: MediaDataset(path), file)
            assert not any(isinstance(error, BadSampleError) for error in errors)
        found += bool(errors)
    assert found > 20


def test_damage_to_a_tar_before_indexing(tmp_path):
    """Tar has checksums for its headers only, so this damages those, and the places of members."""
    tar, path = write_webdataset(tmp_path / "a.tar", SAMPLES), write_yaml(tmp_path, webdataset="a.tar")
    data = tar.read_bytes()
    headers = [start for start in range(0, len(data), 512) if data[start + 257 : start + 262] == b"ustar"]
    for seed in range(60):
        rng = np.random.default_rng(seed)
        at = rng.choice(headers)
        bit, cut = at + rng.integers(148), rng.integers(headers[-1])
        forms = [
            data[:cut],
            data[:at],
            data[:at] + bytes(512) + data[at + 512 :],
            data[:cut] + data[cut + rng.integers(1, 512) :],
            data[:cut] + b"\n" + data[cut:],
            data[:bit] + bytes([data[bit] ^ 1 << rng.integers(8)]) + data[bit + 1 :],
        ]
        tar.write_bytes(forms[seed % len(forms)])
        os.utime(tar, (seed, seed))
        assert errors_in_reading(lambda: MediaDataset(path), tar)


def test_damage_to_parquet_before_indexing(tmp_path):
    """With page checksums, which the footer's names lack."""
    file = write_parquet_samples(tmp_path / "a.parquet", SAMPLES, write_page_checksum=True)
    data, path = file.read_bytes(), write_yaml(tmp_path, parquet="a.parquet")
    pages = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    found = 0
    for seed in range(60):
        file.write_bytes(
            damaged(data[:pages], np.random.default_rng(seed), 8) + data[pages:] * (seed % 6 > 0)
        )
        os.utime(file, (seed, seed))
        found += bool(errors_in_reading(lambda: MediaDataset(path), file))
    assert found > 40


@pytest.mark.parametrize(
    "pattern", ["a.img.lineidx.8b", "a.caption.lineidx.8b", "a.img.tsv", "cache/*/*/grouped"]
)
def test_a_file_cut_short_under_a_run_is_a_run_error_and_no_signal(tmp_path, monkeypatch, pattern):
    monkeypatch.setenv("METALOOM_CACHE", str(tmp_path / "cache"))
    dataset = MediaDataset(write_shard(tmp_path))
    assert len(pairs(dataset)) == 8
    (victim,) = tmp_path.glob(pattern)
    os.truncate(victim, 0)
    with pytest.raises(RunError, match=f"{victim.name} has changed or was cut short") as caught:
        read_levels(dataset, 7)
    assert not isinstance(caught.value, BadSampleError) and dataset.key(7)


@pytest.mark.parametrize("order", "CF")
def test_an_array_file_reads_as_numpy_does_until_it_is_cut(tmp_path, order):
    array = np.arange(24, dtype=">f4").reshape(4, 2, 3).copy(order)
    np.save(tmp_path / "a.npy", array)
    file = ArrayFile.of_npy(tmp_path / "a.npy")
    assert all(
        np.array_equal(file[rows], array[rows]) for rows in (0, -1, slice(1, 3), slice(3, 1), slice(None))
    )
    os.truncate(file.file.path, 130)
    with pytest.raises(RunError, match="cut short"):
        file[3]
