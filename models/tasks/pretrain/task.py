"""Video-language pretraining and fine-tuning, as a task for the engine."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from metaloom.datasets.loader.metaloader import Entry, MicroBatch
from metaloom.datasets.loader.plan import Origin
from metaloom.datasets.media.augmentation import Augmentation
from metaloom.datasets.media.clips import ClipSampling
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.storage.lint import start_up_errors
from metaloom.datasets.video_text.batch import VideoTextBatch, pad_texts
from metaloom.datasets.video_text.feature_cache import FeatureCache
from metaloom.datasets.video_text.source import PATCH, VideoTextSource
from metaloom.engine.config.reading import Problems
from metaloom.engine.distributed.ranks import all_gather_rows, gather_batch, sum_in_place
from metaloom.engine.evaluation.evaluator import Evaluator
from metaloom.engine.monitoring.flops import flop_counter, loader_of_one
from metaloom.engine.optim.freezing import is_frozen_norm
from metaloom.engine.task import Sums, Task
from metaloom.errors import InputError
from metaloom.models.encoders.feature_store import FeatureStore, Frozen
from metaloom.models.nn.blocks import compile_blocks
from metaloom.models.saved import migrated_identity
from metaloom.models.tasks.pretrain import checks
from metaloom.models.tasks.pretrain.builder import ModelBuilder, starting_model
from metaloom.models.tasks.pretrain.config import AugmentConfig, PretrainConfig, PretrainEntry
from metaloom.models.tasks.pretrain.defaults import (
    trained_objectives,
    visual_targets,
    with_model_defaults,
    with_protocols_and_plugins,
    with_training_defaults,
)
from metaloom.models.tasks.pretrain.description import PretrainDescription
from metaloom.models.tasks.pretrain.evaluation.validation_set import ValidationSet
from metaloom.models.tasks.pretrain.inference import TrainedModel
from metaloom.models.tasks.pretrain.model.architecture import PART_NAMES
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel
from metaloom.models.tasks.pretrain.objectives.base import OBJECTIVES, Objective
from metaloom.models.tasks.pretrain.objectives.forward import CachedPool, ForwardPass, Placement
from metaloom.models.tasks.pretrain.objectives.settings import (
    Objectives,
    ObjectiveSettings,
    text_form,
)
from metaloom.models.tasks.pretrain.preprocessing import Crop, Preprocessing, Presentation, forward_pass
from metaloom.torch_internals import BatchNorm

_MOST_CACHED_TEXTS = 1000
_FRAMES_IF_UNOPENED = 4
"""Lets the rest of an entry be checked when its dataset has a problem of its own."""
_FEWEST_STEPS_COUNTED = 8
"""A shorter run would spend too much of its time on counting FLOPs."""


class _Cache(NamedTuple):
    features: FeatureCache
    teacher_of: str | None
    """An objective. With None it is the vision encoder's."""
    data: Path
    sampling: ClipSampling
    whole_media: bool = False


