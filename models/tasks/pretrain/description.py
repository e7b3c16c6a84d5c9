"""A stored video-language model, or a public dual encoder that is read as if it were one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.video_text.feature_cache import FeatureCache
from metaloom.datasets.video_text.source import VideoTextSource
from metaloom.datasets.video_text.tokenizer import Tokenizer, read_definition
from metaloom.engine.checkpoint.exports import DESCRIPTION
from metaloom.errors import InputError
from metaloom.models.encoders.dual_encoder import DualEncoder, dual_encoder_tensors
from metaloom.models.encoders.library import LibraryVision
from metaloom.models.encoders.prompts import PromptsConfig
from metaloom.models.pretrained.exported import PROCESSOR, exported_inputs
from metaloom.models.pretrained.hub import is_model_name, read_config
from metaloom.models.pretrained.weights import take_weights
from metaloom.models.saved import Description, chosen_model, with_saved_weights
from metaloom.models.tasks.pretrain import library
from metaloom.models.tasks.pretrain.model.architecture import Architecture
from metaloom.models.tasks.pretrain.model.heads import ContrastHeadConfig
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel
from metaloom.models.tasks.pretrain.objectives.contrast import ContrastiveConfig
from metaloom.models.tasks.pretrain.objectives.settings import needs_of
from metaloom.models.tasks.pretrain.preprocessing import Preprocessing, Presentation

_TOKENIZERS = {
    "text": "tokenizer.json",
    "text_tower": "tower_tokenizer.json",
    "decoder": "decoder_tokenizer.json",
}
_CODEBOOK = "codebook.safetensors"
_VIDEO_FRAMES = 4
_PROMPTED_SHORTLIST = 32


class PretrainDescription(Description):
    task = "pretrain"
    architecture: Architecture
    preprocessing: Preprocessing
    tokenizers: dict[str, Tokenizer] = Field(exclude=True)
    """By the name of each one's encoder."""
    codebook: bytes | None = Field(default=None, exclude=True)
    """It is held here, because its file may be gone by the time of a save."""

    @property
    def tokenizer(self) -> Tokenizer:
        return joined_tokenizers(self.tokenizers)

    def source(
        self, dataset: MediaDataset, shown: Presentation, features: FeatureCache | None = None
    ) -> VideoTextSource:
        source = self.preprocessing.source(dataset, self.tokenizer, shown, features)
        if not any(each.whole_caption for each in needs_of(shown.objectives)):
            return source
        self.architecture.decoder.check_room(shown.frames)
        return replace(source, decoder=(self.tokenizers["decoder"], self.architecture.decoder.max_tokens))

    @property
    def first_choices(self) -> dict[str, Any]:
        """How it ranks until a validation has chosen. A public model that scores pairs does so by that."""
        is_trained = any(entry.objectives for entry in self.preprocessing.entries)
        if is_trained or "prompts" not in self.architecture.heads:
            return {"shortlist": 0}
        return {"shortlist": _PROMPTED_SHORTLIST, "rerank_by": "vtm"}

    def require(self, head: str, objective: str) -> None:
        if head not in self.architecture.heads:
            raise InputError(
                f"This model was not trained with `{objective}`. Fine-tune it with that objective first."
            )

    def check_inputs(self, size: int | None, max_tokens: int | None) -> None:
        self.preprocessing.check_size(size)
        if size and size != self.preprocessing.size:
            self.architecture.vision.check_size(size)
        self.architecture.check_length(max_tokens or self.preprocessing.max_tokens)

    def values(self) -> dict[str, Any]:
        values = super().values()
        values["preprocessing"]["targets"]["vq"]["codebook"] = _CODEBOOK if self.codebook else None
        return values

    def files(self) -> dict[str, bytes]:
        files = {_TOKENIZERS[name]: each.definition.encode() for name, each in self.tokenizers.items()}
        return files | ({_CODEBOOK: self.codebook} if self.codebook else {})

    @classmethod
    def from_files(cls, folder: Path, values: dict[str, Any]) -> dict[str, Any]:
        vq, architecture = values["preprocessing"]["targets"]["vq"], Architecture(**values["architecture"])
        vq["codebook"] = codebook = folder / _CODEBOOK if vq["codebook"] == _CODEBOOK else None
        paths = {name: folder / _TOKENIZERS[name] for name in architecture.readers}
        return {
            "tokenizers": {
                name: architecture.readers[name].tokenizer(read_definition(path), str(path))
                for name, path in paths.items()
            },
            "codebook": codebook.read_bytes() if codebook and codebook.is_file() else None,
        }

    @classmethod
    def of_public(cls, name: str) -> "PretrainDescription":
        """Reads small files only."""
        library.refuse_library_model(name, "trained")
        public = DualEncoder.read(name)
        family, frames = public.family, public.vision.own_frames or _VIDEO_FRAMES
        contrast = ContrastHeadConfig(
            width=public.width,
            has_bias=family.has_bias,
            projects=family.projects,
            text_norm=family.text_norm,
            lowest_temperature=family.lowest_temperature,
        )
        parts = {"vision": public.vision, "text_tower": public.text, "heads.contrast": contrast}
        if family.has_prompts:
            parts["heads.prompts"] = PromptsConfig()
        return cls(
            architecture=Architecture(parts=parts, embedding_width=public.width, source=public.source),
            preprocessing=Preprocessing(
                size=public.geometry.size,
                max_tokens=public.max_tokens,
                entries=(Presentation(frames=frames, objectives=(), crop=public.geometry.crop),),
                patch=public.vision.patch,
                resample=public.geometry.resample,
                contrastive=ContrastiveConfig(loss="sigmoid" if family.has_bias else "softmax"),
            ),
            tokenizers={"text_tower": public.tokenizer},
        )._as_exported(name)

    def _as_exported(self, name: str) -> "PretrainDescription":
        """A transformers export of ours also has its time, and how training showed images and videos."""
        if not (inputs := exported_inputs(name)):
            return self
        try:
            vision = self.architecture.vision.adapted(0, None, int(read_config(name)["temporal_layers"]))
            shown = [{key: each[key] for key in ("frames", "crop", "prompt")} for each in inputs]
            entries = tuple(Presentation(objectives=(), **each) for each in shown)
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{name}: its config.json or {PROCESSOR} is damaged. Copy it again.") from None
        architecture = self.architecture.with_parts({"vision": vision})
        preprocessing = self.preprocessing.model_copy(update={"entries": entries})
        return self.model_copy(update={"architecture": architecture, "preprocessing": preprocessing})


