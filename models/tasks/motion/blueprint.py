"""From the `model` section of a config to a description, and to a model with its starting weights."""

from pathlib import Path
from typing import Any

from metaloom.datasets.extras import require_extra
from metaloom.datasets.files.text import read_text
from metaloom.datasets.motion.files import Experts
from metaloom.datasets.motion.tokenizer import T5Tokenizer
from metaloom.engine.checkpoint.exports import find_model, find_start
from metaloom.errors import InputError
from metaloom.models.pretrained.hub import find_file, read_config
from metaloom.models.pretrained.weights import take_saved_weights
from metaloom.models.tasks.motion.builder import TOKENIZER, Architecture, Description, Procedure
from metaloom.models.tasks.motion.config import ModelConfig, MotionConfig
from metaloom.models.tasks.motion.lora import add_adapters
from metaloom.models.tasks.motion.model import MotionModel

_T5 = "google-t5/t5-base"
_TRUNK, _BRANCH = (32, 32, 64, 64, 128), (128, 128, 256, 256, 256)


def planned_description(run: MotionConfig, experts: Experts) -> Description:
    """Reads small files only."""
    config = run.model
    if config.lora and not config.init:
        raise InputError("`lora` adapts an encoder that is trained already. Set `init`, or remove `lora`.")
    init = Description.read(find_start(config.init, run)) if config.init else None
    if config.lora or (init and init.architecture.lora):
        require_extra("motion", "peft")
    if init:
        if given := [key for key in ("t5", "trunk", "branch") if getattr(config, key)]:
            raise InputError(f"`init` decides {', '.join(f'`{key}`' for key in given)}. Set each to null.")
        t5, tokenizer = init.architecture.t5, init.tokenizer
    else:
        t5, tokenizer = _read_t5(config.t5 or _T5)
    architecture = Architecture(
        t5=t5,
        trunk=init.architecture.trunk if init else config.trunk or _TRUNK,
        branch=init.architecture.branch if init else config.branch or _BRANCH,
        encoder_dropout=config.encoder_dropout,
        bridge_dropout=config.bridge_dropout,
        lora=config.lora,
    )
    usual_prefix = "Motion Instruction :" if experts else "Motion Description :"
    procedure = Procedure(
        segment=config.segment,
        frame_step=config.frame_step or (init.procedure.frame_step if init else 1),
        prefix=usual_prefix if config.prefix is None else config.prefix,
        max_tokens=config.max_tokens,
    )
    if len(tokenizer.opening(procedure.prefix)) >= procedure.max_tokens:
        raise InputError(f"the prefix leaves no room in {procedure.max_tokens} tokens. Raise `max_tokens`.")
    return Description(architecture, procedure, tokenizer, experts)


def _read_t5(name: str) -> tuple[dict[str, Any], T5Tokenizer]:
    config = read_config(name)
    if config["model_type"] != "t5":
        raise InputError(f"{name} is a {config['model_type']} model. Choose a T5, such as {_T5}.")
    if not (path := find_file(name, TOKENIZER)):
        raise InputError(f"{name}: its {TOKENIZER} cannot be found or fetched. Give a folder with one.")
    tokenizer = T5Tokenizer(read_text(path), str(path))
    if len(tokenizer) > config.get("vocab_size", len(tokenizer)):
        raise InputError(f"{path} has more tokens than config.json's vocab_size. Give the model's own.")
    return config, tokenizer


def starting_model(config: ModelConfig, architecture: Architecture, is_resumed: bool) -> MotionModel:
    takes_t5 = config.t5_weights and not (config.init or is_resumed)
    model = architecture.build((config.t5 or _T5) if takes_t5 else None)
    if config.init and not is_resumed:
        folder = find_model(config.init)
        if adapters := load_into(model, folder, Description.read(folder).architecture):
            adapters.merge_and_unload()
            model.requires_grad_(True)
    if architecture.lora:
        add_adapters(model, architecture.lora)
    return model


def load_into(model: MotionModel, folder: Path, saved: Architecture) -> Any:
    """Gives a model without adapters the weights of a saved one. Returns the adapters, if that has any."""
    adapters = add_adapters(model, saved.lora) if saved.lora else None
    take_saved_weights(model, folder)
    return adapters
