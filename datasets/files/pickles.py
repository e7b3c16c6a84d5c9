"""Reads pickles through an allow-list, without importing or calling anything that they name."""

import io
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from metaloom.torch_internals import rebuild_tensor

# torch.save's format before zip files began with this number, pickled.
_OLD_FORMAT = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class _ElementType:
    """Takes the place of a NumPy dtype, whose own state could declare that raw bytes are Python objects."""

    def __init__(self, code: str) -> None:
        self._code = code
        self._byte_order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._byte_order = state[1]

    def plain(self) -> np.dtype[Any]:
        dtype = np.dtype(self._code)
        if dtype.kind not in "biufU":
            raise pickle.UnpicklingError(f"GLOBAL numpy.{dtype.type.__name__} is not allowed")
        return dtype.newbyteorder(self._byte_order)


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, elements, is_fortran, data = state
        super().__setstate__((version, shape, _ElementType.plain(elements), is_fortran, data))


_NUMPY = {
    "multiarray._reconstruct": lambda *_: _Array(0),
    "multiarray.scalar": lambda elements, data: np.frombuffer(data, _ElementType.plain(elements)).item(),
    "numeric._frombuffer": lambda data, elements, shape, order: np.frombuffer(
        data, _ElementType.plain(elements)
    ).reshape(shape, order=order),
}

# Functions are wrapped, because a pickle can set attributes on whatever it is handed.
_ALLOWED = {
    "__builtin__.set": set,
    "builtins.set": set,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": lambda code, *_: _ElementType(code),
    "numpy.ndarray": None,  # Only ever an argument of `_reconstruct`.
    **{f"numpy.{core}.{name}": call for core in ("core", "_core") for name, call in _NUMPY.items()},
    "torch.device": torch.device,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": lambda *parts: rebuild_tensor(*parts),
    # torch's own version of this unpickles the content with no restriction.
    "torch.storage._load_from_bytes": lambda content: torch.load(
        io.BytesIO(content), map_location="cpu", weights_only=True
    ),
}


def unpickle(
    path: Path, stand_ins: Mapping[str, type] = MappingProxyType({}), trusted: Collection[str] = ()
) -> Any:
    """Plain values, arrays and tensors from a file of `pickle.dump` or `torch.save`.

    `stand_ins` are inert classes for other dotted names, and `trusted` names are imported as they are. Any
    name beyond those is an error that `refused_name` recognises. A damaged file fails with almost any
    type of error.
    """
    allowed = {**_ALLOWED, **stand_ins}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" in trusted:
                return super().find_class(module, name)
            if f"{module}.{name}" not in allowed:
                raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
            return allowed[f"{module}.{name}"]

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        start = file.read(len(_OLD_FORMAT))
        file.seek(0)
        if start.startswith(b"PK"):
            with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
                return torch.load(file, map_location="cpu", weights_only=True)
        if start == _OLD_FORMAT:
            with suppress(pickle.UnpicklingError):
                return torch.load(file, map_location="cpu", weights_only=True)
            file.seek(0)
            # `weights_only` refuses all modules in this format. From memory, so it is never tried as a tar.
            restricted = SimpleNamespace(
                __name__=__name__,
                Unpickler=Unpickler,
                load=lambda file, **options: Unpickler(file, **options).load(),
            )
            return torch.load(io.BytesIO(file.read()), "cpu", pickle_module=restricted, weights_only=False)
        return Unpickler(file).load()


def refused_name(error: Exception) -> str | None:
    """The class or function that `unpickle`, or torch with `weights_only`, would not load."""
    refused = re.search(r"GLOBAL (\S+)", str(error))
    return refused[1] if refused and isinstance(error, pickle.UnpicklingError) else None
