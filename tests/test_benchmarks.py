"""Every benchmark, at a tiny size, on generated data and with tiny random models. No figure is judged."""

import contextlib
import importlib
import multiprocessing.forkserver
import os
import pickle
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import tests.engine.jobs  # noqa: F401 (It says what the fork server imports.)
import torch
from tests.tools.curation.takes import save_captioner, save_dino

import metaloom
from benchmarks.generated import jpeg, mp4, write_videos
from benchmarks.processes import run_metaloom
from metaloom.tools.data.dataset_writer import write_yaml
from metaloom.tools.demo import motion, segmentation
from metaloom.tools.export.command import export_as
from metaloom.tools.selftest import random_models

ROOT = Path(__file__).parents[1]
HELPERS = {"copies", "edited", "generated", "processes"}
ALIGNED = {"aligned_start_frame": 0, "aligned_std_start_frame": 0, "aligned_seq_len": 5}
NAMES = sorted(
    {path.stem for path in ROOT.glob("benchmarks/*.py")} - HELPERS
    | {f"{path.parent.name}.__main__" for path in ROOT.glob("benchmarks/*/__main__.py")}
)


class Tiny:
    """For each benchmark, a method that makes it small, and gives its arguments and its last words."""

    def __init__(self, request, monkeypatch, folder):
        self.fixture, self.patch, self.folder = request.getfixturevalue, monkeypatch, folder

    def set(self, module, **constants):
        for name, value in constants.items():
            self.patch.setattr(importlib.import_module(f"benchmarks.{module}"), name, value)

    def train_with(self, *settings):
        train = metaloom.train
        self.patch.setattr(metaloom, "train", lambda config, own: train(config, [*own, *settings]))

    def videos(self):
        videos, captions = write_videos(self.folder, 2, width=96, height=64, frames=12)
        return [f"--videos={videos}", f"--captions={captions}"]

    def boxing(self):
        motion.write_data(self.folder, train=8, val=3)
        for ours, theirs in {"train": "train", "val": "test", "experts": "standard"}.items():
            clips = pickle.loads((self.folder / f"{ours}.pkl").read_bytes())
            clips = [clip | {"augmented_labels": [], **ALIGNED} for clip in clips]
            (self.folder / f"BX_{theirs}.pkl").write_bytes(pickle.dumps(clips))
        paper = (ROOT / "benchmarks/boxing-paper.yaml").read_text()
        paper = paper.replace("google-t5/t5-small", "t5\n  t5_weights: false\n  max_tokens: 12")
        (self.folder / "paper.yaml").write_text(paper)
        self.patch.setenv("BOXING", str(self.folder))
        self.set("boxing", SEEDS=[0], PAPERS=self.folder / "paper.yaml")
        self.train_with("epochs=null", "steps=1", "train.boxing.batch=2", "model.max_tokens=12")
        return ["runs"], "of 16 to the letter"

    def caption(self):
        pytest.importorskip("torchvision", reason="needs the caption extra")
        write_videos(self.folder, 2, width=48, height=32, frames=4)
        self.set("caption", MAX_TOKENS=2)
        return ["videos", f"--model={save_captioner(self.folder / 'model', 'SmolVLM')}"], "plain script"

    def check_estimates(self):
        self.set("check_estimates", SECONDS=0)
        return [
            self.fixture("tiny_data") / "config.yaml",
            "steps=1",
            "val=null",
            "train.videos=null",
        ], "real:"

    def coffee(self):
        segmentation.write_data(self.folder, train=0, val=2)
        for number, person in enumerate(["P03", "P06"]):
            (features := self.folder / "val/features/coffee").mkdir(exist_ok=True)
            (features.parent / f"val000{number}.npy").rename(features / f"{person}_a.npy")
            labels = self.folder / "val/groundTruth"
            (labels / f"val000{number}.txt").rename(labels / f"{person}_a.txt")
        self.set("coffee", SEEDS=[0])
        self.train_with(
            "steps=1", "train.coffee={batch: 1, stride: 50}", "model={width: 8, layers: 1, window: 50}"
        )
        return ["val", "runs"], "boundary AUC"

    def dedup(self):
        for seed, name in enumerate(["train", "train", "val", "val"]):
            (folder := self.folder / name / "run").mkdir(parents=True, exist_ok=True)
            (folder / f"{seed}.mp4").write_bytes(mp4(seed, 64, 48, frames=6))
        self.set("dedup", measure=run_metaloom)
        return [".", f"--model={save_dino(self.folder / 'model')}"], "long: 0 of 0 copies"

    def drill(self):
        """Its two parts under torchrun, which would start ten interpreters, are only imported."""
        self.set("drill.__main__", write_data=lambda to, **_: shutil.copytree(self.demo_data, to))
        self.set("drill.kills", _KILLS=1, _STEPS=2, _LEAST_DURING_SAVES=0, _AIMS={"start": 1})
        self.set("drill.kills", _LONGEST_DELAYS={"start": 0})
        self.set("drill.memory", _ROWS=40, _BATCH=4, _MOST_GROWTH_MB=1000)
        self.set("drill.resume", _EARLY=1, _LATE=40, _REPEATS=1, _MOST_SLOWDOWN=1000)
        return ["kills", "memory", "resume"], "passed. Resuming"

    @property
    def demo_data(self):
        return self.fixture("tiny_data") / "data"

    def embed(self):
        self.set("embed", SAMPLES=20, BATCH=5, PARTS=0)
        return [], "the same, byte for byte"

    def footage(self):
        self.set("footage", VIDEOS=1, CLIPS=1, RATE=2)
        self.jhmdb_recipe()
        return ["data", "out"], "5 stretches"

    def exported(self):
        pytest.importorskip("torchcodec")
        pytest.importorskip("sentence_transformers")
        self.set("exported", OPPOSITE={"left": "right", "right": "left"})
        self.patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(self.folder / "code"))
        self.patch.syspath_prepend(self.folder / "code")
        recipe = self.jhmdb_recipe()
        metaloom.train(recipe, ["output=run", "val=null"])
        export_as(Path("run"), "transformers", Path("export"))
        return ["export", "data/val"], "sentence-transformers: "

    def jhmdb_recipe(self):
        """The real one, moved here, with its data and for a tiny model."""
        for seed, (name, action) in enumerate((n, a) for n in ("train", "val") for a in ("left", "right")):
            (folder := self.folder / "data" / name / action).mkdir(parents=True)
            for number in range(2):
                (folder / f"{name}{number}.mp4").write_bytes(mp4(2 * seed + number, 64, 48, frames=6))
        (photos := self.folder / "data/photos").mkdir()
        for number in range(4):
            (photos / f"{number}.jpg").write_bytes(jpeg(number, 64, 48))
            (photos / f"{number}.txt").write_text("red " * (1 + number))
        sets = {"jhmdb.train": "train", "jhmdb-order": "train", "jhmdb.val": "val", "photos.train": "photos"}
        for name, folder in sets.items():
            write_yaml(self.folder / f"data/{name}.yaml", {"media_folder": folder})
        (recipe := self.folder / "yaml/towers/jhmdb.yaml").parent.mkdir(parents=True)
        recipe.write_text(re.sub(r"batch: \d+", "batch: 4", (ROOT / "yaml/towers/jhmdb.yaml").read_text()))
        self.train_with(
            *("steps=1", "workers=0", "model.temporal.layers=1"),
            f"model.pretrained={self.fixture('towers')['Siglip']}",
            "model.frozen={vision_blocks: 1, text_blocks: 1}",
        )
        return recipe

    def joined_actions(self):
        self.set("joined_actions", VIDEOS={"train": 1, "val": 1}, CLIPS=2)
        self.jhmdb_recipe()
        return ["data", "out"], "val: 1 videos"

    def join_captions(self):
        return ["40"], "| 40 | 0 | 38 |"

    def memory(self):
        from benchmarks.memory import CASES

        self.set("memory", CASES={name: (case, 20) for name, (case, _) in CASES.items()})
        return [], "| report | 20 lines"

    def neighbours(self):
        for number in range(8):
            (self.folder / f"{number}.jpg").write_bytes(jpeg(number, 32, 32))
        return [".", "--count=200", f"--model={save_dino(self.folder / 'model')}"], "Recall of the exact"

    def open_composite(self):
        return ["--rows=20", "--shard-rows=10", "--repeats=1"], "| 20 | 2 |"

    def packs(self):
        return [*self.videos(), "--size=32", "--frames=2", "--seconds=0", "--rounds=1"], "|"

    def plan_at_scale(self):
        from benchmarks.plan_at_scale import ENTRIES

        self.set("plan_at_scale", ENTRIES={name: replace(each, batch=64) for name, each in ENTRIES.items()})
        self.set("plan_at_scale", RANKS=16, STEPS=(10, 200), ROWS_TO_CHECK=1, SEQUENTIAL_STEPS=2)
        return [], "from step 200"

    def pool_memory(self):
        self.set("pool_memory", SAMPLES=8, SIDE=32, SIZES=[(8, 4)])
        return [], "| 8 | 4 |"

    def shards(self):
        return ["--samples=20", "--shard-samples=10", "--reads=10"], "| 20 | 2 |"

    def split(self):
        self.set("split", VIDEOS=1, CHANGES=1, MINUTES=[0.01], LARGE=(64, 48), PEERS=())
        self.set("split", in_new_process=lambda function, *arguments: function(*arguments))
        for name in ("shots/a.mp4", "jhmdb/val/run/a.mp4", "coco/val/a.jpg", "coco/val/b.jpg"):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(mp4(0, 64, 48, 45) if "mp4" in name else jpeg(0, 64, 48))
        (self.folder / "shots/changes.json").write_text('{"a": [[5, 5]]}')
        return ["."], "| 0.01 minutes |"

    def speed(self):
        from benchmarks.speed.steps import _ON, CONFIG

        model = "size: 32, vision: {width: 8, depths: [1, 1, 1, 1], heads: [1, 1, 1, 1]}, "
        model += "text: {width: 8, heads: 1, fusion_layers: 1, "
        config = CONFIG.replace("model: {text: {", "model: {" + model)
        self.set("speed.steps", CONFIG=config, _COUNTED_STEPS=1, _ON={"cpu": _ON["cpu"] | {"workers": 0}})
        self.set("speed.saves", CONFIG=config)
        self.set("speed.clips", _CLIPS_PER_VIDEO=2, _BERT_VOCABULARY=0)
        self.set("speed.loaders", _CASES=[(48, 32, 4, 92)], BATCH=2, SAMPLING=metaloom.ClipSampling(4, 32))
        self.set("speed.images", _SHAPES=[(48, 32)], BATCH=2)
        self.set("speed.towers", _IMAGES={"cpu": 8})
        self.set("speed.host", BLOCKS=2, COMPILED=[False], _STEPS=1)
        self.set("speed.tars", SIZE=32, BATCH=2)
        self.set("speed.trainers", CLIPS=2, IMAGES=2, OPEN_CLIP_MODEL="tiny")
        if importlib.util.find_spec("open_clip"):
            tower = {"width": 64, "layers": 1}
            text = tower | {"heads": 1, "hf_tokenizer_name": "."}
            tiny = {"embed_dim": 8, "vision_cfg": tower | {"image_size": 32}, "text_cfg": text}
            self.patch.setattr("open_clip.get_model_config", {"tiny": tiny}.get)
        self.set(
            "speed.__main__", write_videos=lambda to: write_videos(to, 2, width=96, height=64, frames=12)
        )
        write = random_models.write_siglip
        self.patch.setattr(random_models, "write_siglip", lambda to, is_full_size: write(to, False))
        return ["--generated", "--rounds=1", "--seconds=0.001"], "| asynchronous |"

    def time_to_score(self):
        self.jhmdb_recipe()
        self.set("time_to_score", MODEL=str(self.fixture("towers")["Siglip"]), SIZE=48, BATCH=2)
        return ["--rates", "1e-5", "--epochs=1"], "The plain loop, step 2"


@pytest.mark.parametrize("name", NAMES)
def test_it_runs(name, request, monkeypatch, tmp_path, capsys):
    with contextlib.chdir(ROOT):
        multiprocessing.forkserver.ensure_running()
    tiny, threads = Tiny(request, monkeypatch, tmp_path), torch.get_num_threads()
    tiny.set("processes", START_METHOD="forkserver")
    monkeypatch.chdir(tmp_path)
    arguments, last_words = getattr(tiny, name.partition(".")[0])()
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    with mock.patch.dict(os.environ):
        importlib.import_module(f"benchmarks.{name}").main()
    torch.set_num_threads(threads)
    assert last_words in capsys.readouterr().out
