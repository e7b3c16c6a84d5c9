"""metaloom: a multi-task pretraining engine. The names here are its whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metaloom.datasets.loader.metaloader import Entry, MetaLoader, MicroBatch
    from metaloom.datasets.media.clips import ClipSampling
    from metaloom.datasets.storage.dataset import TsvDataset
    from metaloom.datasets.video_text.source import VideoTextSource
    from metaloom.datasets.video_text.tokenizer import Tokenizer
    from metaloom.engine.checkpoint.exports import read_weights, reading_description, write_description
    from metaloom.engine.config.reading import Problems
    from metaloom.engine.config.run import RunConfig, TrainEntry
    from metaloom.engine.config.settings import ConfigPath, Settings
    from metaloom.engine.evaluation.evaluator import Evaluator, Scores, Validation
    from metaloom.engine.task import Prediction, Task, Trained
    from metaloom.errors import BadSampleError, InputError, RunError
    from metaloom.tools.api import evaluate, load, train

__all__ = [
    "BadSampleError",
    "ClipSampling",
    "ConfigPath",
    "Entry",
    "Evaluator",
    "InputError",
    "MetaLoader",
    "MicroBatch",
    "Prediction",
    "Problems",
    "RunConfig",
    "RunError",
    "Scores",
    "Settings",
    "Task",
    "Tokenizer",
    "TrainEntry",
    "Trained",
    "TsvDataset",
    "Validation",
    "VideoTextSource",
    "evaluate",
    "load",
    "read_weights",
    "reading_description",
    "train",
    "write_description",
]

# Imported on first use, so that commands which need no model do not wait for torch.
_MODULES = {
    "datasets.media.clips": ["ClipSampling"],
    "errors": ["BadSampleError", "InputError", "RunError"],
    "datasets.loader.metaloader": ["Entry", "MetaLoader", "MicroBatch"],
    "datasets.video_text.tokenizer": ["Tokenizer"],
    "datasets.storage.dataset": ["TsvDataset"],
    "datasets.video_text.source": ["VideoTextSource"],
    "engine.config.run": ["RunConfig", "TrainEntry"],
    "engine.checkpoint.exports": ["read_weights", "reading_description", "write_description"],
    "engine.evaluation.evaluator": ["Evaluator", "Scores", "Validation"],
    "engine.config.reading": ["Problems"],
    "engine.config.settings": ["ConfigPath", "Settings"],
    "engine.task": ["Prediction", "Task", "Trained"],
    "tools.api": ["evaluate", "load", "train"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"metaloom.{module}"), name)
    raise AttributeError(f"module 'metaloom' has no attribute '{name}'")
