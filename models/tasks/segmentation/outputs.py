"""What people get for a segmented video: a table of frames, a table of segments, and a timeline."""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from metaloom.engine.evaluation.outputs import csv_file
from metaloom.errors import printable
from metaloom.models.metrics.segments import match_clusters
from metaloom.models.tasks.segmentation.segmenting import Segmentation


@dataclass(frozen=True)
class Truth:
    classes: np.ndarray
    """[T] numbers into `names`."""
    names: Sequence[str]


def video_files(key: str, found: Segmentation, truth: Truth | None, picture: bool) -> dict[str, bytes]:
    frames = np.arange(len(found.clusters))
    columns: dict[str, Sequence[object]] = {
        "frame": frames.tolist(),
        "error": _cells(found.error),
        "similarity": _cells(found.similarity),
        "change": _cells(found.change),
        "boundary": np.isin(frames, found.boundaries).astype(int).tolist(),
        "cluster": found.clusters.tolist(),
    }
    if truth:
        names = {
            own: truth.names[true] for own, true in match_clusters(found.clusters, truth.classes).items()
        }
        columns["matched"] = [names.get(own, "") for own in found.clusters.tolist()]
        columns["label"] = [truth.names[true] for true in truth.classes.tolist()]
    segments = found.segments
    files = {
        f"{key}.frames.csv": csv_file(list(columns), zip(*columns.values(), strict=True)),
        f"{key}.segments.csv": csv_file(list(segments[0]), (list(row.values()) for row in segments)),
    }
    return files | ({f"{key}.timeline.png": _timeline(key, found, truth)} if picture else {})


def _cells(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else float(f"{value:.7g}") for value in values.tolist()]


def _timeline(key: str, found: Segmentation, truth: Truth | None) -> bytes:
    """The signal and its boundaries, over bands of colour. A cluster has the colour of its matched class."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    pairs = match_clusters(found.clusters, truth.classes) if truth else {}
    classes = list(dict.fromkeys(truth.classes.tolist())) if truth else []
    spare = [own for own in np.unique(found.clusters).tolist() if own not in pairs]
    names = [truth.names[true] for true in classes if truth] + [f"cluster {own}" for own in spare]
    numbers = {own: classes.index(true) for own, true in pairs.items()}
    numbers |= {own: number for number, own in enumerate(spare, len(classes))}
    bands = {"found": [numbers[own] for own in found.clusters.tolist()]}
    if truth:
        bands["labels"] = [classes.index(true) for true in truth.classes.tolist()]
    palette = colormaps["tab10"] if len(names) <= 10 else colormaps["turbo"].resampled(len(names))

    figure = Figure(figsize=(10, 3 + 0.22 * math.ceil(len(names) / 5)), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[3, len(bands)])
    above.plot(found.change, color="0.25", linewidth=0.8)
    above.vlines(found.boundaries, 0, 1, color="tab:red", linewidth=0.8, linestyle="dashed")
    above.set_title(printable(key), parse_math=False)
    above.set_ylabel("change")
    extent = (0, len(found.clusters), len(bands), 0)
    below.imshow(palette(np.array(list(bands.values()))), aspect="auto", interpolation="none", extent=extent)
    below.hlines(range(1, len(bands)), 0, len(found.clusters), color="white", linewidth=3)
    below.set_yticks(np.arange(len(bands)) + 0.5, list(bands))
    below.set_xlabel("frame")
    patches = [Patch(color=palette(number)) for number in range(len(names))]
    legend = figure.legend(patches, map(printable, names), loc="outside lower center", ncols=5, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # Of letters that the font lacks.
        figure.savefig(file, format="png")
    return file.getvalue()
