"""Reads a dataset yaml: which files make up the dataset."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from metaloom.datasets.captions.records import CaptionOptions
from metaloom.datasets.files.text import TextFile, missing_file, read_text
from metaloom.datasets.files.yaml import read_yaml
from metaloom.datasets.storage.registry import STORAGES
from metaloom.errors import InputError, did_you_mean

DATASET_FORMAT = 1

_SIDECARS = ("label", "hw", "labelmap", "caption_coco_format")
DATASET_KEYS = {
    "format": "The version of this file's format.",
    "composite": "Whether `img` and `caption` name several shards, in a list or a list file.",
    **dict.fromkeys(STORAGES, "The files of this format that hold the media."),
    "img": "The TSV of images, frames or paths. Like all paths here, relative to this file.",
    "caption": "A caption TSV with the same rows, or any caption file to join by key.",
    "linelist": "A file of the rows to use.",
    "caption_linelist": "A file of the (row, caption) pairs to use, each after its shard in a composite.",
    "split": "Which split of a caption file to use.",
    "key_column": "The caption table's column of keys, where its header does not tell.",
    "caption_column": "The caption table's column of captions, where its header does not tell.",
    "encoding": "The caption file's encoding, such as cp1250. Unicode and Windows-1252 need none.",
    **dict.fromkeys(
        _SIDECARS, "A file of other tools. Lint checks that it exists; training does not read it."
    ),
}
_LIST_FILE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class DatasetYaml:
    path: Path
    composite: bool
    storage: str
    """The key of STORAGES that names the media's files."""
    files: list[Path]
    caption: list[Path]
    linelist: Path | None
    caption_linelist: Path | None
    split: str | None
    options: CaptionOptions
    errors: list[str]
    """Files that do not exist are reported here and left out above, so that the rest can still be checked."""
    warnings: list[str]

    @cached_property
    def folder(self) -> Path:
        return self.path.parent.resolve()


def read_dataset_yaml(path: Path) -> DatasetYaml:
    reader = _Reader(path)
    composite = reader.composite()
    storage = reader.storage()
    files, caption = reader.shards(storage, composite), reader.shards("caption", composite)
    linelist, caption_linelist = reader.file("linelist"), reader.file("caption_linelist")
    reader.check_sidecars()
    return DatasetYaml(
        path=path,
        composite=composite or len(files) > 1,
        storage=storage,
        files=files,
        caption=caption,
        linelist=linelist,
        caption_linelist=caption_linelist,
        split=reader.text("split"),
        options=CaptionOptions(*map(reader.text, CaptionOptions._fields)),
        errors=reader.errors,
        warnings=reader.warnings,
    )


