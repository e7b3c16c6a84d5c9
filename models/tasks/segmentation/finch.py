"""FINCH (Sarfraz et al. 2019): clusters by linking everything to its nearest neighbour, again and again."""

import numpy as np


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
