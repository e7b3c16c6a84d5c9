"""The demo of colorization: drawn landscapes, whose colours follow from texture and place."""

import logging
from pathlib import Path

import numpy as np
from PIL import Image

from metaloom.datasets.sampling import keyed_rng
from metaloom.models.tasks.colorization.evaluation import METRICS

logger = logging.getLogger("metaloom")

BASELINE = "left grey"
_HEIGHT, _WIDTH = 96, 128
_SKY, _GRASS, _WATER = (120, 170, 235), (80, 160, 60), (40, 140, 170)
_SUN, _BRICK = (255, 225, 90), (200, 85, 60)


def write_data(folder: Path, train: int = 400, val: int = 48) -> None:
    logger.info("Drawing %d landscapes.", train + val)
    for split, count in (("train", train), ("val", val)):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            _landscape(keyed_rng(split, number)).save(folder / split / f"{number:04d}.jpg", quality=95)
    _landscape(keyed_rng("grey"), scale=4).convert("L").save(folder / "grey.png")


def baselines(scores: dict[str, float], model: Path) -> dict[str, float | None]:
    return {name: scores[f"grey_{name}"] for name in METRICS}


def next_command(run: Path, data: Path) -> list[str]:
    return ["predict", str(run), str(data / "grey.png"), "--out", str(data.parent / "coloured")]


def _landscape(rng: np.random.Generator, scale: int = 1) -> Image.Image:
    """Each thing's brightness varies, so that a grey level alone does not give its colour away."""
    down, across = np.mgrid[: _HEIGHT * scale, : _WIDTH * scale] / (_HEIGHT * scale)
    horizon, house, sun = rng.uniform(0.45, 0.7), rng.uniform(0.2, 1.1), rng.uniform(0.1, 1.2)
    ground = down > horizon + 0.05 * np.sin(4 * across + rng.uniform(0, 6))
    tufts = np.kron(rng.normal(size=(_HEIGHT // 4, _WIDTH // 4)), np.ones((4 * scale, 4 * scale)))
    walls = (abs(across - house) < rng.uniform(0.12, 0.25)) & (abs(down - horizon) < rng.uniform(0.1, 0.2))
    things = [
        (down >= 0, _SKY, 0.3 * down),
        (np.hypot(down - 0.18, across - sun) < rng.uniform(0.08, 0.15), _SUN, 0.2 + 0 * down),
        (ground, _GRASS, 0.15 * tufts) if rng.random() < 0.6 else (ground, _WATER, 0.2 * np.sin(50 * down)),
        (walls, _BRICK, 0.2 * np.sin(40 * across)),
    ]
    pixels = np.zeros((*down.shape, 3))
    for place, colour, texture in things:
        pixels[place] = np.outer(rng.uniform(0.7, 1.0) + texture[place], colour)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
