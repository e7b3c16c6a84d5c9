"""`metaloom demo`: from nothing to a pretrained model and its held-out scores."""

import json
import logging
import shlex
from importlib.resources import files
from pathlib import Path

from metaloom.datasets.errors import InputError
from metaloom.datasets.tokenizer import small_vocabulary
from metaloom.engine.run_folder import RunFolder
from metaloom.models.description import Description
from metaloom.models.evaluations.config import EvaluationSettings
from metaloom.tools import api
from metaloom.tools.codebook import write_codebook
from metaloom.tools.data.pack import pack
from metaloom.tools.demo import shapes
from metaloom.tools.tables import table
from metaloom.tools.tasks import open_task

logger = logging.getLogger("metaloom")

_TRAIN_SAMPLES, _VAL_SAMPLES = 1152, 72
_CODES = 64
_MARK = ".demo"


def run_demo(folder: Path, task: str, train: bool) -> list[str]:
    """Returns what to tell the user. A folder that holds the demo already is taken up as it is."""
    if task.lower() != "pretrain":
        raise InputError(f"--task: there is no demo of '{task}'. Choose pretrain.")
    config, data = folder / "config.yaml", folder / "data"
    if not config.exists():
        if data.exists() and any(data.iterdir()) and not (data / _MARK).exists():
            raise InputError(
                f"{data} holds other files, which the demo might overwrite. Choose another folder."
            )
        data.mkdir(parents=True, exist_ok=True)
        (data / _MARK).touch()
        write_data(data, _TRAIN_SAMPLES, _VAL_SAMPLES)
        config.write_bytes((files("metaloom") / "yaml" / "demo.yaml").read_bytes())
    elif not (data / "videos.json").exists():
        raise InputError(f"{config} exists, and {data} does not hold the demo's data. Choose another folder.")
    if not train:
        return [f"Wrote {config}. Train with: metaloom train {shlex.quote(str(config))}"]
    api.train(config)
    run = RunFolder(open_task(config, (), ranks=None).config.output)
    caption = json.loads((data / "videos.json").read_text())["val"]["val0000"][0]
    texts = ["--text", caption, "--text", shapes.Scene("red", "circle", "grass", "grows").caption]
    command = ["metaloom", "score", str(run.path), str(data / "videos" / "val0000.mp4"), *texts]
    return ["", *_score_table(run), "", "Try the model on a held-out video:", f"  {shlex.join(command)}"]


def write_data(folder: Path, train: int, val: int) -> None:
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


def _score_table(run: RunFolder) -> list[str]:
    evaluations = [record for record in run.metrics.read() if "val/score" in record]
    if not evaluations or not run.model.is_dir():
        return []
    before, after = evaluations[0], evaluations[-1]
    description = Description.read(run.model)
    rows = []
    for key in sorted(before.keys() & after.keys()):
        name, _, metric = key.removeprefix("val/").partition("/")
        if metric in ("t2v_r1", "v2t_r1"):
            scale, chance = 1, 100 / after[f"val/{name}/gallery"]
        elif metric.endswith("_accuracy"):
            scale, chance = 100, 100 / _choices(metric.removesuffix("_accuracy"), description)
        elif metric.endswith("_loss") and key.replace("_loss", "_accuracy") not in after:
            rows.append([name, metric, f"{before[key]:.3f} ", f"{after[key]:.3f} ", ""])
            continue
        else:
            continue
        rows.append([name, metric, *(f"{x:.1f}%" for x in (before[key] * scale, after[key] * scale, chance))])
    return list(
        table(["held out", "metric", f"step {before['step']}", f"step {after['step']}", "chance"], rows)
    )


def _choices(objective: str, description: Description) -> int:
    """How many answers an objective chooses among."""
    if head := description.architecture.heads.visual.get(objective):
        return head.outputs
    others = {"vtm": 1 + description.procedure.matching.negatives, "vtc": EvaluationSettings().batch}
    return others.get(objective, len(description.tokenizer))
