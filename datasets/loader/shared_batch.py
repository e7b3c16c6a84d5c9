"""Moves a batch between processes in one block of shared memory.

torch would give every tensor a block, a file descriptor and a handshake of its own, and a step of many
micro-batches would run out of descriptors.
"""

import io
import math
import os
import pickle
import sys
import tempfile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metaloom.errors import RunError
from metaloom.torch_internals import shared_storage

_ALIGNMENT = 64

_Place = tuple[int, torch.dtype, tuple[int, ...]]


class SharedBatch(NamedTuple):
    outline: bytes
    """The pickled value, with places in `memory` instead of tensors."""
    memory: Tensor

    @classmethod
    def of(cls, value: object) -> "SharedBatch":
        outline = io.BytesIO()
        packer = _Packer(outline)
        packer.dump(value)
        try:
            storage = _shared_block(packer.tensors, packer.size)
        except OSError as error:
            raise RunError(
                f"A loader worker found no memory for a batch: {error.strerror}. "
                "Lower `workers` or `micro_batch`, or raise the limit."
            ) from None
        return cls(outline.getvalue(), torch.empty(0, dtype=torch.uint8).set_(storage))

    def open(self) -> Any:
        return _Unpacker(self).load()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[tuple[_Place, Tensor]] = []
        self.size = _ALIGNMENT  # A block cannot be empty.

    def persistent_id(self, value: Any) -> _Place | None:
        if type(value) is not Tensor or value.layout != torch.strided:
            return None
        place = self.size, value.dtype, tuple(value.shape)
        self.tensors.append((place, value))
        self.size += value.nbytes + -value.nbytes % _ALIGNMENT
        return place


class _Unpacker(pickle.Unpickler):
    def __init__(self, shared: SharedBatch) -> None:
        super().__init__(io.BytesIO(shared.outline))
        self._memory = shared.memory

    def persistent_load(self, place: _Place) -> Tensor:
        return _view(self._memory, *place)


def _shared_block(tensors: list[tuple[_Place, Tensor]], size: int) -> torch.UntypedStorage:
    """Written as a file: torch's own block is zeroed, faulted in page by page, and bound by /dev/shm."""
    has_memfd = sys.platform == "linux"
    with os.fdopen(os.memfd_create("batch"), "r+b") if has_memfd else tempfile.TemporaryFile() as file:
        file.truncate(size)
        for (start, _, _), tensor in tensors:
            file.seek(start)
            file.write(_bytes_of(tensor))
        file.flush()
        return shared_storage(file.fileno(), size)


def _bytes_of(tensor: Tensor) -> memoryview:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # One element counts as contiguous with any stride, which a view of another type refuses.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def _view(memory: Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    # Slices of `memory` would share one version counter, and autograd would refuse all if one were changed.
    flat = torch.empty(0, dtype=dtype)
    return flat.set_(memory.untyped_storage(), start // dtype.itemsize, [math.prod(shape)], [1]).view(shape)
