"""The demo of pretraining: captioned pictures and videos of shapes."""

import json
import logging
from pathlib import Path

from metaloom.datasets.video_text.tokenizer import small_vocabulary
from metaloom.models.tasks.pretrain.evaluation.config import EvaluationSettings
from metaloom.models.tasks.pretrain.model.saved import Description
from metaloom.tools.commands.codebook import write_codebook
from metaloom.tools.data.pack import pack
from metaloom.tools.demo import shapes

logger = logging.getLogger("metaloom")

BASELINE = "chance"
_CODES = 64


def write_data(folder: Path, train: int = 1152, val: int = 72) -> None:
    for name, moving in (("images", False), ("videos", True)):
        logger.info("Drawing and packing %d %s.", train + val, name)
        captions = shapes.write_shapes(folder / name, moving, train, val)
        pack(
            folder / name,
            captions,
            folder / f"{name}.yaml",
            frames=shapes.FRAMES,
            size=shapes.SIZE,
            quiet=True,
        )
    (folder / "vocab.txt").write_text("\n".join(small_vocabulary(shapes.WORDS)) + "\n")
    codebook = folder / "codebook.safetensors"
    if not codebook.exists():
        write_codebook(
            [folder / "videos.train.yaml"], codebook, codes=_CODES, size=shapes.SIZE, samples=200, seed=0
        )


def baselines(scores: dict[str, float], model: Path) -> dict[str, float | None]:
    description = Description.read(model)
    shown: dict[str, float | None] = {}
    for metric in sorted(scores):
        if metric in ("t2v_r1", "v2t_r1"):
            shown[metric] = 100 / scores["gallery"]
        elif metric.endswith("_accuracy"):
            shown[metric] = 1 / _choices(metric.removesuffix("_accuracy"), description)
        elif metric.endswith("_loss") and metric.replace("_loss", "_accuracy") not in scores:
            shown[metric] = None
    return shown


def next_command(run: Path, data: Path) -> list[str]:
    caption = json.loads((data / "videos.json").read_text())["val"]["val0000"][0]
    texts = ["--text", caption, "--text", shapes.Scene("red", "circle", "grass", "grows").caption]
    return ["score", str(run), str(data / "videos" / "val0000.mp4"), *texts]


def _choices(objective: str, description: Description) -> int:
    """How many answers an objective chooses among."""
    if head := description.architecture.heads.visual.get(objective):
        return head.outputs
    others = {"vtm": 1 + description.procedure.matching.negatives, "vtc": EvaluationSettings().batch}
    return others.get(objective, len(description.tokenizer))
