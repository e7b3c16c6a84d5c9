"""Either network, with the colour space and the loss that it is trained in."""

from torch import Tensor, nn

from metaloom.models.tasks.colorization.basic import basic_decoder, basic_encoder
from metaloom.models.tasks.colorization.config import Shape
from metaloom.models.tasks.colorization.model import LargeDecoder, LargeEncoder
from metaloom.models.tasks.colorization.spaces import SPACES, as_pictures


class Colorizer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.space = shape, SPACES[shape.space]
        is_large = shape.network == "large"
        self.encoder = LargeEncoder() if is_large else basic_encoder()
        self.decoder = LargeDecoder() if is_large else basic_decoder(self.space.target_channels)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """From uint8 [N, H, W, 3], of which the network sees the grey: its guess, and each loss [N]."""
        grey, target = self.space.split(as_pictures(pixels))
        guess = self.decoder(self.encoder(grey)).float()
        errors = (guess - target).abs() if self.shape.loss == "l1" else (guess - target).square()
        return guess, errors.mean((1, 2, 3))

    def chroma(self, guess: Tensor, height: int, width: int) -> Tensor:
        """A guess's colour alone, stretched to fit a grey that has all its detail."""
        stretched: Tensor = nn.functional.interpolate(
            self.space.chroma(guess), (height, width), mode="bilinear", antialias=True
        )
        return stretched
