"""Reads DALL-E's encoder.pkl, a whole pickled module, without importing or calling anything that it names.

Each class that the file may name is replaced by an inert record, and the tensors are collected from those.
"""

import io
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from metaloom.datasets.errors import InputError
from metaloom.models.weights import read_tensors, unreadable

_MODULE_CLASSES = (
    "dall_e.encoder.Encoder",
    "dall_e.encoder.EncoderBlock",
    "dall_e.decoder.Decoder",  # The file beside it, read only to say that it is the wrong one.
    "dall_e.decoder.DecoderBlock",
    "dall_e.utils.Conv2d",
    "torch.nn.modules.activation.ReLU",
    "torch.nn.modules.container.Sequential",
    "torch.nn.modules.linear.Identity",
    "torch.nn.modules.pooling.MaxPool2d",
    "torch.nn.modules.upsampling.Upsample",
)

# torch.save's format before zip files began with this number, pickled.
_OLD_FORMAT = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class _Record:
    """Takes the place of a pickled module, and only holds its attributes."""

    dump_patches = False  # torch's old format asks this of every module's class.
    _parameters: dict[str, Tensor | None]
    _modules: dict[str, "_Record"]

    def tensors(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        yield from ((prefix + name, t.detach()) for name, t in self._parameters.items() if t is not None)
        for name, child in self._modules.items():
            yield from child.tensors(f"{prefix}{name}.")


def _load_storage(content: bytes) -> Any:
    """torch's own version of this unpickles `content` with no restriction."""
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


class _AllowListUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            **dict.fromkeys(_MODULE_CLASSES, _Record),
            "__builtin__.set": set,
            "builtins.set": set,
            "_codecs.encode": lambda text, _: text.encode("latin1"),
            "collections.OrderedDict": OrderedDict,
            "torch.device": torch.device,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_tensor_v2": lambda *parts: torch._utils._rebuild_tensor_v2(*parts),
            "torch.storage._load_from_bytes": lambda content: _load_storage(content),
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
        return allowed[f"{module}.{name}"]


def read_dvae(path: Path) -> dict[str, Tensor]:
    """The tensors of a pickled dVAE, or of its saved state dict, under their published names."""
    try:
        with warnings.catch_warnings(action="ignore"):
            content = _unpickle(path)
        tensors = dict(content.tensors()) if isinstance(content, _Record) else None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except Exception as error:  # A damaged file fails with almost any type of error.
        raise unreadable(path, error) from error
    return read_tensors(path) if tensors is None else tensors


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(len(_OLD_FORMAT))
        file.seek(0)
        if start.startswith(b"PK"):
            with torch.serialization.safe_globals([(_Record, name) for name in _MODULE_CLASSES]):
                return torch.load(file, map_location="cpu", weights_only=True)
        if start == _OLD_FORMAT:
            # `weights_only` refuses all modules in this format. From memory, so it is never tried as a tar.
            restricted = SimpleNamespace(
                __name__=__name__,
                Unpickler=_AllowListUnpickler,
                load=lambda file, **options: _AllowListUnpickler(file, **options).load(),
            )
            return torch.load(io.BytesIO(file.read()), "cpu", pickle_module=restricted, weights_only=False)
        return None if path.suffix == ".safetensors" else _AllowListUnpickler(file).load()
