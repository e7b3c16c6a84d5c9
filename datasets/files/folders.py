"""Lists the files below a folder as its owner sees them."""

import os
from collections.abc import Iterator
from pathlib import Path

from metaloom.datasets.media.readers import in_number_order
from metaloom.errors import InputError


def by_folder(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder's visible files. Links are followed, except back up to a folder that contains them."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        relative = here.relative_to(root)
        if here.is_symlink() and any((root / above).samefile(here) for above in relative.parents):
            subfolders.clear()
            continue
        subfolders[:] = in_number_order(name for name in subfolders if name[0] != "." and name != "__MACOSX")
        prefix = f"{relative.as_posix()}/" if relative.parts else ""
        yield prefix, in_number_order(name for name in files if not name.startswith("."))


def files_below(root: Path) -> list[Path]:
    return sorted(root / prefix / name for prefix, names in by_folder(root) for name in names)
