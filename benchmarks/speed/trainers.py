"""From files to the update: metaloom against the trainers of sentence-transformers and of open_clip.

Each runs in a process of its own, with all cores and no loader workers, in bf16 with a fused AdamW and a
frozen word table. The others take attention as two products, which is their faster way in bf16 on a CPU.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers as hf
import webdataset
from torch.optim.optimizer import register_optimizer_step_post_hook

import metaloom
from benchmarks.processes import in_new_process
from benchmarks.speed.clips import Clips
from benchmarks.speed.rounds import ratios, show, spread
from metaloom.engine.monitoring.profiling import matrix_product_rate
from metaloom.engine.run_folder import RunFolder
from metaloom.tools.data.dataset_writer import write_yaml
from metaloom.tools.export.command import export_as

CONFIG = """\
output: run
steps: 1000
save_every: 0
log_every: 1
log_level: warning
precision: fast
workers: 0
model: {{pretrained: {model}}}
train:
  files: {entry}
"""
OPEN_CLIP_MODEL = "ViT-B-16-SigLIP2"
CLIPS, FRAMES, IMAGES = 4, 4, 16
_WARM_UP, _TIMED = 1, 3
_DROPPING = ["contrastive.drop_patches=0.5"]


class _Enough(BaseException):
    """Ends a trainer from inside its update, before it saves anything."""


def export_with_time(clips: Clips, model: str) -> Path:
    """The model as a default run on the clips starts with it, exported for transformers."""
    if not (export := clips.folder / "export").exists():
        run = clips.folder / "untrained"
        metaloom.train(_clips_config(clips, model), ["steps=0", f"output={run}", "contrastive.loss=softmax"])
        export_as(run, "transformers", export)
    return export


def compare_on_videos(clips: Clips, rounds: int, model: str) -> None:
    export, config = export_with_time(clips, model), _clips_config(clips, model)
    pairs = [(str(path), clips.captions[path.stem][0]) for path in clips.videos]
    contenders = {
        "sentence-transformers": partial(_sentence_transformers, export, pairs, CLIPS),
        "metaloom": partial(_ours, config, ["contrastive.loss=softmax"]),
        "metaloom, half the patches": partial(_ours, config, ["contrastive.loss=softmax", *_DROPPING]),
    }
    _compare(f"{CLIPS} video files of {FRAMES} frames, with attention over time", contenders, rounds, config)


def compare_on_images(clips: Clips, rounds: int, model: str) -> None:
    tar, texts = clips.folder / "training.tar", [text for own in clips.captions.values() for text in own]
    with webdataset.TarWriter(str(tar)) as writer:
        for number, jpeg in enumerate(jpeg for row in clips.stored(456, 256, 4)[1] for jpeg in row):
            writer.write({"__key__": f"{number:09}", "jpg": jpeg, "txt": texts[number % len(texts)]})
    write_yaml(tar.with_suffix(".yaml"), {"webdataset": tar.name})
    entry = f"{{data: training.yaml, batch: {IMAGES}, augment: {{min_area: 0.9}}}}"
    (config := clips.folder / "images-run.yaml").write_text(CONFIG.format(model=model, entry=entry))
    theirs = partial(_open_clip, _open_clip_folder(clips.folder / "open-clip", model), tar, IMAGES)
    contenders = {
        "open_clip": partial(theirs, 0),
        "open_clip, half the patches": partial(theirs, 0.5),
        "metaloom": partial(_ours, config, []),
        "metaloom, half the patches": partial(_ours, config, _DROPPING),
    }
    _compare(f"{IMAGES} JPEGs from a tar", contenders, rounds, config)


def _compare(title: str, contenders: dict[str, Callable[[], None]], rounds: int, config: Path) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    flops = {}
    for _ in range(rounds):
        for name, train in contenders.items():
            seconds[name].append(in_new_process(_seconds_a_step, train))
            print(f"{name}: {seconds[name][-1]:.3g} s", file=sys.stderr)
            if name.startswith("metaloom"):
                last = RunFolder(config.parent / "run").metrics.read()[-1]
                flops[name] = 1e12 * last["time/tflop_per_s"] * last["time/step_s"]
    peer, limit = next(iter(seconds.values())), matrix_product_rate(torch.device("cpu"), torch.bfloat16)
    rows = [
        [
            name,
            spread(own, ".3g"),
            spread(ratios(peer, own), ".2f"),
            spread([flops[name] / each / limit for each in own], ".0%") if name in flops else "",
        ]
        for name, own in seconds.items()
    ]
    show(f"A step on {title}", ["", "seconds", "speed-up", "of a matrix product's rate"], rows)


def _seconds_a_step(train: Callable[[], None]) -> float:
    """One clock for all: the time from update to update."""
    times = []

    def note(*_: object) -> None:
        times.append(time.perf_counter())
        if len(times) == _WARM_UP + _TIMED:
            raise _Enough

    hf.logging.disable_progress_bar()
    with register_optimizer_step_post_hook(note), contextlib.suppress(_Enough):
        train()
    return (times[-1] - times[_WARM_UP - 1]) / _TIMED


def _clips_config(clips: Clips, model: str) -> Path:
    entry = f"{{data: {clips.dataset().name}, frames: {FRAMES}, batch: {CLIPS}, captions: first}}"
    (config := clips.folder / "clips-run.yaml").write_text(CONFIG.format(model=model, entry=entry))
    return config


def _ours(config: Path, settings: list[str]) -> None:
    metaloom.train(config, settings, force=True)


def _sentence_transformers(export: Path, pairs: list[tuple[str, str]], batch: int) -> None:
    import datasets  # noqa: TID251 (Hugging Face's)
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    options = {"trust_remote_code": True, "model_kwargs": {"attn_implementation": "eager"}}
    model = st.SentenceTransformer(str(export), device="cpu", **options)
    model.transformers_model.text_model.embeddings.token_embedding.requires_grad_(False)
    both_ways = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
    arguments = st.SentenceTransformerTrainingArguments(
        str(export.parent / "theirs"),
        per_device_train_batch_size=batch,
        max_steps=1000,
        dataloader_drop_last=True,
        use_cpu=True,
        bf16=True,
        optim="adamw_torch_fused",
        report_to="none",
        disable_tqdm=True,
    )
    table = datasets.Dataset.from_list([{"video": video, "text": text} for video, text in pairs])
    loss = MultipleNegativesRankingLoss(model, **both_ways)
    st.SentenceTransformerTrainer(model, arguments, table, loss=loss).train()


def _open_clip_folder(folder: Path, model: str) -> Path:
    """Its own definition of the model, with random weights and the same tokenizer."""
    import open_clip

    hf.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    config = {"model_cfg": open_clip.get_model_config(OPEN_CLIP_MODEL)}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return folder


def _open_clip(folder: Path, tar: Path, batch: int, dropped: float) -> None:
    import timm
    from open_clip_train import data, main

    # It was written for a webdataset that did not yet mark the end of a tar.
    data.tar_file_expander = partial(data.tar_file_expander, eof_value=None)
    timm.layers.set_fused_attn(False)
    layers = json.loads((folder / "open_clip_config.json").read_text())["model_cfg"]["text_cfg"]["layers"]
    flags = f"""--siglip --device cpu --precision amp_bf16 --workers 0 --batch-size {batch} --grad-clip-norm 1
        --dataset-type webdataset --dataset-resampled --train-num-samples {1000 * batch}
        --opt-kwargs fused=True --lock-text --lock-text-unlocked-layers {layers + 1}
        --force-patch-dropout {dropped} --name {time.time_ns()}"""
    main.main(
        [*flags.split(), f"--model=local-dir:{folder}", f"--train-data={tar}", f"--logs={folder / 'logs'}"]
    )
