"""All that a saved motion model needs, beside its weights, to be used offline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors
import safetensors.numpy
from torch import nn

from metaloom.datasets.files.text import read_text
from metaloom.datasets.motion.files import Experts, read_records
from metaloom.datasets.motion.tokenizer import T5Tokenizer
from metaloom.engine.config.settings import Settings
from metaloom.engine.descriptions import reading_description, write_description
from metaloom.errors import InputError
from metaloom.models.pretrained.hub import build_from_config, load_pretrained
from metaloom.models.tasks.motion.config import Lora
from metaloom.models.tasks.motion.data import MotionClips, Segment
from metaloom.models.tasks.motion.encoder import GraphEncoder
from metaloom.models.tasks.motion.model import MotionModel
from metaloom.models.tasks.motion.source import MotionSource

TOKENIZER, _EXPERTS = "tokenizer.json", "experts.safetensors"
_T5_CLASS = "AutoModelForSeq2SeqLM"


class Architecture(Settings):
    t5: dict[str, Any]
    """Its config.json."""
    trunk: tuple[int, ...]
    branch: tuple[int, ...]
    encoder_dropout: float
    bridge_dropout: float
    lora: Lora | None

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
        return MotionModel(encoder, t5, self.bridge_dropout)


class Procedure(Settings):
    """How a model's inputs are made."""

    segment: Segment
    frame_step: int
    prefix: str
    max_tokens: int


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    procedure: Procedure
    tokenizer: T5Tokenizer
    experts: Experts
    baseline: str = ""
    """The training sentence that scores best when it is given for every training clip."""

    def labelled_clips(self, path: Path, augmented: bool, segment: Segment | None = None) -> MotionClips:
        keys = ("labels", "augmented_labels") if augmented else ("labels",)
        segment = segment or self.procedure.segment
        return MotionClips(read_records(path), str(path), self.experts, segment, keys)

    def source(self, clips: MotionClips, labels: Literal["all", "random", "together"]) -> MotionSource:
        how = self.procedure
        return MotionSource(clips, self.tokenizer, how.prefix, how.max_tokens, how.frame_step, labels)

    def write(self, folder: Path) -> None:
        (folder / TOKENIZER).write_text(self.tokenizer.definition, encoding="utf-8")
        if self.experts:
            # By number, because a motion type may be any text.
            clips = {str(number): clip.copy() for number, clip in enumerate(self.experts.values())}
            (folder / _EXPERTS).write_bytes(safetensors.numpy.save(clips))
        values = {
            "architecture": self.architecture.model_dump(mode="json"),
            "procedure": self.procedure.model_dump(mode="json"),
            "experts": list(self.experts),
            "baseline": self.baseline,
        }
        write_description(folder, "motion", values)

    @classmethod
    def read(cls, folder: Path) -> "Description":
        with reading_description(folder, "motion") as values:
            try:
                clips = safetensors.numpy.load_file(folder / _EXPERTS) if values["experts"] else {}
            except (OSError, safetensors.SafetensorError):
                raise InputError(
                    f"{folder / _EXPERTS} is missing or damaged. Copy the model again."
                ) from None
            return cls(
                Architecture(**values["architecture"]),
                Procedure(**values["procedure"]),
                T5Tokenizer(read_text(folder / TOKENIZER), str(folder / TOKENIZER)),
                {kind: clips[str(number)] for number, kind in enumerate(values["experts"])},
                values["baseline"],
            )
