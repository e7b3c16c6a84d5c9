"""A transformers video model, such as VideoMAE, TimeSformer, ViViT or V-JEPA 2, as a feature teacher."""

import inspect
import math
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from metaloom.errors import InputError
from metaloom.models.pretrained.hub import read_pixel_statistics
from metaloom.models.pretrained.loading import load_pretrained, read_vision_config
from metaloom.models.vision.frames import patch_grid
from metaloom.models.vision.image_model import Preparation


class VideoTeacher(nn.Module):
    """Shows each clip at the size and length that the model was trained on, then pools to our grid."""

    def __init__(self, name_or_dir: str, patch: int) -> None:
        super().__init__()
        self.name, self.patch = name_or_dir, patch
        self.model = load_pretrained(name_or_dir, config=read_vision_config(name_or_dir))
        self.prepare = Preparation(*read_pixel_statistics(name_or_dir))
        config: Any = self.model.config
        parameters = inspect.signature(self.model.forward).parameters
        self.options = {"skip_predictor": True} if "skip_predictor" in parameters else {}
        self.order = "h w t" if config.model_type == "timesformer" else "t h w"
        self.width: int = config.hidden_size
        self.length: int = getattr(config, "frames_per_clip", None) or config.num_frames
        self.size: int = getattr(config, "crop_size", None) or config.image_size
        tubelet = getattr(config, "tubelet_size", 1)
        frames, side, _ = (tubelet, config.patch_size, None) if isinstance(tubelet, int) else tubelet
        self.grid = {"t": self.length // frames, "h": self.size // side, "w": self.size // side}

    def forward(self, frames: Tensor) -> Tensor:
        """Normalised [B, T, 3, H, W] -> [B, T, 1 + h*w, width], as a `VisionEncoder` without a summary."""
        batch, length = frames.shape[:2]
        pixels = self.prepare(frames.flatten(0, 1), (self.size, self.size)).unflatten(0, (batch, length))
        # Frames are repeated or skipped evenly, and pooling undoes that afterwards.
        shown = (2 * torch.arange(self.length, device=frames.device) + 1) * length // (2 * self.length)
        tokens = self.model(pixels[:, shown], **self.options).last_hidden_state
        count = math.prod(self.grid.values())
        if tokens.dim() != 3 or len(tokens) != batch or not 0 <= tokens.shape[1] - count <= 1:
            raise InputError(
                f"{self.name} does not give one token for each patch of a clip. "
                "Choose a teacher such as VideoMAE, TimeSformer, ViViT or V-JEPA 2."
            )
        volume = rearrange(tokens[:, -count:].float(), f"b ({self.order}) c -> b c t h w", **self.grid)
        pooled = F.adaptive_avg_pool3d(volume, (length, *patch_grid(frames, self.patch)))
        return F.pad(rearrange(pooled, "b c t h w -> b t (h w) c"), (0, 0, 1, 0))
