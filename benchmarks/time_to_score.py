"""Time to the J-HMDB recipe's score, against a plain loop: python -m benchmarks.time_to_score [PART ...]

Both are timed from the files to the last update, with an empty cache. Scoring is not timed.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from torch.nn import functional as F

import metaloom
from benchmarks.speed.towers import TRAINING_ATTENTION
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.engine.machine import Machine, MachineConfig
from metaloom.tools.check.gauges import Gauges

RECIPE, DATA = Path("yaml/towers/jhmdb.yaml"), Path("data")
MODEL, PROMPT = "google/siglip2-base-patch16-224", "a video of a person doing"
SETS = ("jhmdb.train", "jhmdb.val", "jhmdb-order", "photos.train")
FRAMES, SIZE, BATCH, RATES = 4, 224, 16, (3e-6, 1e-5, 3e-5)
CLIPS_ALONE = ["train.order=null", "train.photos=null", "steps=126"]
"""The plain loop's data, with as many steps of it as the recipe takes."""
PARTS = ["recipe", "clips", "rates", "plain"]
_FRAMES_AT_ONCE = {"cpu": 8, "cuda": FRAMES * BATCH}


class Labelled(NamedTuple):
    frames: torch.Tensor
    labels: torch.Tensor
    classes: list[str]


def now(machine: Machine) -> float:
    """CPU seconds; or on a GPU, the wall clock."""
    return Gauges(
        machine.device, time.process_time if machine.device.type == "cpu" else time.perf_counter
    ).now()


def read(name: str, frames: int) -> Labelled:
    """The frames that the recipe sees, decoded once and held in memory."""
    dataset = MediaDataset(DATA / f"{name}.yaml")
    samples = list(map(dataset.sample, range(len(dataset))))
    classes = sorted({each.caption.text for each in samples})
    sampling = metaloom.ClipSampling(frames, SIZE, "squash", "bilinear")
    pixels = torch.from_numpy(np.stack([dataset.read_clip(each, sampling).frames for each in samples]))
    return Labelled(pixels, torch.tensor([classes.index(each.caption.text) for each in samples]), classes)