def joined_tokenizers(tokenizers: dict[str, Tokenizer]) -> Tokenizer:
    """One that reads a text for all encoders. Where there is fusion, the words that can be hidden are its."""
    first = "text" if "text" in tokenizers else "text_tower"
    return tokenizers[first].beside({k: v for k, v in tokenizers.items() if k not in (first, "decoder")})


def read_model(path: Path, last: bool = False) -> tuple[Path, PretrainDescription]:
    """What MODEL stands for, with the folder or name that its weights are under."""
    path = chosen_model(path, last)
    if not is_model_name(path):
        return path, PretrainDescription.read(path)
    if found := library.find_library_model(str(path)):
        return path, PretrainDescription(**library.description_fields(found, _VIDEO_FRAMES))
    return path, PretrainDescription.of_public(str(path))


def load_weights(path: Path, description: PretrainDescription) -> VideoLanguageModel:
    """In evaluation mode, on the CPU."""
    model = VideoLanguageModel(description.architecture).eval()
    if isinstance(model.vision, LibraryVision):
        return library.with_own_width(model)
    if (path / DESCRIPTION).exists():
        return with_saved_weights(model, path)
    tensors = dual_encoder_tensors(str(path))
    take_weights(model, tensors, source=str(path), assign=True, fix="Download it again.")
    return model


def load_model(path: Path, last: bool = False) -> tuple[VideoLanguageModel, PretrainDescription]:
    folder, description = read_model(path, last)
    return load_weights(folder, description), description
