"""The large network, of Zhang et al. (SIGGRAPH 2017), without hints and without its classification head.

Its layers have their authors' names and work in their units, (L - 50) / 100 and ab / 110, so that their
weights mean here what they meant there.
"""

from pathlib import Path

from torch import Tensor, nn

from metaloom.models.pretrained.weights import read_tensors, take_weights
from metaloom.models.tasks.colorization.spaces import Lab

_HINT_CHANNELS = 3
_CHROMA_UNIT = 110


class LargeEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model1 = _stage(1 + _HINT_CHANNELS, 64, convolutions=2)
        self.model2 = _stage(64, 128, convolutions=2)
        self.model3 = _stage(128, 256, convolutions=3)
        self.model4 = _stage(256, 512, convolutions=3)
        self.model5 = _stage(512, 512, convolutions=3, dilation=2)
        self.model6 = _stage(512, 512, convolutions=3, dilation=2)
        self.model7 = _stage(512, 512, convolutions=3)

    def forward(self, grey: Tensor) -> list[Tensor]:
        """From [N, 1, H, W] in [-1, 1], features at full, half, a quarter and an eighth of that size."""
        full = self.model1(nn.functional.pad(grey / 2, (0, 0, 0, 0, 0, _HINT_CHANNELS)))
        half = self.model2(full[..., ::2, ::2])
        quarter = self.model3(half[..., ::2, ::2])
        eighth = self.model4(quarter[..., ::2, ::2])
        return [full, half, quarter, self.model7(self.model6(self.model5(eighth)))]


class LargeDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model8up, self.model3short8 = _doubling(512, 256), _skip(256, 256)
        self.model8 = nn.Sequential(nn.ReLU(), *_stage(256, 256, convolutions=2))
        self.model9up, self.model2short9 = _doubling(256, 128), _skip(128, 128)
        self.model9 = nn.Sequential(nn.ReLU(), *_stage(128, 128, convolutions=1))
        self.model10up, self.model1short10 = _doubling(128, 128), _skip(64, 128)
        self.model10 = nn.Sequential(nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1), nn.LeakyReLU(0.2))
        self.model_out = nn.Sequential(nn.Conv2d(128, 2, 1), nn.Tanh())

    def forward(self, features: list[Tensor]) -> Tensor:
        """[N, 2, H, W], scaled like the target."""
        full, half, quarter, eighth = features
        quarter = self.model8(self.model8up(eighth) + self.model3short8(quarter))
        half = self.model9(self.model9up(quarter) + self.model2short9(half))
        full = self.model10(self.model10up(half) + self.model1short10(full))
        return Lab.target(self.model_out(full).float() * _CHROMA_UNIT)


def take_published_weights(encoder: nn.Module, decoder: nn.Module, path: Path) -> None:
    layers = nn.ModuleDict(dict([*encoder.named_children(), *decoder.named_children()]))
    # Files from before torch 0.4.1 do not count BatchNorm's batches.
    counters = [name for name in layers.state_dict() if name.endswith(".num_batches_tracked")]
    fix = "Give the state dict of the SIGGRAPH 2017 network. A metaloom model goes under `model.init`."
    take_weights(layers, read_tensors(path), source=str(path), new=counters, unused=["model_class."], fix=fix)


def _stage(inputs: int, width: int, convolutions: int, dilation: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in [inputs] + [width] * (convolutions - 1):
        layers += [nn.Conv2d(channels, width, 3, padding=dilation, dilation=dilation), nn.ReLU()]
    return nn.Sequential(*layers, nn.BatchNorm2d(width))


def _doubling(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.ConvTranspose2d(inputs, width, 4, stride=2, padding=1))


def _skip(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1))
