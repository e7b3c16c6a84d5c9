"""Reads DALL-E's encoder.pkl, a whole pickled module, without importing or calling anything that it names.

Each class that the file may name is replaced by an inert record, and the tensors are collected from those.
"""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from metaloom.datasets.files.pickles import unpickle
from metaloom.errors import InputError
from metaloom.models.pretrained.weights import read_tensors, unreadable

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


class _Record:
    """Takes the place of a pickled module, and only holds its attributes."""

    dump_patches = False  # torch's old format asks this of every module's class.
    _parameters: dict[str, Tensor | None]
    _modules: dict[str, "_Record"]

    def tensors(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        yield from ((prefix + name, t.detach()) for name, t in self._parameters.items() if t is not None)
        for name, child in self._modules.items():
            yield from child.tensors(f"{prefix}{name}.")


def read_dvae(path: Path) -> dict[str, Tensor]:
    """The tensors of a pickled dVAE, or of its saved state dict, under their published names."""
    if path.suffix == ".safetensors":
        return read_tensors(path)
    try:
        content = unpickle(path, dict.fromkeys(_MODULE_CLASSES, _Record))
        tensors = dict(content.tensors()) if isinstance(content, _Record) else None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except Exception as error:  # A damaged file fails with almost any type of error.
        raise unreadable(path, error) from error
    return read_tensors(path) if tensors is None else tensors
