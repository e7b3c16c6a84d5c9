"""Whether a dataset has the kind of text that a job wants from it, judged from a few of its samples."""

import contextlib

from metaloom.datasets.captions.caption import Caption
from metaloom.datasets.spreading import at_most
from metaloom.datasets.storage.dataset import TsvDataset
from metaloom.errors import BadSampleError

_SAMPLES = 200
_WHAT = {
    "text": "captions",
    "label": "class labels",
    "choice": "questions with options",
    "answer": "open answers",
}


def some_captions(dataset: TsvDataset) -> list[Caption]:
    captions = []
    for index in at_most(_SAMPLES, len(dataset)):
        with contextlib.suppress(BadSampleError):
            captions.append(dataset.sample(index).caption)
    return captions


def has(captions: list[Caption], field: str) -> bool:
    return any(getattr(caption, field) not in (None, "") for caption in captions)


def lacking(dataset: TsvDataset, captions: list[Caption], field: str, needed_by: str) -> list[str]:
    """A problem if no caption has `field`. A dataset that cannot be read at all is for lint to report."""
    if not captions or has(captions, field):
        return []
    return [f"{dataset.path} has no {_WHAT[field]}, which `{needed_by}` needs. See `metaloom data show`."]
