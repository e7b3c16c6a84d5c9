"""Moves a batch between processes in one block of shared memory.

torch would give every tensor a block, a file descriptor and a handshake of its own, and a step of many
micro-batches would run out of descriptors.
"""

import io
import math
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metaloom.datasets.errors import RunError

_ALIGNMENT = 64

_Place = tuple[int, torch.dtype, tuple[int, ...]]


class Parcel(NamedTuple):
    outline: bytes
    """The pickled value, with places in `memory` instead of tensors."""
    memory: Tensor

    @classmethod
    def of(cls, value: object) -> "Parcel":
        outline = io.BytesIO()
        packer = _Packer(outline)
        packer.dump(value)
        try:
            storage = torch.UntypedStorage._new_shared(packer.size)
        except RuntimeError as error:
            raise RunError(
                f"A loader worker found no shared memory for a batch: {error}. Enlarge /dev/shm (in Docker, "
                "with --shm-size), or lower `workers`."
            ) from None
        memory = torch.empty(0, dtype=torch.uint8).set_(storage)
        for place, tensor in packer.tensors:
            _view(memory, *place).copy_(tensor)
        return cls(outline.getvalue(), memory)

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
    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel.outline))
        self._memory = parcel.memory

    def persistent_load(self, place: _Place) -> Tensor:
        return _view(self._memory, *place)


def _view(memory: Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    # Slices of `memory` would share one version counter, and autograd would refuse all if one were changed.
    flat = torch.empty(0, dtype=dtype)
    return flat.set_(memory.untyped_storage(), start // dtype.itemsize, [math.prod(shape)], [1]).view(shape)
