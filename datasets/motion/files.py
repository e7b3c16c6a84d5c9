"""Files of skeleton clips: CoachMe's pickled lists of dicts, and single .npy arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from metaloom.datasets.array_files import open_array
from metaloom.datasets.files.pickles import refused_name, unpickle
from metaloom.datasets.files.text import missing_file
from metaloom.errors import BadSampleError, InputError

JOINTS = 22

Record = Mapping[str, Any]
Experts = Mapping[str, np.ndarray]
"""One clip [T, 22, 3] for each motion type."""


def read_records(path: Path) -> list[Record]:
    """Each has a `video_name`. A .npy file is one clip, named after the file."""
    if not path.is_file():
        raise InputError(missing_file(path))
    if path.suffix.lower() == ".npy":
        return [{"video_name": path.stem, "coordinates": open_array(path)}]
    records = _read_pickle(path)
    if not isinstance(records, list | tuple) or not records:
        raise InputError(f"{path} holds no list of clips. Pickle a list with one dict for each.")
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping) or not isinstance(record.get("video_name"), str | int):
            raise InputError(f"{path}, clip {number}: it has no name. Make it a dict with a `video_name`.")
    return list(records)


def _read_pickle(path: Path) -> Any:
    try:
        return unpickle(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except Exception as error:  # A damaged file fails with almost any type of error.
        if refused := refused_name(error):
            raise InputError(
                f"{path} holds a pickled {refused}, and loading that could run code. Write the file with "
                "pickle.dump, from lists, dicts, strings, numbers, tensors and arrays of numbers."
            ) from None
        raise InputError(
            f"{path} is damaged, or is not a pickle. Give a pickled list of clips, or one clip as .npy."
        ) from None


def frames_of(record: Record) -> np.ndarray:
    """Its coordinates as float32 [T, 22, 3]."""
    if (values := record.get("coordinates")) is None:
        raise BadSampleError("it has no `coordinates`. Add them.")
    try:
        with np.errstate(over="ignore"):
            is_tensor = isinstance(values, torch.Tensor)
            frames = np.asarray(values.detach().float().cpu() if is_tensor else values, dtype=np.float32)
    except (ValueError, TypeError, RuntimeError):
        raise BadSampleError("its coordinates are not numbers in rows. Give an array or a tensor.") from None
    if frames.shape[1:] not in ((JOINTS * 3,), (JOINTS, 3)) or not len(frames):
        raise BadSampleError(
            f"its coordinates have the shape {list(frames.shape)}. Give [T, 66] or [T, 22, 3], T above 0."
        )
    frames = frames.reshape(-1, JOINTS, 3)
    if len(broken := np.flatnonzero(~np.isfinite(frames).all((1, 2)))):
        raise BadSampleError(f"frame {broken[0]} is not finite. Fill in the joints that are missing.")
    return frames


def read_experts(path: Path) -> dict[str, np.ndarray]:
    """An expert's motion type is its `motion_type`, or else its `video_name`."""
    experts = {}
    for record in read_records(path):
        kind = str(record.get("motion_type") or record["video_name"])
        if kind in experts:
            raise InputError(f"{path} has two experts for '{kind}'. Keep one for each motion type.")
        try:
            experts[kind] = frames_of(record)
        except BadSampleError as error:
            raise InputError(f"{path}, expert '{kind}': {error}") from None
    return experts
