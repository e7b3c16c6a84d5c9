"""Models of the transformers library, from a folder or by name, never running code that came with them."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from metaloom.errors import InputError, some_of
from metaloom.models.vision.frames import MEAN, STD

log = logging.getLogger("metaloom")

Colour = tuple[float, float, float]


def find_file(name_or_dir: str, file: str) -> Path | None:
    """One of a model's files, from its folder, the cache or the Hub, in that order."""
    folder = Path(name_or_dir)
    if folder.is_dir():
        return folder / file if (folder / file).is_file() else None
    if folder.exists():
        raise InputError(f"{folder} is a file. Give the folder that holds the model's config.json.")
    if folder.is_absolute() or name_or_dir.startswith("."):
        raise InputError(f"{folder}: there is no such model folder. Check the path.")

    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    try:
        cached = try_to_load_from_cache(name_or_dir, file)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name_or_dir, file))
    except (OSError, ValueError, EntryNotFoundError):
        return None


def read_config(name_or_dir: str) -> dict[str, Any]:
    """A model's config.json. This does not import transformers, and a cached model needs no network."""
    config = _read_json(name_or_dir, "config.json")
    if "model_type" not in config:
        raise InputError(
            f"{name_or_dir}: config.json has no model_type. Give a model in the transformers format."
        )
    return config


def is_weights_file(name_or_path: str) -> bool:
    """Whether a setting names one file of weights, and not a transformers model."""
    path = Path(name_or_path)
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt", ".safetensors") and not path.exists():
        raise InputError(f"{path}: there is no such weights file. Check the path.")
    return path.is_file()


def read_vision_config(name_or_dir: str) -> dict[str, Any]:
    """A vision model's config; for a model with several towers, such as CLIP, the vision tower's."""
    config = read_config(name_or_dir)
    if isinstance(config.get("vision_config"), dict):
        # A tower's config may leave out what equals the defaults, its own type included.
        from transformers import CONFIG_MAPPING

        if config["model_type"] in CONFIG_MAPPING:
            full = CONFIG_MAPPING[config["model_type"]].from_dict(config).vision_config
            config = json.loads(full.to_json_string(use_diff=False))
    # Class names can outweigh everything else, and the encoder has no classifier.
    config = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
    if config["model_type"] == "vit_mae":
        raise InputError(
            f"{name_or_dir} drops and shuffles patches as it runs. Use its weights saved as a plain ViT."
        )
    return config


def is_video_model(config: dict[str, Any]) -> bool:
    return "num_frames" in config or "frames_per_clip" in config


def read_pixel_statistics(name_or_dir: str) -> tuple[Colour, Colour]:
    """The mean and deviation by which a vision model wants pixels from 0 to 1 to be normalised."""
    for file in ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"):
        if find_file(name_or_dir, file) is None:
            continue
        settings = _read_json(name_or_dir, file)
        settings = settings.get("image_processor", settings)
        if not settings.get("do_normalize", True) or "image_mean" not in settings:
            return (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
        try:
            return _colour(settings["image_mean"]), _colour(settings["image_std"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{name_or_dir}: give {file} three numbers in image_mean and image_std."
            ) from error
    log.warning("%s has no preprocessor_config.json, so it gets ImageNet's mean and deviation.", name_or_dir)
    return MEAN, STD


def build_from_config(config: Mapping[str, Any], auto_class: str = "AutoModel") -> nn.Module:
    """A model with random weights, in float32, from the contents of a config.json."""
    import transformers

    with _quietly(f"A model of type '{config.get('model_type')}' cannot be built"):
        model: nn.Module = getattr(transformers, auto_class).from_config(
            _config_object(config), dtype=torch.float32, trust_remote_code=False
        )
    return model


def load_pretrained(
    name_or_dir: str, auto_class: str = "AutoModel", *, config: Mapping[str, Any] | None = None
) -> nn.Module:
    """A model in float32 and evaluation mode, with all its weights but perhaps its pooler's.

    `config` replaces the model's own, to load one tower of a larger model.
    """
    model, missing = load_with_gaps(name_or_dir, auto_class, config=config)
    refuse_gaps(name_or_dir, {name for name in missing if "pooler" not in name.split(".")})
    return model


def load_pretrained_tensors(
    name_or_dir: str, auto_class: str = "AutoModel", *, config: Mapping[str, Any] | None = None
) -> dict[str, Tensor]:
    """Only the tensors that the model's files really hold, under the names transformers uses today.

    A tied tensor, such as a decoder that is the word embeddings, appears under each of its names.
    """
    model, missing = load_with_gaps(name_or_dir, auto_class, config=config)
    return {name: tensor for name, tensor in model.state_dict().items() if name not in missing}


def load_with_gaps(
    name_or_dir: str, auto_class: str = "AutoModel", *, config: Mapping[str, Any] | None = None
) -> tuple[nn.Module, set[str]]:
    """A model, and the names of the tensors that were absent from its files and so are random."""
    import transformers

    config = config or read_config(name_or_dir)
    with _quietly(f"{name_or_dir} cannot be loaded"), torch.random.fork_rng(devices=[]):
        model, report = getattr(transformers, auto_class).from_pretrained(
            name_or_dir,
            config=_config_object(config),
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # To name them below; transformers' own error does not.
            output_loading_info=True,
        )
    if misshapen := sorted(name for name, *_ in report["mismatched_keys"]):
        raise InputError(
            f"{name_or_dir}: the shapes of {some_of(misshapen)} disagree with config.json. "
            "Restore the config that was saved with these weights."
        )
    return model, set(report["missing_keys"])


def refuse_gaps(name_or_dir: str, needed: set[str]) -> None:
    """Raise if there are tensors that the model needs and its files lack."""
    if needed:
        raise InputError(
            f"{name_or_dir} lacks {len(needed)} tensors that the model uses ({some_of(sorted(needed))}). "
            "Give a complete model of the right kind."
        )


def _config_object(config: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    if config["model_type"] not in CONFIG_MAPPING:
        raise InputError(
            f"This version of transformers has no model of type '{config['model_type']}', and metaloom never "
            "runs code that comes with a model. Update transformers, or choose another model."
        )
    # A copy, because transformers takes nested sections apart as it reads them.
    return CONFIG_MAPPING[config["model_type"]].from_dict(json.loads(json.dumps(dict(config))))


@contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """Silence transformers' reports and progress bars, and turn its errors into one line."""
    from transformers.utils import logging as reports

    verbosity, bars = reports.get_verbosity(), reports.is_progress_bar_enabled()
    reports.set_verbosity_error()
    reports.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Damaged files and odd configs fail with almost any type of error.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(f"{failure}: {reason}. Check that it is complete and of the right kind.") from error
    finally:
        reports.set_verbosity(verbosity)
        if bars:
            reports.enable_progress_bar()


def _read_json(name_or_dir: str, file: str) -> dict[str, Any]:
    path = find_file(name_or_dir, file)
    if path is None and Path(name_or_dir).is_dir():
        raise InputError(f"{name_or_dir} has no {file}. Give a folder written by save_pretrained.")
    if path is None:
        raise InputError(
            f"'{name_or_dir}' is not a folder, and its {file} cannot be fetched from the Hugging Face Hub. "
            "Check the name, the network and your access to the model, or give a folder that holds it."
        )
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}. Copy or download it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object. Copy or download it again.")
    return content


def _colour(value: Any) -> Colour:
    red, green, blue = value if isinstance(value, list) else [value] * 3
    return float(red), float(green), float(blue)
