"""A text for each clip, and what the model attended to."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from metaloom.errors import RunError
from metaloom.models.tasks.motion.builder import Description
from metaloom.models.tasks.motion.config import Decoding
from metaloom.models.tasks.motion.model import MotionModel, Reading


class Written(NamedTuple):
    text: str
    gate: np.ndarray
    """[T, 22], from 0 to 1: how much of each joint the global branch takes, in each frame that was read."""
    graphs: np.ndarray
    """[4, from, to]: the links that the model drew between this clip's joints."""
    peak_frames: np.ndarray
    """[22]: for each joint, the frame of the segment that gave its token the most channels."""

    def arrays(self) -> dict[str, np.ndarray]:
        return {"gate": self.gate, "graphs": self.graphs, "peak_frames": self.peak_frames}


def write_texts(
    model: MotionModel, reading: Reading, lengths: list[int], description: Description, decoding: Decoding
) -> list[Written]:
    if not reading.memory.isfinite().all():
        raise RunError("The model's output is not finite. Check the coordinates' scale, and avoid fp16.")
    tokenizer, how = description.tokenizer, description.procedure
    opening = tokenizer.opening(how.prefix)
    texts = model.continuations(reading.memory, opening, tokenizer.end_id, how.max_tokens, decoding)
    gates, graphs = reading.encoded.gates[0].split(lengths), reading.encoded.graphs[0]
    return [
        Written(tokenizer.decode(ids), _array(gate), _array(graph), _peak_frames(clip) * how.frame_step)
        for ids, gate, graph, clip in zip(texts, gates, graphs, reading.compared.split(lengths), strict=True)
    ]


def _array(values: Tensor) -> np.ndarray:
    return values.float().contiguous().cpu().numpy()


def _peak_frames(features: Tensor) -> np.ndarray:
    """From [T, 22, C]. A channel that never varies counts for every frame alike."""
    return (features == features.amax(0)).sum(-1).argmax(0).cpu().numpy()
