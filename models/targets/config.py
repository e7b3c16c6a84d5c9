"""The `targets` section of a config: the settings of the visual targets that have any."""

from pydantic import PositiveInt

from metaloom.engine.config.settings import ConfigPath, NameOrPath, Settings


class VqConfig(Settings):
    """Where `mvm_vq` gets its codes. Give one of the two."""

    codebook: ConfigPath | None = None
    """A codebook fitted to your own data."""
    dvae: ConfigPath | None = None
    """The encoder of DALL-E's discrete VAE: `encoder.pkl`, as OpenAI publishes it."""


class FeatureConfig(Settings):
    teacher: NameOrPath | None = None
    """A transformers image or video model, by name or folder, or a Video Swin file."""
    subdivide: PositiveInt | None = None
    """For an image model: how many of its patches span a side of one 32 px patch."""


class DepthConfig(Settings):
    teacher: NameOrPath | None = None
    """A transformers depth-estimation model, by name or folder."""
    size: PositiveInt | None = None
    """The side of the square that the teacher is shown. By default, close to the frames' own size."""


class TargetsConfig(Settings):
    vq: VqConfig = VqConfig()
    feature: FeatureConfig = FeatureConfig()
    depth: DepthConfig = DepthConfig()
