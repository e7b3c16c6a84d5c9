"""PS-Seg: cuts a video where prediction fails, then clusters the pieces with FINCH (Sarfraz et al. 2019)."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from metaloom.models.metrics.segments import changes
from metaloom.models.tasks.segmentation.config import SegmentsConfig
from metaloom.models.tasks.segmentation.model import FramePredictor, frame_errors

_WINDOWS_AT_ONCE = 16


@dataclass(frozen=True)
class Segmentation:
    """Arrays [T] have one value per frame. Those that compare it with the frame before start with NaN."""

    error: np.ndarray
    """The mean squared error of its prediction."""
    similarity: np.ndarray
    """The cosine between its prediction and that of the frame before."""
    change: np.ndarray
    """The mix of those two, from 0 to 1, whose peaks are the boundaries."""
    boundaries: np.ndarray
    """The first frame of every piece but the first, before clustering."""
    clusters: np.ndarray

    @property
    def segments(self) -> list[dict[str, int]]:
        """The runs of one cluster, from `start` up to but not including `stop`."""
        edges = [0, *changes(self.clusters).tolist(), len(self.clusters)]
        return [{"start": a, "stop": b, "cluster": int(self.clusters[a])} for a, b in pairwise(edges)]


def predict_frames(model: FramePredictor, features: Tensor, span: int) -> Tensor:
    """A whole video's predictions [T, D], from windows of `span` frames that overlap by half.

    A window counts for less towards its edges. A hard seam between two would look like a boundary.
    """
    span = min(span, len(features))
    starts = [*range(0, len(features) - span, span // 2), len(features) - span]
    times = torch.arange(span, device=features.device)
    taper = torch.minimum(times + 1, span - times)[:, None].float()
    total, weight = torch.zeros_like(features), torch.zeros_like(features[:, :1])
    for first in range(0, len(starts), _WINDOWS_AT_ONCE):
        some = starts[first : first + _WINDOWS_AT_ONCE]
        windows = torch.stack([features[start : start + span] for start in some])
        for start, predicted in zip(some, model(windows, times.new_full([len(some)], span)), strict=True):
            total[start : start + span] += taper * predicted
            weight[start : start + span] += taper
    return total / weight


def segment(predicted: Tensor, features: Tensor, config: SegmentsConfig) -> Segmentation:
    """From a video's predicted and true frames, both [T, D]."""
    error, frames = frame_errors(predicted, features).cpu().numpy(), predicted.cpu().numpy()
    directions = unit_rows(frames)
    similarity = np.einsum("td,td->t", directions[:-1], directions[1:])
    change = config.error_weight * _scaled(error[1:]) + (1 - config.error_weight) * _scaled(-similarity)
    boundaries = strict_peaks(change, config.radius) + 1
    starts = np.append(0, boundaries)
    clusters = finch(np.add.reduceat(frames, starts, dtype=np.float64), config.clusters or len(starts))
    return Segmentation(
        error=error,
        similarity=np.insert(similarity, 0, np.nan),
        change=np.insert(change, 0, np.nan),
        boundaries=boundaries,
        clusters=np.repeat(clusters, np.diff(starts, append=len(frames))),
    )


def strict_peaks(signal: np.ndarray, radius: int) -> np.ndarray:
    """Where it is higher than all else within `radius`. Its two ends are never peaks."""
    radius = min(radius, len(signal))
    highest = sliding_window_view(np.pad(signal, radius, mode="edge"), radius).max(axis=1)
    return np.flatnonzero((signal > highest[: len(signal)]) & (signal > highest[radius + 1 :]))


def equal_segments(frames: int, count: int) -> np.ndarray:
    """The baseline's clusters [frames]."""
    return np.arange(frames) * count // frames


def _scaled(values: np.ndarray) -> np.ndarray:
    scaled: np.ndarray = (values - values.min()) / (np.ptp(values) + 1e-8)
    return scaled


def finch(sums: np.ndarray, wanted: int) -> np.ndarray:
    """A cluster for each of S segments, numbered by first appearance. Fewer than `wanted` all stay apart.

    `sums` [S, D] adds up each segment's frames. Cosines ignore scale, so it stands for their mean, and
    adding segments gives the mean over a cluster's frames.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(sums)
    clusters: np.ndarray = np.arange(count)
    while count > wanted:
        links = np.arange(count), _similarities(sums, clusters).argmax(axis=1)
        fewer, components = connected_components(coo_array((np.ones(count), links), shape=(count, count)))
        if fewer < wanted:
            break
        clusters, count = components[clusters], fewer
    for left in range(count, wanted, -1):
        kept, merged = divmod(int(_similarities(sums, clusters).argmax()), left)
        clusters = _renumbered(np.where(clusters == merged, kept, clusters))
    return _renumbered(clusters)


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    units: np.ndarray = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return units


def _similarities(sums: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """The cosines between clusters, none of which is its own neighbour."""
    totals = np.zeros((clusters.max() + 1, sums.shape[1]))
    np.add.at(totals, clusters, sums)
    directions = unit_rows(totals)
    cosines: np.ndarray = directions @ directions.T
    np.fill_diagonal(cosines, -np.inf)
    return cosines


def _renumbered(clusters: np.ndarray) -> np.ndarray:
    _, firsts, numbers = np.unique(clusters, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[numbers]
