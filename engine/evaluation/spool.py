"""Keeps what an evaluation computes once and reads again, such as video tokens, without filling memory."""

import os
import tempfile
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from metaloom.errors import RunError

_IN_MEMORY = 64 << 20


class Spool:
    """Batches with the numbers of their examples, in memory while they are small, then in a nameless file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._batches: list[tuple[Tensor, int, torch.Size, torch.dtype]] = []

    def append(self, numbers: Tensor, batch: Tensor) -> None:
        try:
            self._batches.append((numbers, self._file.seek(0, os.SEEK_END), batch.shape, batch.dtype))
            self._file.write(_bytes_of(batch.cpu().contiguous()))
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Evaluation cannot write its working file in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room, or lower `limit`."
            ) from None

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for numbers, start, shape, dtype in self._batches:
            batch = torch.empty(shape, dtype=dtype)
            self._file.seek(start)
            self._file.readinto(_bytes_of(batch))
            yield numbers, batch


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
