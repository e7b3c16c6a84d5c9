"""metaloom: a multi-task pretraining engine. The names here are its whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metaloom.datasets.clips import ClipSampling
    from metaloom.datasets.errors import BadSampleError, InputError, RunError
    from metaloom.datasets.loader import Entry, MetaLoader, MicroBatch
    from metaloom.datasets.tokenizer import Tokenizer
    from metaloom.datasets.tsv_dataset import TsvDataset
    from metaloom.datasets.video_text import VideoTextSource
    from metaloom.engine.config import RunConfig, TrainEntry
    from metaloom.engine.descriptions import reading_description, write_description
    from metaloom.engine.evaluation import Evaluator, Scores, Validation
    from metaloom.engine.exports import read_weights
    from metaloom.engine.problems import Problems
    from metaloom.engine.settings import ConfigPath, Settings
    from metaloom.engine.task import Task
    from metaloom.engine.trained import Prediction, Trained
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
    "datasets.clips": ["ClipSampling"],
    "datasets.errors": ["BadSampleError", "InputError", "RunError"],
    "datasets.loader": ["Entry", "MetaLoader", "MicroBatch"],
    "datasets.tokenizer": ["Tokenizer"],
    "datasets.tsv_dataset": ["TsvDataset"],
    "datasets.video_text": ["VideoTextSource"],
    "engine.config": ["RunConfig", "TrainEntry"],
    "engine.descriptions": ["reading_description", "write_description"],
    "engine.evaluation": ["Evaluator", "Scores", "Validation"],
    "engine.exports": ["read_weights"],
    "engine.problems": ["Problems"],
    "engine.settings": ["ConfigPath", "Settings"],
    "engine.task": ["Task"],
    "engine.trained": ["Prediction", "Trained"],
    "tools.api": ["evaluate", "load", "train"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"metaloom.{module}"), name)
    raise AttributeError(f"module 'metaloom' has no attribute '{name}'")
