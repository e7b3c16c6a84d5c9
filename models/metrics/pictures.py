"""PSNR, SSIM, colourfulness and CIELAB (under D65), for sRGB pictures [N, 3, H, W] from 0 to 1."""

import math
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


_WINDOW, _SIGMA, _K1, _K2 = 11, 1.5, 0.01, 0.03
_BELL = [math.exp(-((offset - _WINDOW // 2) ** 2) / (2 * _SIGMA**2)) for offset in range(_WINDOW)]
_ROUNDING_NOISE = 1 / (12 * 255**2)

PSNR_CAP = -10 * math.log10(_ROUNDING_NOISE)
"""That of rounding to 8 bits. Without it, one perfect picture would make the mean infinite."""


def psnr(picture: Tensor, truth: Tensor) -> Tensor:
    return -10 * (picture - truth).square().mean((1, 2, 3)).clamp(min=_ROUNDING_NOISE).log10()


def ssim(picture: Tensor, truth: Tensor) -> Tensor:
    """Wang et al. (2004), averaged over the channels and the windows that lie wholly inside."""
    mean, true_mean = _blurred(picture), _blurred(truth)
    product, squares = mean * true_mean, mean.square() + true_mean.square()
    covariance = _blurred(picture * truth) - product
    variances = _blurred(picture.square() + truth.square()) - squares
    luminance = (2 * product + _K1**2) / (squares + _K1**2)
    return (luminance * (2 * covariance + _K2**2) / (variances + _K2**2)).mean((1, 2, 3))


def chroma_error(picture: Tensor, truth: Tensor) -> Tensor:
    """The mean distance in CIELAB's (a, b) plane."""
    _, a, b = (rgb_to_lab(picture) - rgb_to_lab(truth)).unbind(1)
    return torch.hypot(a, b).mean((1, 2))


def colourfulness(picture: Tensor) -> Tensor:
    """Hasler and Süsstrunk (2003), in 8-bit levels. It is mostly the spread of colours, so a tint is low."""
    opponents = 255 * mix_channels(picture, [(1, -1, 0), (0.5, 0.5, -1)])
    variances, means = torch.var_mean(opponents, (2, 3), correction=0)
    return variances.sum(1).sqrt() + 0.3 * means.square().sum(1).sqrt()


def _blurred(images: Tensor) -> Tensor:
    """Sums of shifted copies: under autocast or TF32 a convolution is too coarse to give a variance."""
    for axis in (2, 3):
        length = images.shape[axis] - _WINDOW + 1
        total = torch.zeros_like(images.narrow(axis, 0, length))
        for offset, weight in enumerate(_BELL):
            total.add_(images.narrow(axis, offset, length), alpha=weight / sum(_BELL))
        images = total
    return images
