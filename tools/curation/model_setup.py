"""Where a stage's model runs, and the key of its weights."""

import logging
import os
from pathlib import Path

import torch

from metaloom.datasets.files.cache import file_stamp, key_of
from metaloom.engine.machine import DRIVER_FIX, why_gpus_are_unusable
from metaloom.errors import InputError
from metaloom.models.pretrained.hub import is_model_name, pinned, read_config
from metaloom.torch_internals import has_bf16_instructions

logger = logging.getLogger("metaloom")

_MODEL_FILES = (".safetensors", ".bin", ".distcp", ".json", ".jinja", ".model", ".txt")


def own_device() -> torch.device:
    """This rank's GPU, or else the CPU."""
    if trouble := why_gpus_are_unusable():
        logger.warning("Running on the CPU: torch cannot use the GPUs. %s. It says: %s", DRIVER_FIX, trouble)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it."""
    has_bf16 = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else has_bf16_instructions()
    return torch.bfloat16 if has_bf16 else torch.float32


def weights_key(model: str) -> str:
    """Changes with the model's files. Raises InputError if there is no such model."""
    folder = Path(model)
    if folder.is_dir():
        return key_of(file_stamp(path) for path in sorted(folder.rglob("*")) if path.suffix in _MODEL_FILES)
    if not is_model_name(folder):
        raise InputError(f"--model: {model} is no folder. Give a model's folder, or owner/name on the Hub.")
    read_config(model)
    return pinned(model)
