"""Between sRGB in [0, 1] and CIELAB under D65, for tensors of [N, 3, H, W]."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
# Relative to sRGB's own white, so that a grey has no chroma at all.
_TO_XYZ = _XYZ / _XYZ.sum(1, keepdims=True)
_FROM_XYZ = np.linalg.inv(_TO_XYZ)
_KNEE = 6 / 29


def rgb_to_lab(rgb: Tensor) -> Tensor:
    linear = torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = mix_channels(linear, _TO_XYZ.tolist())
    x, y, z = torch.where(xyz > _KNEE**3, xyz ** (1 / 3), xyz / (3 * _KNEE**2) + 4 / 29).unbind(1)
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)


def lab_to_rgb(lab: Tensor) -> Tensor:
    """Colours that sRGB does not have are clipped."""
    lightness, a, b = lab.unbind(1)
    y = (lightness + 16) / 116
    roots = torch.stack([y + a / 500, y, y - b / 200], 1)
    xyz = torch.where(roots > _KNEE, roots**3, (roots - 4 / 29) * 3 * _KNEE**2)
    linear = mix_channels(xyz, _FROM_XYZ.tolist()).clamp(0, 1)
    return torch.where(linear > 0.04045 / 12.92, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)


def mix_channels(images: Tensor, rows: Sequence[Sequence[float]]) -> Tensor:
    """A channel for each row of three weights. Autocast would round a matrix product to 8 bits."""
    first, second, third = images.unbind(1)
    return torch.stack([a * first + b * second + c * third for a, b, c in rows], 1)
