"""Scores one video's clusters against its classes, as TW-FINCH does (Sarfraz et al. 2021)."""

import numpy as np


def changes(labels: np.ndarray) -> np.ndarray:
    """The frames whose label differs from the one before."""
    return np.flatnonzero(labels[1:] != labels[:-1]) + 1


def match_clusters(clusters: np.ndarray, classes: np.ndarray) -> dict[int, int]:
    """The one-to-one pairs of cluster and class that share the most frames. Both arguments are [T]."""
    from scipy.optimize import linear_sum_assignment

    own, own_numbers = np.unique(clusters, return_inverse=True)
    true, true_numbers = np.unique(classes, return_inverse=True)
    overlap = np.zeros((len(own), len(true)), dtype=np.int64)
    np.add.at(overlap, (own_numbers, true_numbers), 1)
    rows, columns = linear_sum_assignment(overlap, maximize=True)
    return dict(zip(own[rows].tolist(), true[columns].tolist(), strict=True))


def frame_scores(clusters: np.ndarray, classes: np.ndarray, wanted: int) -> dict[str, float]:
    """In percent. IoU divides by the `wanted` clusters; in F1, a spare class or cluster counts as a zero."""
    pairs = match_clusters(clusters, classes).items()
    both = np.array([np.sum((clusters == own) & (classes == true)) for own, true in pairs])
    sizes = np.array([np.sum(clusters == own) + np.sum(classes == true) for own, true in pairs])
    return {
        "mof": 100 * float(both.sum()) / len(classes),
        "iou": 100 * float(np.sum(both / (sizes - both))) / wanted,
        "f1": 100 * float(np.sum(2 * both / sizes)) / max(len(np.unique(clusters)), len(np.unique(classes))),
    }


def boundary_scores(found: np.ndarray, true: np.ndarray, tolerance: int) -> dict[str, float]:
    """In percent, from two sorted lists of frames. A pair is one of each, at most `tolerance` apart."""
    hits = candidate = 0
    for frame in found:  # On a line, always taking the earliest free partner makes the most pairs.
        candidate = max(candidate, int(np.searchsorted(true, frame - tolerance)))
        if candidate < len(true) and true[candidate] <= frame + tolerance:
            hits, candidate = hits + 1, candidate + 1

    def percent(part: int, whole: int) -> float:
        return 100 * part / whole if whole else 100.0 * (len(found) == len(true))

    return {
        "boundary_precision": percent(hits, len(found)),
        "boundary_recall": percent(hits, len(true)),
        "boundary_f1": percent(2 * hits, len(found) + len(true)),
    }
