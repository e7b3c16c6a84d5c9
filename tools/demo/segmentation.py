"""The demo of segmentation: each action circles a point of its own in feature space, at its own speed.

Frames differ about as much within an action as across a boundary, so finding one takes knowing the motions.
"""

from pathlib import Path

import numpy as np

from metaloom.datasets.sampling import keyed_rng

BASELINE = "baseline"
_ACTIONS = ("reach", "pour", "stir", "wipe")
_FEATURES = 16


def write_data(folder: Path, train: int = 64, val: int = 16) -> None:
    """Only the held-out videos get labels."""
    centres, across, along = keyed_rng("actions").normal(size=(3, len(_ACTIONS), _FEATURES))
    speeds = np.linspace(0.9, 2.1, len(_ACTIONS))
    (folder / "val" / "groundTruth").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train), ("val", val)):
        (folder / split / "features").mkdir(parents=True, exist_ok=True)
        for number in range(count):
            rng, key = keyed_rng("video", split, number), f"{split}{number:04d}"
            order = rng.permutation(len(_ACTIONS))
            order = np.append(order, order[rng.integers(2)])  # One comes back, for clustering to recognise.
            actions = np.repeat(order, rng.integers(25, 70, size=len(order)))
            angles = (rng.uniform(0, 2 * np.pi) + np.cumsum(speeds[actions]))[:, None]
            features = (
                0.5 * centres[actions] + across[actions] * np.cos(angles) + along[actions] * np.sin(angles)
            )
            features += rng.normal(scale=0.1, size=features.shape)
            np.save(folder / split / "features" / key, features.astype(np.float32))
            if split == "val":
                lines = "".join(f"{_ACTIONS[action]}\n" for action in actions)
                (folder / split / "groundTruth" / f"{key}.txt").write_text(lines)


def baselines(scores: dict[str, float], model: Path) -> dict[str, float | None]:
    equal = {name: scores[f"equal_{name}"] for name in ("mof", "iou", "f1", "boundary_f1")}
    return {"prediction_loss": scores["neighbours_loss"], **equal}


def next_command(run: Path, data: Path) -> list[str]:
    video = data / "val" / "features" / "val0000.npy"
    return ["predict", str(run), str(video), "--out", str(run.parent / "predictions")]
