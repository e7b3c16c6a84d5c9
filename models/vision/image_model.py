"""Any transformers image model as a vision encoder, run frame by frame and pooled to the 32 px grid."""

import inspect
import logging
import math
from functools import partial
from typing import Any

import torch
from einops import rearrange, reduce
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from metaloom.errors import InputError
from metaloom.models.pretrained.hub import Colour, build_from_config
from metaloom.models.pretrained.weights import idle_parameters
from metaloom.models.vision.config import PretrainedShape, token_stride
from metaloom.models.vision.encoder import VisionEncoder
from metaloom.models.vision.frames import MEAN, PATCH, STD, patch_grid


class Preparation(nn.Module):
    gain: Tensor
    offset: Tensor

    def __init__(self, mean: Colour, std: Colour) -> None:
        super().__init__()
        ours_mean, ours_std, theirs_mean, theirs_std = torch.tensor([MEAN, STD, mean, std])[..., None, None]
        self.register_buffer("gain", ours_std / theirs_std, persistent=False)
        self.register_buffer("offset", (ours_mean - theirs_mean) / theirs_std, persistent=False)

    def forward(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        """Normalised [N, 3, H, W] -> [N, 3, *size], in the same type."""
        return torch.addcmul(self.offset, resize(images.float(), size), self.gain).to(images.dtype)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """float32 [N, C, H, W] -> [N, C, *size]."""
    if images.shape[-2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


log = logging.getLogger("metaloom")


class PretrainedEncoder(VisionEncoder):
    has_summary = True
    idle: list[str]
    """The parameters of `model` that no output depends on, such as a mask token. They are not trained."""

    def __init__(self, shape: PretrainedShape, model: nn.Module | None = None) -> None:
        """Wrap `model`, or a new one with random weights."""
        super().__init__()
        stride = token_stride(shape.config)
        assert stride is not None, "the shape was checked when it was read"
        self.stride, self.subdivide = stride, shape.subdivide
        # transformers' Swin fails on a grid smaller than its window, so small frames are enlarged for it.
        self.smallest_grid = shape.config.get("window_size", 7) if shape.config["model_type"] == "swin" else 1
        self.prepare = Preparation(shape.mean, shape.std)
        self.model = build_from_config(shape.config) if model is None else model
        if "add_pooling_layer" in inspect.signature(type(self.model)).parameters:
            # An optional pooler is often untrained, or absent from the file, as ViT's is.
            self.model.register_module("pooler", None)
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options: dict[str, Any] = {"interpolate_pos_encoding": True} if resizes else {}
        self._probe(shape.config["model_type"])

    def forward(self, frames: Tensor) -> Tensor:
        rows, columns = patch_grid(frames)
        subdivide = max(self.subdivide, math.ceil(self.smallest_grid / min(rows, columns)))
        side = subdivide * self.stride
        pixels = self.prepare(frames.flatten(0, 1), (rows * side, columns * side))
        output = self.model(pixel_values=pixels, return_dict=True, **self.options)
        features = output.last_hidden_state
        if features.dim() == 4:
            features = rearrange(features, "n c h w -> n (h w) c")
        # Class and register tokens come first.
        leading = features.shape[1] - rows * columns * subdivide**2
        pattern = "n (h y w x) c -> n (h w) c"
        patches = reduce(features[:, leading:], pattern, "mean", h=rows, w=columns, y=subdivide, x=subdivide)
        summary = output.get("pooler_output")
        if summary is None:
            summary = features[:, 0] if leading else patches.mean(1)
        tokens: Tensor = torch.cat([summary.flatten(1)[:, None], patches], 1).unflatten(0, frames.shape[:2])
        return tokens

    def blocks(self) -> list[nn.Module]:
        def holds_a_list(module: nn.Module) -> bool:
            return any(isinstance(inner, nn.ModuleList) for inner in module.modules())

        lists = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        return [block for blocks in lists for block in blocks if not holds_a_list(block)]

    def set_activation_checkpointing(self, on: bool) -> None:
        if on and any(isinstance(module, nn.BatchNorm2d) for module in self.modules()):
            log.warning("The vision encoder keeps its activations: a second pass would skew its BatchNorm.")
            return
        for block in self.blocks():
            vars(block).pop("forward", None)
            if on:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def _probe(self, model_type: str) -> None:
        """Configs do not name the output's width, or the parameters in use, in any one way. One pass does."""
        was_training = self.model.training
        self.model.eval()
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            try:
                tokens = self(torch.zeros(1, 1, 3, 2 * PATCH, 2 * PATCH))
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                reason = str(error).strip().partition("\n")[0]
                raise InputError(
                    f"A '{model_type}' model cannot be run on frames of any size to give patch features "
                    f"({reason}). Choose one such as facebook/dinov2-small."
                ) from error
        self.model.train(was_training)
        self.width = tokens.shape[-1]
        self.idle = idle_parameters(self.model, tokens)
        for name in self.idle:
            self.model.get_parameter(name).requires_grad_(False)
