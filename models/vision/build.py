"""From a shape to an encoder, and from a config to its starting weights."""

from metaloom.models.pretrained.hub import load_pretrained_tensors
from metaloom.models.pretrained.weights import LoadReport, take_weights
from metaloom.models.vision.config import SwinShape, VisionConfig, VisionShape, read_vision_config
from metaloom.models.vision.encoder import VisionEncoder
from metaloom.models.vision.image_model import PretrainedEncoder
from metaloom.models.vision.swin import VideoSwin
from metaloom.models.vision.swin_weights import read_swin


def build_encoder(shape: VisionShape) -> VisionEncoder:
    """An encoder with random weights. Reads no file and needs no network."""
    return VideoSwin(shape) if isinstance(shape, SwinShape) else PretrainedEncoder(shape)


def load_start_weights(
    encoder: VisionEncoder, config: VisionConfig, allow_mismatch: bool = False
) -> LoadReport | None:
    """Load the weights that the config names, if it names any."""
    if config.pretrained is not None:
        assert isinstance(encoder, PretrainedEncoder), "the encoder was built from another config"
        return take_weights(
            encoder.model,
            load_pretrained_tensors(config.pretrained, config=read_vision_config(config.pretrained)),
            source=config.pretrained,
            new=encoder.idle,
            unused=["pooler."],
            allow_mismatch=allow_mismatch,
        )
    if config.weights is not None:
        tensors = read_swin(config.weights)
        return take_weights(encoder, tensors, source=config.weights, allow_mismatch=allow_mismatch)
    return None
