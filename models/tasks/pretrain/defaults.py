"""Completes a config from the starting model, the objectives, the data, plugins and the run's checkpoint."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.engine.config.reading import Problems
from metaloom.engine.optim.freezing import matching
from metaloom.engine.optim.optimizer import GroupConfig
from metaloom.errors import InputError
from metaloom.models.tasks.pretrain.builder import ModelBuilder
from metaloom.models.tasks.pretrain.config import PretrainConfig
from metaloom.models.tasks.pretrain.description import PretrainDescription
from metaloom.models.tasks.pretrain.model.architecture import Architecture
from metaloom.models.tasks.pretrain.objectives.base import OBJECTIVES, Objective
from metaloom.models.tasks.pretrain.objectives.settings import Objectives, TargetsConfig
from metaloom.models.tasks.pretrain.questions import question_lengths
from metaloom.models.tasks.source_files import SourceFiles

_TOWER_LR, _LORA_LR, _NEW_LAYERS_LR = 2e-5, 1e-4, 1e-4
_TEMPORAL_LAYERS = 2
_TEMPORAL = "vision.temporal"
_OWN_RATES = {_TEMPORAL: 8e-4, "heads.caption": 1e-3, "heads.mvm_": 1e-3}
"""By how a part's name starts. Until such a head has learned, it sends the encoder little or only noise."""


def with_protocols_and_plugins(config: PretrainConfig, problems: Problems) -> PretrainConfig:
    return _with_plugin_settings(_with_protocols(config, problems), problems)


def with_model_defaults(
    config: PretrainConfig,
    start: PretrainDescription | None,
    train: Mapping[str, MediaDataset],
    problems: Problems,
) -> PretrainConfig:
    """The defaults that decide what is built."""
    fill, architecture = problems.derived.fill, start.architecture if start else Architecture(parts={})
    if start and not config.contrastive.loss:
        own = config.contrastive.model_copy(update={"loss": start.preprocessing.contrastive.loss})
        config = config.model_copy(update={"contrastive": own})
    if architecture.is_dual_encoder:
        config = fill(config, "train.*.objectives", ["vtc"])
        config = _with_frames(config, architecture.vision.own_frames, train)
        config = fill(config, "model.temporal.layers", _temporal_layers(config, architecture, train))
        if not problems.part:  # A joint run has one rate for all its tasks.
            config = fill(config, "optimizer.lr", _LORA_LR if config.model.lora else _TOWER_LR)
    else:
        config = fill(config, "model.text.encoder_layers", _text_layers(config, architecture))
    config = _with_loss_weights(_with_start_as_teacher(config), problems)
    writes_captions = any("causal_mlm" in entry.objectives for entry in config.train.values())
    return fill(config, "masks.end_token", writes_captions or None)


def with_training_defaults(
    config: PretrainConfig, builder: ModelBuilder, train: Mapping[str, MediaDataset], problems: Problems
) -> PretrainConfig:
    """Those that follow from what is built."""
    answer_tokens, max_tokens = question_lengths(config, builder, train)
    config = problems.derived.fill(config, "masks.answer_tokens", answer_tokens)
    config = problems.derived.fill(config, "model.max_tokens", max_tokens)
    if not builder.architecture.is_dual_encoder:
        return config
    _, new_parts = builder.planned(trained_objectives(config), frames=1)
    scales = problems.derived.choose("optimizer.groups", _rate_scales(config, new_parts))
    prefix = problems.derived.prefix
    return _with_groups(config, {prefix + part: scale for part, scale in (scales or {}).items()})


def trained_objectives(config: PretrainConfig) -> list[Objective]:
    names = (name for entry in config.train.values() for name in entry.objectives)
    return Objectives(config).named(dict.fromkeys(names))


def visual_targets(config: PretrainConfig, problems: Problems) -> TargetsConfig:
    """A codebook whose file is gone is taken from the run's checkpoint."""
    targets, given = config.targets, config.targets.vq.codebook
    is_gone = given and not given.exists()
    stored = SourceFiles(config.output, problems).stored(_stored_codebook) if is_gone else None
    if stored is None:
        return targets
    problems.warn(
        [f"{given} is gone, so the run goes on with its checkpoint's."], "targets", "vq", "codebook"
    )
    return targets.model_copy(update={"vq": targets.vq.model_copy(update={"codebook": stored})})


def _stored_codebook(folder: Path) -> Path | None:
    return PretrainDescription.read(folder).preprocessing.targets.vq.codebook


def _with_protocols(config: PretrainConfig, problems: Problems) -> PretrainConfig:
    sets = dict(config.val)
    for name, entry in config.val.items():
        with problems.at("val", name, "data"):
            sets[name] = entry.for_dataset(entry.data)
    return config.model_copy(update={"val": sets})


