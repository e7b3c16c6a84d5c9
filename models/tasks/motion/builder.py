"""What a motion model is built from, by a config or a saved folder, and its starting weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import safetensors
import safetensors.numpy
from pydantic import Field, PlainSerializer, SkipValidation
from torch import nn

from metaloom.datasets.video_text.tokenizer import read_definition
from metaloom.engine.checkpoint.exports import find_model
from metaloom.engine.config.settings import Settings
from metaloom.errors import InputError, require_extra
from metaloom.models.pretrained.hub import find_file, read_config
from metaloom.models.pretrained.loading import build_from_config, load_pretrained
from metaloom.models.saved import Description, with_saved_weights
from metaloom.models.tasks.motion.config import HEAD_WIDTH, Bridge, Lora, ModelConfig, Scratch
from metaloom.models.tasks.motion.data import Experts, MotionClips, Segment, read_labelled
from metaloom.models.tasks.motion.encoder import GraphEncoder
from metaloom.models.tasks.motion.model import MotionModel, add_adapters
from metaloom.models.tasks.motion.source import MotionSource, T5Tokenizer
from metaloom.models.tasks.source_files import SourceFiles

TOKENIZER, _EXPERTS = "tokenizer.json", "experts.safetensors"
_T5_CLASS = "AutoModelForSeq2SeqLM"
_T5 = "google-t5/t5-base"
_TRUNK, _BRANCH = (32, 32, 64, 64, 128), (128, 128, 256, 256, 256)


class Architecture(Settings):
    t5: dict[str, Any]
    """Its config.json."""
    trunk: tuple[int, ...]
    branch: tuple[int, ...]
    encoder_dropout: float
    bridge_dropout: float
    lora: Lora | None
    bridge: Bridge = "joints"

    def build(self, pretrained_t5: str | None = None) -> MotionModel:
        """Without its adapters, and with random weights but perhaps for T5."""
        encoder = GraphEncoder(self.trunk, self.branch, self.encoder_dropout)
        t5: Any = (
            load_pretrained(pretrained_t5, _T5_CLASS)
            if pretrained_t5
            else build_from_config(self.t5, _T5_CLASS)
        )
        if not t5.config.scale_decoder_outputs:
            # T5 1.1 and FLAN have an output layer of their own, which transformers ties unless it loads one.
            t5.lm_head.weight = nn.Parameter(t5.lm_head.weight.detach().clone())
        return MotionModel(encoder, t5, self.bridge, self.bridge_dropout)


class PreprocessingConfig(Settings):
    """How a model's inputs are made."""

    segment: Segment
    frame_step: int
    prefix: str
    max_tokens: int


class MotionDescription(Description):
    task = "motion"
    architecture: Architecture
    preprocessing: PreprocessingConfig
    tokenizer: T5Tokenizer = Field(exclude=True)
    experts: Annotated[Experts, SkipValidation, PlainSerializer(list)]
    """model.json has their motion types."""
    baseline: str = ""
    """The training sentence that scores best when it is given for every training clip."""

    def labelled_clips(self, path: Path, augmented: bool, segment: Segment | None = None) -> MotionClips:
        return read_labelled(path, self.experts, segment or self.preprocessing.segment, augmented)

    def source(self, clips: MotionClips, labels: Literal["all", "random", "together"]) -> MotionSource:
        inputs = self.preprocessing
        return MotionSource(
            clips, self.tokenizer, inputs.prefix, inputs.max_tokens, inputs.frame_step, labels
        )

    def files(self) -> dict[str, bytes]:
        # By number, because a motion type may be any text.
        clips = {str(number): clip.copy() for number, clip in enumerate(self.experts.values())}
        experts = {_EXPERTS: safetensors.numpy.save(clips)} if clips else {}
        return {TOKENIZER: self.tokenizer.definition.encode()} | experts

    @classmethod
    def from_files(cls, folder: Path, values: dict[str, Any]) -> dict[str, Any]:
        try:
            clips = safetensors.numpy.load_file(folder / _EXPERTS) if values["experts"] else {}
        except (OSError, safetensors.SafetensorError):
            raise InputError(f"{folder / _EXPERTS} is missing or damaged. Copy the model again.") from None
        return {
            "tokenizer": T5Tokenizer(read_definition(folder / TOKENIZER), str(folder / TOKENIZER)),
            "experts": {kind: clips[str(number)] for number, kind in enumerate(values["experts"])},
        }