class _Reader:
    def __init__(self, path: Path) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._path = path
        self._values: dict[str, Any] = {}
        self._lines: dict[str, int] = {}
        if path.suffix.lower() == ".tsv":
            raise InputError(f"{path} is a TSV, not a dataset yaml. Write one with `metaloom data yaml`.")
        document = read_yaml(path)
        if not isinstance(document.data, dict):
            raise InputError(f"{path} is not a dataset yaml, which has lines such as 'img: train.img.tsv'.")
        for written, value in document.data.items():
            self._add(written, value, document.lines[written,])
        if self.text("format") not in (None, str(DATASET_FORMAT)):
            raise InputError(
                f"{self._place('format')}: only format {DATASET_FORMAT} is known. Upgrade metaloom."
            )

    def storage(self) -> str:
        named = [key for key in STORAGES if self._values.get(key)]
        if not named:
            self.errors.insert(0, f"{self._path} names no media. Add 'img: NAME.img.tsv'.")
        elif len(named) > 1:
            self.errors.append(f"{self._place(named[1])}: '{named[0]}' names the media already. Keep one.")
        return named[0] if named else "img"

    def composite(self) -> bool:
        word = str(self._values.get("composite") or False).lower()
        if word not in ("true", "yes", "on", "1", "false", "no", "off"):
            self.errors.append(f"{self._place('composite')} should be true or false.")
        return word in ("true", "yes", "on", "1")

    def text(self, key: str) -> str | None:
        value = self._values.get(key)
        if isinstance(value, dict | list):
            self.errors.append(f"{self._place(key)} should be a single name.")
            return None
        return None if value is None else str(value)

    def file(self, key: str) -> Path | None:
        name = self.text(key)
        return self._existing(self._path.parent, name, self._place(key)) if name else None

    def shards(self, key: str, composite: bool) -> list[Path]:
        """Every file under `key`, or none if any is missing: the rest would be numbered wrongly."""
        value = self._values.get(key)
        if isinstance(value, list):
            found = [self._existing(self._path.parent, str(name), self._place(key)) for name in value]
        else:
            path = self.file(key)
            found = self._listed_in(path) if path and composite and _is_list_file(path) else [path]
        return [path for path in found if path] if all(found) else []

    def check_sidecars(self) -> None:
        for key in _SIDECARS:
            value = self._values.get(key)
            for name in filter(None, value if isinstance(value, list) else [value]):
                if not _is_file(path := _resolve(self._path.parent, str(name))):
                    self.warnings.append(
                        f"{self._place(key)}: {missing_file(path)} Training does not need it."
                    )

    def _add(self, written: str, value: Any, line: int) -> None:
        key = written.strip().lower().replace("-", "_")
        if key in self._values:
            self.errors.append(f"{self._path}, line {line}: '{key}' is set twice. Keep one.")
        elif key not in DATASET_KEYS and key not in STORAGES:
            # Other tools keep their own keys here, but a misspelling of ours would silently change the data.
            hint = did_you_mean(key, DATASET_KEYS)
            is_slip = any(_one_slip_apart(key, known) for known in DATASET_KEYS if known not in _SIDECARS)
            problem = f"{self._path}, line {line}: unknown key '{written}'"
            (self.errors if is_slip else self.warnings).append(
                f"{problem}.{hint}" if is_slip else f"{problem} is ignored.{hint}"
            )
        self._values[key], self._lines[key] = value, line

    def _listed_in(self, list_file: Path) -> list[Path | None]:
        found = []
        for number, line in enumerate(read_text(list_file, _LIST_FILE_BYTES).split("\n"), 1):
            if name := line.strip():
                folders = (self._path.parent, list_file.parent)
                folder = next((f for f in folders if _is_file(_resolve(f, name))), folders[0])
                found.append(self._existing(folder, name, f"{list_file}, line {number}"))
        if not found:
            self.errors.append(f"{list_file} lists no shards. Write one path per line.")
        return found

    def _existing(self, folder: Path, name: str, place: str) -> Path | None:
        path = _resolve(folder, name)
        if _is_file(path):
            return path.absolute()
        self.errors.append(f"{place}: {missing_file(path)}")
        return None

    def _place(self, key: str) -> str:
        return f"{self._path}, line {self._lines[key]}, {key}"


def _resolve(folder: Path, name: str) -> Path:
    name = name.strip().replace("\\", "/")
    return Path.home() / name[2:] if name.startswith("~/") else folder / name


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False


def _is_list_file(path: Path) -> bool:
    """Whether a composite's file lists the shards, and is not itself the only one."""
    try:
        first_line = TextFile(path, warn=lambda _: None).head.strip().partition("\n")[0].strip()
    except InputError:
        return False
    return "\t" not in first_line and (
        not first_line or first_line.lower().endswith((".tsv", ".json", ".csv"))
    )


def _one_slip_apart(word: str, known: str) -> bool:
    """One letter added, dropped, changed or swapped with its neighbour."""

    def without_one(text: str) -> set[str]:
        return {text, *(text[:place] + text[place + 1 :] for place in range(len(text)))}

    return len(word) <= len(known) + 1 and bool(without_one(word) & without_one(known))
