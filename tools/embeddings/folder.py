"""The folder that `metaloom embed` writes: parts while it works, and then files that other tools read."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import nn

from metaloom.datasets.files import atomic
from metaloom.datasets.files.arrays import open_array
from metaloom.datasets.storage.samples.similarities import write_similarities
from metaloom.engine.checkpoint.names import stored_names
from metaloom.engine.checkpoint.train_state import flattened
from metaloom.errors import InputError, RunError
from metaloom.models.tasks.pretrain.embedding import Embeddings
from metaloom.tools.data.dataset_writer import name_from, write_yaml

FORMAT_VERSION = 1
DESCRIPTION, UNREADABLE, SIMILARITY, SCORED = (
    "embeddings.json",
    "unreadable.jsonl",
    "similarity.npy",
    "scored.yaml",
)
_SCHEMAS = {
    "media": pa.schema({"key": pa.string(), "start": pa.float64(), "end": pa.float64()}),
    "text": pa.schema(
        {"key": pa.string(), "caption": pa.string(), "media_row": pa.int64(), "similarity": pa.float32()}
    ),
}
_NOT_THE_JOB = ("model", "dataset", "counts", "format_version")
"""The first two may move."""
_SMALL_ARRAYS = ("owners", "pairs", "similarity")

_Part = tuple[dict[str, Any], dict[str, Any]]
"""Its rows, and some of its arrays."""


class EmbeddingFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._parts = path, path / ".parts"

    def description(self) -> dict[str, Any]:
        if not self.is_finished:
            state = "is not finished. Run the same" if self._parts.is_dir() else "holds no embeddings. Run"
            raise InputError(f"{self.path} {state} `metaloom embed`.")
        return _read(self.path / DESCRIPTION)

    @property
    def is_finished(self) -> bool:
        return (self.path / DESCRIPTION).is_file()

    def begin(self, job: dict[str, Any]) -> bool:
        """Refuses a folder that holds other work. True if the data has changed: its parts must judge."""
        if self.is_finished:
            self._tidy()
        found = next(filter(Path.is_file, [self.path / DESCRIPTION, self._parts / DESCRIPTION]), None)
        has_parts = any(self._parts.glob("*.npz"))
        if found and (self.is_finished or has_parts):
            earlier, now = dict(flattened(_read(found))), dict(flattened(job))
            is_other_data = has_parts and earlier.pop("samples", None) != now.pop("samples")
            changed = [
                "other media or captions"
                if key == "samples"
                else f"{key} {earlier.get(key)!r}, not {now.get(key)!r}"
                for key in earlier | now
                if not key.startswith(_NOT_THE_JOB) and earlier.get(key) != now.get(key)
            ]
            if changed:
                raise InputError(
                    f"--out: {self.path} holds embeddings with {'; '.join(changed)}. "
                    "Choose another folder, or remove it."
                )
            return is_other_data
        if self.path.is_file() or any(each != self._parts for each in self.path.glob("*")):
            raise InputError(f"--out: {self.path} is not empty. Choose a new or empty folder.")
        with atomic.writing(self.path):
            self._parts.mkdir(parents=True, exist_ok=True)
        _write(self._parts / DESCRIPTION, job)
        return False

    def reopen(self, job: dict[str, Any], stale: Sequence[int]) -> None:
        """Leaves the folder as a kill would have, had it come before those parts were made."""
        if self.is_finished:
            starts = dict.fromkeys(_SCHEMAS, 0)
            for path in sorted(self._parts.glob("*.npz")):
                rows, arrays = _load(path)
                for kind, count in (("media", len(rows["keys"])), ("text", len(rows["captions"]))):
                    arrays[kind] = self.vectors(kind)[starts[kind] : starts[kind] + count]
                    starts[kind] += count
                _save(path, rows, arrays)
            (self.path / DESCRIPTION).unlink()
        for number in stale:
            self._part(number).unlink()
        _write(self._parts / DESCRIPTION, job)

    def has_part(self, number: int) -> bool:
        return self._part(number).is_file()

    def part_record(self, number: int) -> tuple[list[str], str]:
        """The key of each clip that it left out, and the digest of its other samples."""
        rows, _ = _load(self._part(number), ())
        return [key for key, _ in rows["unreadable"]], rows["digest"]

    def write_part(self, number: int, found: Embeddings, digest: str) -> None:
        rows = {"digest": digest} | {
            name: getattr(found, name) for name in ("keys", "spans", "captions", "unreadable", "captions_cut")
        }
        arrays = {name: getattr(found, name) for name in (*_SCHEMAS, *_SMALL_ARRAYS)}
        _save(self._part(number), rows, arrays)

    def finish(self, job: dict[str, Any], parts: int, dataset: Path) -> dict[str, Any]:
        """Joins the parts, one at a time. The description comes last, and marks the folder as whole."""
        counts = dict.fromkeys(("media", "captions", "unreadable", "captions_cut"), 0)
        for rows, _ in self._each_part(parts):
            found = len(rows["keys"]), len(rows["captions"]), len(rows["unreadable"]), rows["captions_cut"]
            counts = {name: counts[name] + more for name, more in zip(counts, found, strict=True)}
        if not counts["media"]:
            [(key, reason), *_] = next(self._each_part(parts))[0]["unreadable"]
            atomic.discard(self._parts)
            raise RunError(f"None of the media in {dataset} can be read, such as {key}: {reason}")
        with atomic.writing(self.path):
            for kind, count in (("media", counts["media"]), ("text", counts["captions"])):
                self._join_vectors(kind, (count, job["width"]), parts)
                self._join_rows(kind, parts)
            with atomic.open_atomic(self.path / UNREADABLE) as file:
                for key, reason in (
                    each for rows, _ in self._each_part(parts) for each in rows["unreadable"]
                ):
                    file.write(json.dumps({"key": key, "reason": reason}).encode() + b"\n")
            if counts["captions"]:
                with atomic.drafting(self.path / SIMILARITY) as draft:
                    chunks = ((arrays["pairs"], arrays["similarity"]) for _, arrays in self._each_part(parts))
                    write_similarities(draft, counts["captions"], chunks)
                scored = self.path / SCORED
                write_yaml(scored, {"concat": [name_from(scored, dataset)], "similarity": SIMILARITY})
        _write(self.path / DESCRIPTION, job | {"counts": counts})
        self._tidy()
        return counts

    def vectors(self, kind: str) -> np.ndarray:
        return open_array(self.path / f"{kind}.npy")

    def rows(self, kind: str, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """Reads only the row groups that hold them."""
        path = self.path / f"{kind}.parquet"
        try:
            with pq.ParquetFile(path) as file:
                starts = np.cumsum(
                    [0, *(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))]
                )
                if starts[-1] != len(self.vectors(kind)):
                    raise ValueError(f"it has {starts[-1]:,} rows, unlike {kind}.npy")
                wanted, found = np.unique(numbers), dict[int, dict[str, Any]]()
                groups = starts.searchsorted(wanted, "right") - 1
                for group in np.unique(groups).tolist():
                    own = wanted[groups == group]
                    rows = file.read_row_group(group).take(own - starts[group]).to_pylist()
                    found |= zip(own.tolist(), rows, strict=True)
                return [found[number] for number in numbers]
        except (OSError, ValueError, pa.ArrowException) as error:
            raise InputError(f"{path} cannot be used ({error}). Copy it again, or embed anew.") from None

    def _tidy(self) -> None:
        """Where media was left out the parts stay, without their vectors, so that it can be added later."""
        for left_over in self.path.glob(".*.partial"):
            atomic.discard(left_over)
        if not self.description()["counts"]["unreadable"]:
            atomic.remove_folder(self._parts)
        for path in self._parts.glob("*.npz"):
            _save(path, *_load(path, _SMALL_ARRAYS))

    def _part(self, number: int) -> Path:
        return self._parts / f"{number:06}.npz"

    def _each_part(self, parts: int, names: Sequence[str] = _SMALL_ARRAYS) -> Iterator[_Part]:
        return (_load(self._part(number), names) for number in range(parts))

    def _join_vectors(self, kind: str, shape: tuple[int, int], parts: int) -> None:
        with atomic.open_atomic(self.path / f"{kind}.npy") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            for _, arrays in self._each_part(parts, [kind]):
                file.write(arrays[kind].astype("<f4").tobytes())

    def _join_rows(self, kind: str, parts: int) -> None:
        schema, first = _SCHEMAS[kind], 0
        with (
            atomic.open_atomic(self.path / f"{kind}.parquet") as file,
            pq.ParquetWriter(file, schema) as writer,
        ):
            for rows, arrays in self._each_part(parts):
                keys = [key.encode(errors="backslashreplace").decode() for key in rows["keys"]]
                if kind == "media":
                    columns = [keys, *([span[end] for span in rows["spans"]] for end in (0, 1))]
                else:
                    owners = arrays["owners"]
                    columns = [
                        [keys[row] for row in owners],
                        rows["captions"],
                        owners + first,
                        arrays["similarity"],
                    ]
                if columns[0]:
                    writer.write_table(pa.table(columns, schema=schema))
                first += len(keys)


def weights_digest(model: nn.Module) -> str:
    """Of a thousand values from each tensor, which tells checkpoints apart wherever they are kept."""
    digest, stored = hashlib.sha256(), stored_names(model)
    tensors = {stored(name): value for name, value in model.state_dict().items()}
    for name in sorted(tensors):
        values = tensors[name].flatten()
        digest.update(values[:: len(values) // 1000 + 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _save(path: Path, rows: dict[str, Any], arrays: dict[str, Any]) -> None:
    with atomic.writing(path), atomic.open_atomic(path) as file:
        np.savez(file, rows=np.frombuffer(json.dumps(rows).encode(), np.uint8), **arrays)


def _load(path: Path, names: Sequence[str] = _SMALL_ARRAYS) -> _Part:
    with np.load(path) as arrays:
        return json.loads(arrays["rows"].tobytes()), {name: arrays[name] for name in names}


def _write(path: Path, values: dict[str, Any]) -> None:
    atomic.replace_text(path, json.dumps({"format_version": FORMAT_VERSION, **values}, indent=1) + "\n")


def _read(path: Path) -> dict[str, Any]:
    try:
        values = dict(json.loads(path.read_bytes()))
        if values["format_version"] <= FORMAT_VERSION and {"model", "weights", "settings"} <= values.keys():
            return values
    except (ValueError, LookupError, TypeError):
        pass
    raise InputError(f"{path} is damaged, or is from a later metaloom. Copy it again, or upgrade.")