class PretrainTask(Task[VideoLanguageModel]):
    parts = PART_NAMES
    counters = ("stretched", "no_negatives", "questions_cut", "drop_patches", "flops")
    config_class = PretrainConfig
    trained_class = TrainedModel
    migrate_identity = staticmethod(migrated_identity)
    config: PretrainConfig

    def __init__(self, config: PretrainConfig, problems: Problems) -> None:
        config = with_protocols_and_plugins(config, problems)
        start = starting_model(config, problems)
        train, val = _open(config, "train", problems), _open(config, "val", problems)
        config = with_model_defaults(config, start, train, problems)
        # Otherwise the defaults stand in, and what they would need is not the user's mistake.
        knows_objectives = not any(
            keys[:1] + keys[2:] == ("train", "objectives") for keys in problems.left_out
        )
        trained = trained_objectives(config) if knows_objectives else []
        self._builder = builder = ModelBuilder(config, start, trained, problems)
        if is_complete := builder.is_complete and knows_objectives:
            config = with_training_defaults(config, builder, train, problems)
        self.config, self.starts_from_weights = config, builder.has_starting_weights
        self.loss_weights = {each.name: config.loss_weights.get(each.name, 1.0) for each in trained}
        self.entries: dict[str, Entry] = {}
        self.validations: dict[str, ValidationSet] = {}
        self._passes: dict[str, ForwardPass] = {}
        self._caches: list[_Cache] = []
        self._flops_of_a_sample: dict[tuple[str, bool], float] = {}
        self._is_new_run = problems.is_new_run
        self._paths = [each.path for sets in (train, val) for each in sets.values()]

        crop = (
            start.preprocessing.entries[0].crop if start and start.architecture.is_dual_encoder else "random"
        )
        shown = {name: _presentation(entry, train.get(name), crop) for name, entry in config.train.items()}
        sections = {key: getattr(config, key) for key in ObjectiveSettings.model_fields}
        self._preprocessing = Preprocessing(
            **sections | {"targets": visual_targets(config, problems), "loss_weights": self.loss_weights},
            size=builder.size,
            max_tokens=config.model.max_tokens or builder.max_tokens,
            entries=tuple(shown.values()),
            patch=builder.architecture.vision.patch if is_complete else PATCH,
            resample=start.preprocessing.resample if start else "bilinear",
            plugins={name: plugin for name in self.loss_weights if (plugin := OBJECTIVES.plugin_of(name))},
        )
        self._objectives = objectives = Objectives(self._preprocessing, is_in_run=True)
        if not knows_objectives:
            return
        for name, entry in config.train.items():
            own = objectives.named(entry.objectives)
            problems.add(checks.entry_problems(entry, shown[name], own, config.masks), "train", name)
        for name, dataset in train.items() if is_complete else ():
            with problems.at("train", name):
                self._add_entry(name, dataset, shown[name], problems)
        for name, dataset in val.items() if is_complete else ():
            with problems.at("val", name):
                self._add_validation(name, dataset).check_model(problems, "val", name)
        checks.check_objectives(config, objectives.named(self._all_objectives), problems)
        if is_complete:
            checks.check_model(config, builder.architecture, trained, problems)

    def _add_entry(self, name: str, dataset: MediaDataset, shown: Presentation, problems: Problems) -> None:
        entry, preprocessing = self.config.train[name], self._preprocessing
        tokenizer, objectives = self._builder.tokenizer, self._objectives.named(shown.objectives)
        tokenizer.encode("", preprocessing.max_tokens, shown.prompt)  # Refuses a prompt that is too long.
        source = self._planned.source(dataset, shown)
        if entry.cache:
            source = self._with_caches(source, entry.data, objectives)
        source = replace(source, labels_as_text=checks.has_only_class_names(dataset))
        problems.refuse(dataset.size_problems(preprocessing.size), "train", name, "data")
        problems.refuse(checks.caption_problems(source, objectives), "train", name)
        # Even one that changes no picture makes the frames vary, which a tower's own crop would not.
        if entry.augment != AugmentConfig() or not (entry.crop or entry.cache or shown.crop == "random"):
            augmentation = Augmentation(**entry.augment.model_dump())
            source = replace(source, sampling=replace(source.sampling, augmentation=augmentation))
        negatives = {each.needs.negatives for each in objectives}
        has_clean_pass = "pool" in negatives or any(each.layers for each in objectives)
        if has_clean_pass and self._builder.architecture.is_dual_encoder:
            source = replace(source, drop_patches=self.config.contrastive.drop_patches)
        if source.drop_patches and source.features and self.config.model.vision.freeze:
            raise InputError("`cache` holds the whole tower's output. Remove contrastive.drop_patches.")
        pool = (entry.contrastive_pool or entry.batch) if "pool" in negatives else None
        self._passes[name] = replace(forward_pass(source, shown, self._objectives), pool_size=pool)
        planned = entry.for_source(source, group=source.group if "group" in negatives else 1, pool=pool)
        self.entries[name] = replace(planned, caches_gradients=True)

    def _add_validation(self, name: str, dataset: MediaDataset) -> ValidationSet:
        entry = self.config.val[name]
        self.validations[name] = own = ValidationSet(
            name, dataset, entry, self._planned, self._objectives, entry.cache
        )
        sampling = own.preprocessing.sampling(own.shown)
        own.features = self._feature_cache(entry.cache, entry.data, sampling, entry.paragraphs)
        if own.probe:
            own.probe.features = self._feature_cache(entry.cache, own.probe.dataset.path, sampling)
            self._paths.append(own.probe.dataset.path)
        return own

    @cached_property
    def _planned(self) -> PretrainDescription:
        """As far as it is known before the teachers are loaded."""
        architecture, _ = self._builder.planned(self._objectives.named(self.loss_weights), frames=1)
        return PretrainDescription(
            architecture=architecture, preprocessing=self._preprocessing, tokenizers=self._builder.tokenizers
        )

    def _with_caches(
        self, source: VideoTextSource, data: Path, objectives: Sequence[Objective]
    ) -> VideoTextSource:
        """Each frozen teacher has one, and so has the encoder unless an objective needs its own pass."""
        teachers = {each.name: FeatureCache() for each in objectives if each.has_frozen_teacher}
        self._caches += [_Cache(each, name, data, source.sampling) for name, each in teachers.items()]
        model, depth = self.config.model, self._builder.architecture.vision.depth
        trained_blocks = 0 if model.vision.freeze else depth - model.frozen.vision_blocks
        of_frames = [each.name for each in objectives if each.reads_frames or each.layers > trained_blocks]
        if teachers and (of_frames or not self._has_frozen_encoder):
            return replace(source, teachers=teachers)
        if of_frames:
            raise InputError(f"`cache` has nothing to keep: `{of_frames[0]}` reads the frames. Remove it.")
        return replace(source, teachers=teachers, features=self._feature_cache(True, data, source.sampling))

    @property
    def _has_frozen_encoder(self) -> bool:
        model, depth = self.config.model, self._builder.architecture.vision.depth
        return bool(model.vision.freeze or (depth and model.frozen.vision_blocks))

    def _feature_cache(
        self, is_wanted: bool, data: Path, sampling: ClipSampling, whole_media: bool = False
    ) -> FeatureCache | None:
        """It is filled by `prepare`."""
        if not is_wanted:
            return None
        if not self._has_frozen_encoder:
            raise InputError(
                "`cache` is for an encoder that does not change. Set model.vision.freeze to true, or for a "
                "ViT model.frozen.vision_blocks."
            )
        self._caches.append(_Cache(features := FeatureCache(), None, data, sampling, whole_media))
        return features

    @property
    def _all_objectives(self) -> list[str]:
        evaluated = [name for validation in self.validations.values() for name in validation.shown.objectives]
        return list(dict.fromkeys([*self.loss_weights, *evaluated]))

    @property
    def _frames(self) -> int:
        return max(entry.frames for entry in self._preprocessing.entries)

    def check_files(self) -> list[str]:
        return start_up_errors(self._paths, self._is_new_run)

    def identity(self) -> dict[str, Any]:
        return {"model": self._builder.identity()}

    def bare_model(self) -> VideoLanguageModel:
        objectives = self._objectives.named(self._all_objectives)
        return self._builder.build(self._builder.planned(objectives, self._frames)[0])

    def build_model(self, checkpoint: Path | None) -> VideoLanguageModel:
        self._description, self.new_parts = self._described(checkpoint)
        model = self._builder.build(self._description.architecture)
        self._builder.load_weights(model, self.new_parts, is_resumed=checkpoint is not None)
        return model

    @cached_property
    def _description(self) -> PretrainDescription:
        """A new run's, until a model is built for a checkpoint."""
        return self._described(None)[0]

    def _described(self, checkpoint: Path | None) -> tuple[PretrainDescription, list[str]]:
        builder, stored = self._builder, PretrainDescription.read(checkpoint) if checkpoint else None
        self._objectives.load_teachers(self._all_objectives, builder.architecture)
        objectives = self._objectives.named(self._all_objectives)
        architecture, new_parts = builder.planned(
            objectives, self._frames, stored.architecture if stored else None
        )
        codebook = (
            _codebook(self._preprocessing.targets.vq.codebook, stored)
            if "mvm_vq" in architecture.heads
            else None
        )
        description = PretrainDescription(
            architecture=architecture,
            preprocessing=self._preprocessing,
            tokenizers=builder.tokenizers,
            codebook=codebook,
        )
        return description, new_parts

    def prepare(self, model: VideoLanguageModel, evaluator: Evaluator) -> None:
        self._refuse_batch_norm_with_caching(model, evaluator.world_size)
        self._objectives.prepare(self._all_objectives, model, self.config.compile)
        frozen = {name: self._frozen(model, name) for name in {each.teacher_of for each in self._caches}}
        stores = {name: FeatureStore(each, self.config.cache_dir, evaluator) for name, each in frozen.items()}
        for each in self._caches:
            each.features.open(stores[each.teacher_of].folder(each.data, each.sampling, each.whole_media))
        for name, entry in self.config.train.items():
            if entry.cache and self.entries[name].pool and self.config.model.frozen.text_blocks:
                self._cache_texts(name, model, evaluator)
        try:
            for name in self.entries if self._steps >= _FEWEST_STEPS_COUNTED else ():
                self._count_flops(name, model, evaluator)
        except (RuntimeError, ValueError, IndexError):
            # A plugin's loss may need more samples. The log then does without the figure.
            self._flops_of_a_sample.clear()
            model.zero_grad()
        if self.config.activation_checkpointing:
            model.checkpoint_activations()

    def _frozen(self, model: VideoLanguageModel, teacher_of: str | None) -> Frozen:
        if teacher_of:
            return self._objectives.made[teacher_of].frozen_teacher()
        return Frozen.of_encoder(model.vision, model.architecture.vision)

    def _cache_texts(self, name: str, model: VideoLanguageModel, evaluator: Evaluator) -> None:
        source = cast(VideoTextSource, self.entries[name].source)
        if texts := source.all_texts(min(_MOST_CACHED_TEXTS, len(source.dataset) // 2)):
            known = evaluator.machine.take(pad_texts(texts).read_by(model.architecture.sentence_encoder))
            with evaluator.computing():
                self._passes[name] = replace(
                    self._passes[name], encode_text=model.sentence_encoder.for_only(known)
                )

    def _count_flops(self, name: str, model: VideoLanguageModel, evaluator: Evaluator) -> None:
        """In real passes over the fewest samples, because the encoders and objectives may be anyone's."""
        entry = self.entries[name]
        samples = min(entry.group, entry.batch)
        with contextlib.closing(loader_of_one(name, entry, samples, self.config.seed).steps()) as steps:
            data = evaluator.machine.take(next(steps).micro_batches[0].data)
        for batch in {False: data._replace(drop_patches=None), data.drop_patches is not None: data}.values():
            with flop_counter() as counter:
                with evaluator.machine.autocast():
                    sums = self._passes[name].sums(model, batch, Placement())
                if (loss := torch.stack([each["loss"] for each in sums.values()]).sum()).requires_grad:
                    loss.backward()
            model.zero_grad()
            self._flops_of_a_sample[name, batch.drop_patches is not None] = (
                counter.get_total_flops() / samples
            )

    def compile(self, model: VideoLanguageModel) -> None:
        compile_blocks(model.blocks())
        for name, forward in self._passes.items():
            self._passes[name] = replace(forward, bucketed_to=self._preprocessing.max_tokens)

    def blocks(self, model: VideoLanguageModel) -> list[nn.Module]:
        # The first fusion layer's projections are used outside its own forward call.
        first = model.fusion.blocks()[:1] if "fusion" in model.architecture.parts else []
        return [block for block in model.blocks() if block not in first]

    def encoder(self, model: VideoLanguageModel) -> nn.Module:
        return model.vision

    def objectives(self, name: str) -> Collection[str]:
        return self.config.train[name].objectives

    def counts(self, batch: MicroBatch) -> dict[str, int]:
        forward, data = self._passes[batch.dataset], self._data(batch)
        flops = self._flops_of_a_sample.get((batch.dataset, data.drop_patches is not None), 0)
        counters = {"stretched": data.counts.stretched, "flops": round(flops * len(data.visual))}
        if any(each.needs.negatives == "group" for each in forward.objectives):
            counters["no_negatives"] = len(data.visual) - data.counts.with_negatives
        if data.counts.cut:
            counters["questions_cut"] = data.counts.cut
        if data.drop_patches is not None:
            counters["drop_patches"] = data.drop_patches.numel() * data.visual.shape[1]
        return forward.counts(data) | counters

    def losses(self, model: VideoLanguageModel, batch: MicroBatch) -> Sums:
        rank_slice = batch.rank_slice
        if batch.pool is None:
            place = Placement(partial(all_gather_rows, rank_slice=rank_slice), rank_slice.offset)
        else:
            place = Placement(offset=0 if batch.is_filler else rank_slice.slots.start, cached=batch.pool)
        return self._passes[batch.dataset].sums(model, self._data(batch), place)

    def first_pass(self, model: VideoLanguageModel, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        forward = self._passes[batch.dataset]
        # Blocks run compiled only when they record gradients, and compiled dropout draws in another way.
        with torch.set_grad_enabled(self.config.compile):
            embeddings = forward.embeddings(forward.context(model, self._data(batch)))
        return batch.data.identity, {name: rows.detach() for name, rows in embeddings.items()}

    def cached_pool(
        self, model: VideoLanguageModel, batches: Sequence[MicroBatch], found: Sequence[Any]
    ) -> CachedPool:
        name, slots = batches[0].dataset, [batch.rank_slice.slots for batch in batches]
        gather = partial(gather_batch, slots=slots, size=self.entries[name].batch)
        identities, embeddings = zip(*found, strict=True)
        pool = self._passes[name].cached_pool(
            model,
            gather(identities),
            {objective: gather([each[objective] for each in embeddings]) for objective in embeddings[0]},
            [slice(each.start, each.stop) for each in slots if each],
        )
        for gradient in pool.gradients.values():
            sum_in_place(gradient)
        return pool

    def after_update(self, model: VideoLanguageModel, was_applied: Tensor) -> None:
        for objective in self._objectives.named(sorted(self._all_objectives)):
            objective.after_update(model, was_applied)

    def state(self) -> dict[str, Tensor]:
        objectives = self._objectives.named(self._all_objectives)
        return {f"{each.name}.{key}": value for each in objectives for key, value in each.state().items()}

    def _data(self, batch: MicroBatch) -> VideoTextBatch:
        data: VideoTextBatch = batch.data
        if data.drop_patches is not None and batch.step >= self.config.contrastive.drop_until * self._steps:
            return data._replace(drop_patches=None)
        return data

    @cached_property
    def _steps(self) -> int:
        return self.config.total_steps(self.loader(Origin()).plan)

    def _refuse_batch_norm_with_caching(self, model: VideoLanguageModel, ranks: int) -> None:
        names = [name for name, entry in self.entries.items() if entry.split.needs_caching(ranks)]
        if names and any(
            isinstance(each, BatchNorm) and not is_frozen_norm(each) for each in model.modules()
        ):
            raise InputError(
                f"train.{names[0]}: its contrastive pool is more than the ranks hold at once, and BatchNorm "
                "would make cached gradients wrong. Freeze the encoder, or lower contrastive_pool."
            )

    def describe(self, folder: Path) -> None:
        self._description.write(folder)


def _open(config: PretrainConfig, section: str, problems: Problems) -> dict[str, MediaDataset]:
    datasets = {}
    for name, entry in getattr(config, section).items():
        with problems.at(section, name, "data"):
            datasets[name] = MediaDataset(entry.data, entry.captions)
    return datasets


def _codebook(given: Path | None, stored: PretrainDescription | None) -> bytes | None:
    contents = given.read_bytes() if given and given.is_file() else None
    if stored and stored.codebook and contents not in (None, stored.codebook):
        raise InputError(
            f"targets.vq.codebook: {given} is not the one that this run has learned to predict. Put back a "
            f"copy of {stored.preprocessing.targets.vq.codebook}, or set another `output` to start a new run."
        )
    return contents or (stored and stored.codebook) or None


def _presentation(entry: PretrainEntry, dataset: MediaDataset | None, crop: Crop) -> Presentation:
    return Presentation(
        frames=entry.frames or (_FRAMES_IF_UNOPENED if dataset is None else dataset.usual_frames),
        objectives=entry.objectives,
        form=text_form(entry.objectives),
        crop=entry.crop or crop,
        prompt=entry.prompt,
        key_frames=entry.key_frames,
    )
