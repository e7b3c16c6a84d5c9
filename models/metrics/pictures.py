"""How like the truth a picture is. Each takes sRGB [N, 3, H, W] in [0, 1], and gives [N]."""

import math

import torch
from torch import Tensor

from metaloom.models.metrics.cielab import rgb_to_lab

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


def _blurred(images: Tensor) -> Tensor:
    """Sums of shifted copies: under autocast or TF32 a convolution is too coarse to give a variance."""
    for axis in (2, 3):
        length = images.shape[axis] - _WINDOW + 1
        total = torch.zeros_like(images.narrow(axis, 0, length))
        for offset, weight in enumerate(_BELL):
            total.add_(images.narrow(axis, offset, length), alpha=weight / sum(_BELL))
        images = total
    return images
