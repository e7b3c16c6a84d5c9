"""The disk that a run takes."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import nn

from metaloom.engine.checkpoint.format import model_tensors, unchanging
from metaloom.engine.optim.step import OptimizerStep
from metaloom.tools.check.gauges import GB


class StateSizes(NamedTuple):
    changing: float
    """The GB that every checkpoint holds anew."""
    frozen: float
    """Those that a job's checkpoints share."""
    export: float


def state_gb(model: nn.Module, step: OptimizerStep) -> StateSizes:
    weights = model_tensors(model)
    tensors = weights | step.optimizer.tensors() | step.averages.tensors()
    frozen = sum(tensors[name].nbytes for name in unchanging(tensors, model))
    whole, export = (sum(value.nbytes for value in each.values()) for each in (tensors, weights))
    return StateSizes((whole - frozen) / GB, frozen / GB, export / GB)


def folder_gb(folder: Path) -> float:
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({status.st_ino: status.st_size for status in files}.values()) / GB


def room_problems(needs: Mapping[Path, float]) -> Iterator[str]:
    """`needs` has the GB that will be added to some folders, which may share a disk and need not exist."""
    places: dict[int, list[Path]] = {}
    totals: Counter[int] = Counter()
    for folder, gb in needs.items():
        disk = _nearest(folder).stat().st_dev
        places.setdefault(disk, []).append(folder)
        totals[disk] += round(gb * GB)
    for disk, folders in places.items():
        if totals[disk] > (free := shutil.disk_usage(_nearest(folders[0])).free):
            yield (
                f"The run adds {totals[disk] / GB:,.2f} GB to {' and '.join(map(str, folders))}, where "
                f"{free / GB:,.2f} are free. Make room, lower `keep`, or move `output` or `cache_dir`."
            )


def _nearest(folder: Path) -> Path:
    return next(filter(os.path.exists, [folder, *folder.absolute().parents]))