def _with_plugin_settings(config: PretrainConfig, problems: Problems) -> PretrainConfig:
    """Each is checked by its objective's own class."""
    named = {name for each in config.train.values() for name in each.objectives}
    named |= {name for each in config.val.values() for name in each.objectives or ()}
    checked = {}
    for name in sorted(named | config.objectives.keys()):
        with problems.at("objectives", name) as section:
            if (objective := OBJECTIVES.find(name)).section and name in config.objectives:
                raise InputError(f"its settings go under `{objective.section}`. Move them there.")
            if name in config.objectives or OBJECTIVES.plugin_of(name):
                checked[name] = problems.section(objective.settings_class, "objectives", name).model_dump(
                    mode="json"
                )
        if section.failed:  # Nothing can be asked of an objective without its settings.
            problems.raise_if_any()
    return config.model_copy(update={"objectives": checked})


def _with_start_as_teacher(config: PretrainConfig) -> PretrainConfig:
    latent, model = config.targets.latent, config.model
    start = model.pretrained or model.init or model.vision.pretrained
    is_trained = any("mvm_latent" in entry.objectives for entry in config.train.values())
    if not (start and is_trained) or latent.teacher or latent.decay is not None:
        return config
    targets = config.targets.model_copy(update={"latent": latent.model_copy(update={"teacher": str(start)})})
    return config.model_copy(update={"targets": targets})


def _with_loss_weights(config: PretrainConfig, problems: Problems) -> PretrainConfig:
    """On an encoder that has learned, `vtc`'s gradient swamps that of a visual target at weight 1."""
    model = config.model
    trained = {each.name: each.weight_beside_vtc for each in trained_objectives(config)}
    is_swamped = "vtc" in trained and (model.pretrained or model.init or model.vision.source)
    heavier = {name: weight for name, weight in trained.items() if weight != 1 and is_swamped}
    chosen = problems.derived.choose("loss_weights", heavier) or {}
    weights = {name: weight for name, weight in chosen.items() if name in trained} | config.loss_weights
    return config if weights == config.loss_weights else config.model_copy(update={"loss_weights": weights})


def _with_frames(
    config: PretrainConfig, frames: int | None, train: Mapping[str, MediaDataset]
) -> PretrainConfig:
    """A tower that has learned from clips goes on with their length."""
    entries = dict(config.train)
    for name, data in train.items():
        if frames and data.usual_frames > 1 and not entries[name].frames:
            entries[name] = entries[name].model_copy(update={"frames": frames})
    return config.model_copy(update={"train": entries})


def _temporal_layers(config: PretrainConfig, start: Architecture, train: Mapping[str, MediaDataset]) -> int:
    has_clips = any((config.train[name].frames or data.usual_frames) > 1 for name, data in train.items())
    is_frozen = config.model.vision.freeze or "vision" in config.freeze
    if start.vision.temporal_blocks or is_frozen or not has_clips:
        return len(start.vision.temporal_blocks)
    return max(0, min(_TEMPORAL_LAYERS, start.vision.depth - config.model.frozen.vision_blocks))


def _text_layers(config: PretrainConfig, start: Architecture) -> int:
    objectives, text = trained_objectives(config), start.text_encoders.get("text")
    if "contrast" in start.heads or not any(each.needs.negatives == "pool" for each in objectives):
        return text.encoder_layers if text else 0
    with contextlib.suppress(InputError):  # The builder reports it.
        fuses = any("fusion" in each.parts(start) for each in objectives)
        return config.model.text.layers_for_contrast(text, fuses)
    return 0


def _rate_scales(config: PretrainConfig, new_parts: Collection[str]) -> dict[str, float]:
    """A rate that keeps what the towers know is far too low for layers that start from nothing."""
    parts = [_TEMPORAL if matching([_TEMPORAL], part) else part for part in sorted(new_parts)]
    rates = {
        part: _OWN_RATES.get(next(filter(part.startswith, _OWN_RATES), ""), _NEW_LAYERS_LR) for part in parts
    }
    if not config.model.decoder.lora:  # It is new to the model, but has learned.
        rates.pop("decoder", None)
    return {part: round(rate / config.optimizer.lr, 6) for part, rate in rates.items()}


def _with_groups(config: PretrainConfig, scales: Mapping[str, float]) -> PretrainConfig:
    """A part keeps the settings of the user's own group that covers it, its rate among them."""
    given = config.optimizer.groups
    groups = dict(given)
    for part, scale in scales.items():
        covering = given.get(max(matching(given, part), key=len, default=""), GroupConfig())
        if scale > 1 and "lr_scale" not in covering.model_fields_set:
            groups[part] = covering.model_copy(update={"lr_scale": scale})
    return config.model_copy(update={"optimizer": config.optimizer.model_copy(update={"groups": groups})})
