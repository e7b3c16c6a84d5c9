"""A SigLIP's training step and its zero-shot evaluation, against plain transformers on the same files."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader

import metaloom
from benchmarks.speed.clips import Clips
from benchmarks.speed.rounds import ratios, show, spread
from metaloom.datasets.loader.metaloader import MetaLoader
from metaloom.engine.checkpoint.train_state import TrainState
from metaloom.engine.distributed.parallel import ParallelModel
from metaloom.engine.distributed.ranks import Ranks
from metaloom.engine.evaluation.evaluator import Evaluator
from metaloom.engine.job import prepared_model
from metaloom.engine.machine import Machine, MachineConfig
from metaloom.engine.optim.step import OptimizerStep
from metaloom.models.tasks.registry import open_task
from metaloom.tools.check.gauges import Gauges
from metaloom.tools.data.dataset_writer import write_yaml

CONFIG = """\
output: run
steps: 2
train:
  whole: {{data: photos.yaml, batch: {batch}, objectives: [vtc]}}
  cached: {{data: photos.yaml, batch: {batch}, micro_batch: {micro_batch}, objectives: [vtc]}}
model: {{pretrained: {model}}}
contrastive: {{drop_patches: 0.5, drop_until: 0.5}}
"""
_DROPPING, _NOT_DROPPING = 0, 1
"""Steps of that run."""
_BATCH, _IMAGES, _REPEATS = {"cpu": 16, "cuda": 256}, {"cpu": 96, "cuda": 320}, {"cpu": 1, "cuda": 10}
_EVALUATION_BATCH = 32


def compare_towers(clips: Clips, rounds: int, device: str, model: str, peak_tflops: float | None) -> None:
    """On a CPU by its seconds, with no workers; on a GPU by the wall clock, with ours compiled."""
    files = _write_photos(clips, _IMAGES[device])
    settings = {"device": device} | ({"workers": 0} if device == "cpu" else {})
    machine = Machine(MachineConfig(**settings))
    now = Gauges(machine.device, time.process_time if device == "cpu" else time.perf_counter).now
    overrides = [f"{key}={value}" for key, value in settings.items()]

    def timed(contenders: dict[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, work in contenders.items():
                start = now()
                for _ in range(repeats):
                    work()
                seconds[name].append((now() - start) / repeats)
        return seconds

    steps, flops = _steps(clips.folder, model, machine, [*overrides, f"compile={device == 'cuda'}"])
    losses = {name: float(step()) for name, step in steps.items()}  # This is also their warm-up.
    for name in ("metaloom", "metaloom, gradients cached"):
        assert abs(losses[name] / losses["transformers"] - 1) < 0.03, losses
    seconds = timed(steps, _REPEATS[device])
    _show(f"A step of {model}, batch {_BATCH[device]}, {device}", seconds)
    caching = ratios(seconds["metaloom, gradients cached"], seconds["metaloom"])
    print(f"\nGradient caching takes {spread(caching, '.2f')} times the step without it.")
    if peak_tflops:
        shares = [flops / each / peak_tflops / 1e12 for each in seconds["metaloom"]]
        print(f"metaloom's step runs at {spread(shares, '.0%')} of {peak_tflops:g} TFLOP/s.")
    del steps

    def ours() -> float:
        settings = [*overrides, "evaluate=retrieval", f"batch={_EVALUATION_BATCH}"]
        return metaloom.evaluate(model, clips.folder / "photos.yaml", settings)[0]["t2v_r1"]

    evaluations = {"transformers": partial(_plain_recall, model, files, machine), "metaloom": ours}
    recalls = ", ".join(f"{name} {work():.1f}" for name, work in evaluations.items())
    _show(f"Retrieval among {len(files)} photos, from files to scores", timed(evaluations, 1))
    print(f"\nText to image R@1: {recalls}.")


def _show(title: str, seconds: dict[str, list[float]]) -> None:
    plain = seconds["transformers"]
    rows = [[name, spread(own, ".3g"), spread(ratios(plain, own), ".2f")] for name, own in seconds.items()]
    show(title, ["", "seconds", "speed-up"], rows)


def _write_photos(clips: Clips, count: int) -> list[Path]:
    """No two captions are alike, or metaloom would embed them once."""
    jpegs = [jpeg for row in clips.stored(640, 480, 4)[1] for jpeg in row]
    words = sorted({word for texts in clips.captions.values() for text in texts for word in text.split()})
    texts = [text for own in clips.captions.values() for text in own]
    (folder := clips.folder / "photos").mkdir()
    for number, jpeg in enumerate(jpegs[:count]):
        (folder / f"{number}.jpg").write_bytes(jpeg)
        (folder / f"{number}.txt").write_text(f"{words[number]} {texts[number % len(texts)]}".lower())
    write_yaml(clips.folder / "photos.yaml", {"media_folder": folder.name})
    return sorted(folder.glob("*.jpg"))


def _steps(
    folder: Path, name: str, machine: Machine, overrides: list[str]
) -> tuple[dict[str, Callable[[], torch.Tensor]], int]:
    """Each makes an update and gives its loss. All have the same batch, read beforehand."""
    size = _BATCH[machine.device.type]
    (config := folder / "towers.yaml").write_text(
        CONFIG.format(batch=size, micro_batch=size // 4, model=name)
    )
    task = open_task(config, overrides, ranks=1)
    state = TrainState.starting(task)
    model = prepared_model(task, None, state, Evaluator(machine, Ranks()))
    step = OptimizerStep(task, ParallelModel(task, model, Ranks(), machine.device), state, machine, 1)
    loaders = {entry: MetaLoader({"photos": each}) for entry, each in task.entries.items()}
    batches = {entry: next(loader.steps(0, 1)).micro_batches for entry, loader in loaders.items()}

    def ours(entry: str, number: int) -> torch.Tensor:
        own = [replace(batch, dataset=entry, step=number) for batch in batches[entry]]
        totals = step.add_gradients(own, {(entry, "vtc"): 2 * size})
        step.update(rate=0)  # The same work, and the contenders keep the same weights.
        return totals[entry, "vtc", "loss"] / (2 * size)

    plain = hf.AutoModel.from_pretrained(name).to(machine.device).train()
    plain.text_model.embeddings.token_embedding.requires_grad_(False)  # As in ours.
    trained = [value for value in plain.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0, fused=True)
    [whole] = batches["whole"]

    def theirs() -> torch.Tensor:
        pixels = whole.data.visual[:, 0].to(machine.device).permute(0, 3, 1, 2) / 127.5 - 1
        with torch.autocast(machine.device.type, torch.bfloat16, enabled=machine.dtype != torch.float32):
            loss = plain(whole.data.texts.tower.to(machine.device), pixels, return_loss=True).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    contenders = {
        "transformers": theirs,
        "metaloom": partial(ours, "whole", _NOT_DROPPING),
        "metaloom, half the patches dropped": partial(ours, "whole", _DROPPING),
        "metaloom, gradients cached": partial(ours, "cached", _NOT_DROPPING),
    }
    return contenders, task.counts(replace(whole, dataset="whole", step=_NOT_DROPPING))["flops"]


def _plain_recall(name: str, files: list[Path], machine: Machine) -> float:
    model = hf.AutoModel.from_pretrained(name).to(machine.device)
    processor = hf.SiglipImageProcessorPil.from_pretrained(name)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(name)
    padding = {"padding": "max_length", "max_length": model.config.text_config.max_position_embeddings}

    def read(paths: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")
        texts = [path.with_suffix(".txt").read_text() for path in paths]
        return pixels.pixel_values, tokenizer(
            texts, truncation=True, return_tensors="pt", **padding
        ).input_ids

    images, texts = [], []
    batches = DataLoader(files, _EVALUATION_BATCH, num_workers=machine.workers.count, collate_fn=read)
    with torch.inference_mode(), machine.autocast():
        for pixels, ids in batches:
            images.append(model.vision_model(pixels.to(machine.device)).pooler_output)
            texts.append(model.text_model(ids.to(machine.device)).pooler_output)
    scores = F.normalize(torch.cat(texts).float()) @ F.normalize(torch.cat(images).float()).T
    return 100 * (scores.argmax(1).cpu() == torch.arange(len(files))).float().mean().item()
