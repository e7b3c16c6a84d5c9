"""The basic network: ResNet-18 up to its second stage, and a decoder of plain convolutions."""

import torch
from torch import Tensor, nn


def basic_encoder() -> nn.Module:
    """[N, 1, H, W] to [N, 128, H/8, W/8]."""
    stem = _normed(1, 64, kernel=7, stride=2)
    blocks = [_Residual(64, 64), _Residual(64, 64), _Residual(64, 128, stride=2), _Residual(128, 128)]
    encoder = nn.Sequential(stem, nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks)
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    with torch.no_grad():  # The spread of a three-channel kernel summed over its channels.
        stem.get_parameter("0.weight").mul_(3**0.5)
    return encoder


def basic_decoder(channels: int) -> nn.Module:
    """[N, 128, H/8, W/8] to [N, channels, H, W]."""
    return nn.Sequential(
        _normed(128, 128),
        nn.ReLU(),
        nn.Upsample(scale_factor=2),
        _normed(128, 64),
        nn.ReLU(),
        _normed(64, 64),
        nn.ReLU(),
        nn.Upsample(scale_factor=2),
        _normed(64, 32),
        nn.ReLU(),
        nn.Conv2d(32, channels, 3, padding=1),
        nn.Upsample(scale_factor=2),
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.branch = nn.Sequential(_normed(inputs, width, stride=stride), nn.ReLU(), _normed(width, width))
        self.shortcut = nn.Identity() if stride == 1 else _normed(inputs, width, kernel=1, stride=stride)

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(self.branch(features) + self.shortcut(features))


def _normed(inputs: int, width: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width))
