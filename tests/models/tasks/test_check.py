import json

import pytest
from tests.tiny_towers import save_towers
from typer.testing import CliRunner

import metaloom
from metaloom.errors import RunError
from metaloom.models.tasks.registry import TASKS, open_task
from metaloom.tools.check.disk import folder_gb
from metaloom.tools.check.report import report_lines
from metaloom.tools.check.run import Hardware, check_task
from metaloom.tools.cli import app


@pytest.mark.parametrize("task", TASKS)
def test_every_task_is_checked_for_several_ranks_and_nothing_is_written(every_task, tmp_path, task):
    arguments = [str(every_task / f"{task}.yaml"), f"output={tmp_path / 'run'}", "--ranks=2", "--seconds=0"]
    result = CliRunner().invoke(app, ["check", *arguments, "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["problems"] == []
    assert report["entries"]["a"]["micro_batch"] == {"segmentation": 1, "colorization": 1, "pretrain": 4}.get(
        task, 2
    )
    assert (
        0
        < report["validations"]["a"]["seconds"]
        <= report["time"]["evaluation_s"]
        < report["time"]["total_s"]
    )
    assert not (tmp_path / "run").exists()


def test_the_disk_is_what_the_run_takes_and_a_cache_is_not_begun(every_task, tmp_path):
    cache, config = tmp_path / "cache", every_task / "pretrain.yaml"
    settings = [f"output={tmp_path / 'run'}", f"cache_dir={cache}", "model.vision.freeze=true"]
    settings += ["train.a.cache=true", "train.a.crop=center", "model.text.width=128", "save_every=1"]
    disk = check_task(open_task(config, settings, 1), Hardware(), seconds=0)["disk"]
    assert not cache.exists()
    metaloom.train(config, settings)
    folders = {"checkpoints_gb": "run/checkpoints", "model_gb": "run/model", "caches_gb": "cache"}
    real = {key: folder_gb(tmp_path / folder) for key, folder in folders.items()}
    assert disk == pytest.approx(real, rel=0.15)
    again = check_task(open_task(config, [*settings, "steps=5"], 1), Hardware(), seconds=0)
    assert (again["steps"], again["disk"]["caches_gb"]) == (3, 0)
    assert "is at step 2, so only the 3 step(s) left" in "\n".join(report_lines(again))


def test_towers_with_cached_blocks_and_gradients_are_checked(every_task, tmp_path):
    settings = ["model=null", f"model.pretrained={save_towers(tmp_path / 'towers', 'Siglip')}"]
    settings += [
        "model.frozen.vision_blocks=1",
        "train.a={objectives: [vtc], batch: 16, micro_batch: 2, cache: true}",
    ]
    task = open_task(every_task / "pretrain.yaml", [*settings, f"output={tmp_path / 'run'}"], ranks=2)
    assert task.entries["a"].split.needs_caching(2)
    report = check_task(task, Hardware(ranks=2), seconds=0)
    assert report["problems"] == []
    assert report["disk"]["caches_gb"] > 0


def test_what_does_not_fit_fails_after_the_figures(every_task, tmp_path):
    arguments = [str(every_task / "colorization.yaml"), f"output={tmp_path}", "--seconds=0", "--tflops=100"]
    result = CliRunner().invoke(app, ["check", *arguments, "--memory=0.01"])
    assert isinstance(result.exception, RunError)
    assert "train.a: 2 sample(s) at once do not fit in 0.01 GB" in str(result.exception)
    assert "Times are scaled to 100 TFLOP/s" in result.stdout