class PlainLoop:
    """Tunes both towers, but for the word table: each clip's mean frame against the names of all classes."""

    def __init__(self, classes: list[str], machine: Machine) -> None:
        self.device, self.dtype = machine.device, machine.dtype
        attention = TRAINING_ATTENTION[self.device.type]
        self.model = hf.AutoModel.from_pretrained(MODEL, attn_implementation=attention).to(self.device)
        self.model.text_model.embeddings.token_embedding.requires_grad_(False)
        texts = [f"{PROMPT} {name}" for name in classes]
        tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(MODEL)
        length = self.model.config.text_config.max_position_embeddings
        self.ids = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt").input_ids

    def embed(self, tower: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return F.normalize(tower(inputs.to(self.device)).pooler_output.float())

    def logits(self, clips: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        pixels = clips.to(self.device).flatten(0, 1).permute(0, 3, 1, 2) / 127.5 - 1
        frames = self.embed(self.model.vision_model, pixels).unflatten(0, clips.shape[:2])
        return F.normalize(frames.mean(1)) @ texts.T * self.model.logit_scale.exp()

    def pieces(self, data: Labelled, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return rows.split(_FRAMES_AT_ONCE[self.device.type] // data.frames.shape[1])

    def train(self, data: Labelled, rate: float, epochs: int) -> Iterator[int]:
        """With the recipe's batch, optimiser and schedule. Yields the number of each finished step."""
        weights = [value for value in self.model.parameters() if value.requires_grad]
        optimizer = torch.optim.AdamW(weights, rate, betas=(0.9, 0.95), weight_decay=0, fused=True)
        steps = epochs * (len(data.labels) // BATCH)
        schedule = hf.get_cosine_schedule_with_warmup(optimizer, round(steps / 10), steps + 1)
        optimizer.step()  # It has no gradients yet. The schedule's first rate is zero.
        generator = torch.Generator().manual_seed(0)
        orders = (torch.randperm(len(data.labels), generator=generator) for _ in range(epochs))
        batches = [batch for order in orders for batch in order.tensor_split(steps // epochs)]
        for step, batch in enumerate(batches, 1):
            schedule.step()
            texts = self.embed(self.model.text_model, self.ids)
            held = texts.detach().requires_grad_()
            for rows in self.pieces(data, batch):
                logits, labels = self.logits(data.frames[rows], held), data.labels[rows].to(self.device)
                (F.cross_entropy(logits, labels, reduction="sum") / len(batch)).backward()
            texts.backward(held.grad)
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            optimizer.zero_grad()
            yield step

    @torch.no_grad()
    def score(self, data: Labelled) -> tuple[float, float]:
        """Its loss and its accuracy."""
        texts, rows = self.embed(self.model.text_model, self.ids), torch.arange(len(data.labels))
        logits = torch.cat([self.logits(data.frames[each], texts) for each in self.pieces(data, rows)]).cpu()
        right = logits.argmax(1) == data.labels
        return F.cross_entropy(logits, data.labels).item(), 100 * right.float().mean().item()


def choose_rate(rates: list[float], machine: Machine) -> float:
    """By the loss on every fourth training clip, after an epoch on one frame of each of the others."""
    train, scores = read("jhmdb.train", 1), {}
    held = torch.arange(len(train.labels)) % 4 == 0
    fit, tune = (Labelled(train.frames[rows], train.labels[rows], train.classes) for rows in (~held, held))
    for rate in rates:
        loop = PlainLoop(fit.classes, machine)
        for _ in loop.train(fit, rate, epochs=1):
            pass
        scores[rate] = loop.score(tune)
        print("The plain loop at {:g}: loss {:.3f}, accuracy {:.1f}.".format(rate, *scores[rate]), flush=True)
        del loop
    return min(scores, key=scores.__getitem__)


def time_plain_loop(rate: float, epochs: int, machine: Machine) -> None:
    val, start = read("jhmdb.val", FRAMES), now(machine)
    train = read("jhmdb.train", FRAMES)
    loop = PlainLoop(train.classes, machine)
    for step in loop.train(train, rate, epochs):
        seconds, ends_epoch = now(machine) - start, step % (len(train.labels) // BATCH) == 0
        score = f", accuracy {loop.score(val)[1]:.1f}" if ends_epoch else ""
        print(f"The plain loop, step {step}: {seconds:.0f} s{score}.", flush=True)
        start = now(machine) - seconds


def time_recipe(name: str, changes: list[str], run: Path, machine: Machine) -> None:
    settings = [f"device={machine.device.type}", "precision=fast"] + ["workers=0"] * (
        machine.device.type == "cpu"
    )
    with tempfile.TemporaryDirectory() as cache:
        start = now(machine)
        metaloom.train(RECIPE, [*settings, *changes, "val=null", f"output={run}", f"cache_dir={cache}"])
        seconds = now(machine) - start
    [scores] = metaloom.evaluate(run, DATA / "jhmdb.val.yaml", settings)
    print(f"{name}: {100 * scores['class_accuracy']:.1f} in {seconds:.0f} s.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of {', '.join(PARTS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--rates",
        type=float,
        nargs="+",
        default=RATES,
        help="tried for the plain loop; without `rates`, it takes the first",
    )
    parser.add_argument("--epochs", type=int, default=2, help="of the plain loop")
    parser.add_argument("--output", type=Path, help="a new folder, in which to keep the recipe's run")
    options = parser.parse_args()
    parts = options.parts or PARTS
    if set(parts) - set(PARTS):
        parser.error(f"choose parts from {', '.join(PARTS)}")
    if options.output and options.output.exists():
        parser.error(f"{options.output} exists, and a resumed run would not be timed whole")
    if missing := [name for name in SETS if not (DATA / f"{name}.yaml").is_file()]:
        parser.error(f"{DATA}/{missing[0]}.yaml is absent. docs/results.md says how to make it")
    hf.logging.disable_progress_bar()
    machine = Machine(MachineConfig(device=options.device, precision="fast", deterministic=False))
    with tempfile.TemporaryDirectory() as folder:
        if "recipe" in parts:
            time_recipe("The recipe", [], options.output or Path(folder, "recipe"), machine)
        if "clips" in parts:
            time_recipe("On its clips alone", CLIPS_ALONE, Path(folder, "clips"), machine)
    rate = choose_rate(options.rates, machine) if "rates" in parts else options.rates[0]
    if "plain" in parts:
        time_plain_loop(rate, options.epochs, machine)


if __name__ == "__main__":
    main()
