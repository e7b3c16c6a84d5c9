"""One dataset with the evaluations chosen for it, used alike by training and by `metaloom eval`."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from statistics import fmean

from metaloom.datasets.captions.caption import Caption
from metaloom.datasets.captions.class_names import ClassNames
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.storage.lint import start_up_errors
from metaloom.datasets.video_text.feature_cache import FeatureCache
from metaloom.datasets.video_text.gallery import GallerySource, gallery_items
from metaloom.datasets.video_text.source import has, lacking, some_captions
from metaloom.datasets.video_text.tokenizer import Tokenizer, Tokens
from metaloom.engine.evaluation.evaluator import (
    Evaluator,
    ReportExample,
    Scores,
    Validation,
    nothing_to_evaluate,
)
from metaloom.errors import InputError
from metaloom.models.metrics.retrieval import RANK_METRICS, RECALLS, retrieval_examples
from metaloom.models.tasks.pretrain.evaluation import zero_shot
from metaloom.models.tasks.pretrain.evaluation.config import EvaluationSettings
from metaloom.models.tasks.pretrain.evaluation.examples import masked_examples
from metaloom.models.tasks.pretrain.evaluation.objectives import evaluate_objectives
from metaloom.models.tasks.pretrain.evaluation.scoring import GalleryScorer
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel
from metaloom.models.tasks.pretrain.model.saved import PreprocessingConfig
from metaloom.models.tasks.pretrain.objectives.registry import OBJECTIVES, needs_of, objectives_named
from metaloom.models.tasks.pretrain.objectives.targets.base import VisualTarget
from metaloom.models.vision.encoder import check_size

_FIELD_FOR = {"retrieval": "text", "classification": "label", "choice": "choice", "answer": "answer"}


class ValidationSet(Validation):
    def __init__(
        self,
        name: str,
        dataset: MediaDataset,
        settings: EvaluationSettings,
        preprocessing: PreprocessingConfig,
        tokenizer: Tokenizer,
        heads: Collection[str],
        teachers: Mapping[str, VisualTarget],
        features: FeatureCache | None = None,
    ) -> None:
        """Settles what the settings leave open. Raises InputError if the model or the data cannot do it.

        `teachers` may be filled in later, before the first evaluation.
        """
        self.name, self.dataset, self.features = name, dataset, features
        self._settings, self._tokenizer, self._teachers = settings, tokenizer, teachers
        self.preprocessing = preprocessing.model_copy(
            update=settings.model_dump(include={"size", "max_tokens"}, exclude_none=True)
        )
        check_size(self.preprocessing.size, preprocessing.patch)
        captions = some_captions(dataset)
        self._kinds = set(settings.evaluate or _suitable_kinds(captions, settings, heads))
        form = next((kind for kind in ("choice", "answer") if kind in self._kinds), "caption")
        usage = preprocessing.usage_for(dataset.is_images, form)
        usage = usage.model_copy(
            update=settings.model_dump(include={"frames", "crop", "prompt"}, exclude_none=True)
        )
        fitting = [name for name in usage.objectives if OBJECTIVES[name].needs.frames <= usage.frames]
        objectives = settings.objectives or tuple(fitting) if "objectives" in self._kinds else ()
        self.usage = usage.model_copy(update={"objectives": objectives if form == "caption" else (form,)})
        self._classes = ClassNames.read(settings.classes) if settings.classes else None
        if problems := list(self._problems(captions, heads)):
            raise InputError(*problems)

    def _problems(self, captions: list[Caption], heads: Collection[str]) -> Iterator[str]:
        kinds, settings, objectives = self._kinds, self._settings, self.usage.objectives
        if not len(self.dataset):
            yield f"{self.dataset.path} has no samples."
        for kind in sorted(kinds & _FIELD_FOR.keys()):
            yield from lacking(self.dataset, captions, _FIELD_FOR[kind], kind)
        if len(kinds) > 1 and kinds & {"choice", "answer"}:
            yield "`choice` and `answer` each need a validation set of their own."
        if kinds & {"retrieval", "classification"} and not {"match", "contrast"} & set(heads):
            yield "retrieval and classification need a model trained with `vtm` or `vtc`."
        if kinds == {"objectives"} and not objectives:
            yield "the model was not last trained on captions, so name the ones to measure in `objectives`."
        if "classification" in kinds and not self._classes:
            yield "classification needs `classes`, a file of class names."
        if any("{}" not in template for template in settings.templates):
            yield "every template needs `{}` where the class name goes."
        if self.features and settings.clips > 1:
            yield "`cache` holds one clip of each video; turn it off to use `clips`."
        for objective in objectives_named(objectives):
            if objective.head not in heads:
                yield f"the model has no head for `{objective.name}`. Leave it out, or train with it."
            yield from objective.problems(self.usage.frames, self.preprocessing.masks)

    def metric_names(self) -> list[str]:
        objectives = objectives_named(self.usage.objectives)
        names = ["score", *(f"{each.name}_{figure}" for each in objectives for figure in each.figures)]
        names += RANK_METRICS if "retrieval" in self._kinds else []
        return [*names, *(zero_shot.METRICS if "classification" in self._kinds else ())]

    def check_files(self) -> list[str]:
        return start_up_errors([self.dataset.path])

    def evaluate(self, model: VideoLanguageModel, evaluator: Evaluator) -> Scores:
        preprocessing, usage, indices = self.preprocessing, self.usage, self._indices()
        scores = Scores(
            protocol={"size": preprocessing.size, "max_tokens": preprocessing.max_tokens}
            | usage.model_dump(exclude={"objectives"})
            | self._settings.model_dump(include={"captions", "limit", "batch"})
        )
        if usage.objectives:
            # The cache holds unmasked frames, and for paragraphs whole videos instead of each caption's span.
            masks_patches = any(needs.masked_patches for needs in needs_of(usage.objectives))
            uses_cache = not (masks_patches or self._settings.paragraphs)
            features = self.features if uses_cache else None
            source = preprocessing.source(self.dataset, self._tokenizer, usage, features)
            for teacher in self._teachers.values():
                teacher.to(evaluator.machine.device)
            forward = preprocessing.forward_pass(source, usage, self._teachers)
            scores.add(
                evaluate_objectives(
                    self.name, model, forward, source, indices, self._settings.batch, evaluator
                )
            )
        if self._kinds & {"retrieval", "classification"}:
            scores.add(self._rank(model, indices, evaluator))

        if scores.unreadable and not scores.values:
            raise nothing_to_evaluate(self.name, scores.unreadable)
        scores.leave_out(self.name, scores.unreadable)
        scores.values["score"] = self._headline(scores.values)
        return scores

    def examples(
        self, model: VideoLanguageModel, evaluator: Evaluator, scores: Scores
    ) -> list[ReportExample]:
        source = self.preprocessing.source(self.dataset, self._tokenizer, self.usage, features=None)
        forward = self.preprocessing.forward_pass(source, self.usage, self._teachers)
        unreadable = {bad.index for bad in scores.unreadable}
        indices = [index for index in self._indices() if index not in unreadable]
        masked = masked_examples(self.name, model, forward, source, indices, evaluator)
        return masked + evaluator.ranks.on_first(lambda: retrieval_examples(self.dataset, indices, scores))

    def _rank(self, model: VideoLanguageModel, indices: list[int], evaluator: Evaluator) -> Scores:
        settings, tokenizer = self._settings, self._tokenizer
        items, unreadable = gallery_items(self.name, self.dataset, indices, whole_media=settings.paragraphs)
        source = GallerySource(
            self.dataset,
            {item.index: item for item in items},
            self.preprocessing.sampling(self.usage),
            settings.clips,
            self.features,
        )
        scorer = GalleryScorer(model, evaluator, settings, self.preprocessing.matching.temperature)
        scorer.encode_gallery(self.name, source)
        reasons = {bad.index: bad for bad in scorer.unreadable}
        lost = [
            replace(reasons[item.index], index=i)
            for item in items
            if item.index in reasons
            for i in item.indices
        ]
        scores = Scores(unreadable=unreadable + lost)

        def encode(text: str) -> Tokens:
            return tokenizer.encode(text, self.preprocessing.max_tokens, self.usage.prompt)

        if scorer.items and "retrieval" in self._kinds:
            scores.add(zero_shot.retrieve(scorer, settings, tokenizer, encode))
        if scorer.items and "classification" in self._kinds and self._classes:
            scores.add(zero_shot.classify(scorer, self._classes, settings.templates, tokenizer, encode))
        scores.protocol |= scorer.protocol()
        return scores

    def _indices(self) -> list[int]:
        if self._settings.limit is None:
            return list(range(len(self.dataset)))
        seen: set[int] = set()
        indices = []
        for index in range(len(self.dataset)):
            seen.add(self.dataset.media_of(index))
            if len(seen) > self._settings.limit:
                break
            indices.append(index)
        return indices

    def _headline(self, values: Mapping[str, float]) -> float:
        """The mean recall or the accuracy in percent; failing those, the weighted loss, negated."""
        if RECALLS[0] in values:
            return fmean(values[key] for key in RECALLS)
        for key in ("class_accuracy", "choice_accuracy", "answer_accuracy"):
            if key in values:
                return 100 * values[key]
        weights = {
            f"{name}_loss": self.preprocessing.loss_weights.get(name, 1) for name in self.usage.objectives
        }
        losses = [weight * values[key] for key, weight in weights.items() if key in values]
        return -sum(losses) if losses else math.nan


def _suitable_kinds(
    captions: list[Caption], settings: EvaluationSettings, heads: Collection[str]
) -> list[str]:
    for kind in ("choice", "answer"):
        if has(captions, kind):
            return [kind]
    kinds = ["classification"] if settings.classes else []
    if has(captions, "text") or not kinds:
        kinds += ["objectives", "retrieval"] if {"match", "contrast"} & set(heads) else ["objectives"]
    return kinds