def planned_description(
    config: ModelConfig, experts: Experts, texts: Iterable[str], source_files: SourceFiles
) -> MotionDescription:
    """Reads small files only. `texts` are those of training."""
    if config.lora and not config.init:
        raise InputError("`lora` adapts an encoder that is trained already. Set `init`, or remove `lora`.")
    init = source_files.read_init(config.init, MotionDescription.read) if config.init else None
    if config.lora or (init and init.architecture.lora):
        require_extra("motion", "peft")
    usual_prefix = "Motion Instruction :" if experts else "Motion Description :"
    prefix = usual_prefix if config.prefix is None else config.prefix
    if init:
        if given := [key for key in ("t5", "scratch", "trunk", "branch", "bridge") if getattr(config, key)]:
            raise InputError(f"`init` decides {', '.join(f'`{key}`' for key in given)}. Set each to null.")
        t5, tokenizer = init.architecture.t5, init.tokenizer
    elif config.scratch:
        if config.t5:
            raise InputError("`t5` and `scratch` each supply a T5. Set one of them to null.")
        tokenizer = T5Tokenizer.of_words([prefix, *texts])
        t5 = _scratch_t5(config.scratch, tokenizer)
    else:
        t5, tokenizer = source_files.read(lambda: _read_t5(config.t5 or _T5), _stored_t5, "model", "t5")
    architecture = Architecture(
        t5=t5,
        trunk=init.architecture.trunk if init else config.trunk or _TRUNK,
        branch=init.architecture.branch if init else config.branch or _BRANCH,
        encoder_dropout=config.encoder_dropout,
        bridge_dropout=config.bridge_dropout,
        lora=config.lora,
        bridge=init.architecture.bridge if init else config.bridge or "joints",
    )
    preprocessing = PreprocessingConfig(
        segment=config.segment,
        frame_step=config.frame_step or (init.preprocessing.frame_step if init else 1),
        prefix=prefix,
        max_tokens=config.max_tokens,
    )
    if len(tokenizer.opening(preprocessing.prefix)) >= preprocessing.max_tokens:
        raise InputError(
            f"the prefix leaves no room in {preprocessing.max_tokens} tokens. Raise `max_tokens`."
        )
    return MotionDescription(
        architecture=architecture, preprocessing=preprocessing, tokenizer=tokenizer, experts=experts
    )


def _scratch_t5(scratch: Scratch, tokenizer: T5Tokenizer) -> dict[str, Any]:
    return {
        "model_type": "t5",
        "vocab_size": len(tokenizer),
        "decoder_start_token_id": tokenizer.start_id,
        "d_model": scratch.width,
        "d_ff": 2 * scratch.width,
        "d_kv": HEAD_WIDTH,
        "num_heads": scratch.width // HEAD_WIDTH,
        "num_layers": 1,
        "num_decoder_layers": scratch.layers,
        "dropout_rate": 0.0,
    }


def _read_t5(name: str) -> tuple[dict[str, Any], T5Tokenizer]:
    config = read_config(name)
    if config["model_type"] != "t5":
        raise InputError(f"{name} is a {config['model_type']} model. Choose a T5, such as {_T5}.")
    if not (path := find_file(name, TOKENIZER)):
        raise InputError(f"{name}: its {TOKENIZER} cannot be found or fetched. Give a folder with one.")
    tokenizer = T5Tokenizer(read_definition(path), str(path))
    if len(tokenizer) > config.get("vocab_size", len(tokenizer)):
        raise InputError(f"{path} has more tokens than config.json's vocab_size. Give the model's own.")
    return config, tokenizer


def _stored_t5(folder: Path) -> tuple[dict[str, Any], T5Tokenizer]:
    saved = MotionDescription.read(folder)
    return saved.architecture.t5, saved.tokenizer


def starting_model(config: ModelConfig, architecture: Architecture, with_weights: bool) -> MotionModel:
    takes_t5 = with_weights and config.t5_weights and not (config.init or config.scratch)
    model = architecture.build((config.t5 or _T5) if takes_t5 else None)
    if with_weights and config.init:
        folder = find_model(config.init)
        if adapters := load_into(model, folder, MotionDescription.read(folder).architecture):
            adapters.merge_and_unload()
            model.requires_grad_(True)
    if architecture.lora:
        add_adapters(model, architecture.lora)
    return model


def load_into(model: MotionModel, folder: Path, saved: Architecture) -> Any:
    """Gives a model without adapters the weights of a saved one. Returns the adapters, if that has any."""
    adapters = add_adapters(model, saved.lora) if saved.lora else None
    with_saved_weights(model, folder)
    return adapters
