"""The demo of retrieval: region features of small scenes, with English and German sentences.

No image has a German caption in training, so German is learned from the parallel corpus alone.
"""

import itertools
from pathlib import Path

import numpy as np

from metaloom.datasets.sampling import keyed_rng
from metaloom.models.tasks.retrieval.data import SentenceFile

BASELINE = "chance"

_COLOURS = {"red": "rot", "blue": "blau", "green": "grün", "white": "weiß", "black": "schwarz"}
_ANIMALS = {"dog": "Hund", "bird": "Vogel", "bear": "Bär", "frog": "Frosch", "monkey": "Affe"}
_ACTIONS = {"runs": "läuft", "sleeps": "schläft", "jumps": "springt", "eats": "frisst"}
_PLACES = {"snow": "Schnee", "forest": "Wald", "garden": "Garten", "river": "Fluss", "sand": "Sand"}
_GERMAN = _COLOURS | _ANIMALS | _ACTIONS | _PLACES
_TEMPLATES = {
    "en": ("A {0} {1} {2} in the {3}.", "In the {3}, one {0} {1} {2}"),
    "de": ("Ein {0}er {1} {2} im {3}.", "Im {3} {2} ein {0}er {1}"),
}
_REGIONS, _WIDTH = 6, 32


def write_data(folder: Path, train: int = 400, val: int = 100) -> None:
    """Every scene is another combination of words, so the held-out ones are new."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = keyed_rng("retrieval demo")
    looks = {word: rng.normal(size=_WIDTH) for word in _GERMAN}
    combinations = list(itertools.product(_COLOURS, _ANIMALS, _ACTIONS, _PLACES))
    scenes = [combinations[number] for number in rng.permutation(len(combinations))]
    for split, own in (("dev", scenes[:val]), ("train", scenes[val : val + train])):
        np.save(folder / f"{split}_ims.npy", np.stack([_regions(scene, looks, rng) for scene in own]))
        translated = [tuple(_GERMAN[word] for word in scene) for scene in own]
        for language, worded in (("en", own), ("de", translated)):
            lines = (template.format(*words) + "\n" for words in worded for template in _TEMPLATES[language])
            (folder / f"{split}_caps.{language}.txt").write_text("".join(lines), encoding="utf-8")


def _regions(scene: tuple[str, ...], looks: dict[str, np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """One for each word and some of clutter, in any order, and then padding."""
    count = rng.integers(len(scene), _REGIONS + 1)
    regions = np.zeros((_REGIONS, _WIDTH), np.float32)
    regions[:count] = 0.4 * rng.normal(size=(count, _WIDTH))
    regions[rng.permutation(count)[: len(scene)]] += [looks[word] for word in scene]
    return regions


def baselines(scores: dict[str, float], model: Path) -> dict[str, float | None]:
    one_in_all = 100 / scores["gallery"]
    return {"t2v_r1": one_in_all, "v2t_r1": one_in_all, "rsum": scores["chance_rsum"]}


def next_command(run: Path, data: Path) -> list[str]:
    """The sentence is about row 0."""
    sentence = SentenceFile(data / "dev_caps.de.txt").sentence(0)
    return ["predict", str(run), str(data / "dev_ims.npy"), f"text={sentence}"]
