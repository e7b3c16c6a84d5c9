"""What `plan` and `train` make of a config, in every task."""

import pytest
from typer.testing import CliRunner

from metaloom.engine.config.resolved import resolved_text
from metaloom.errors import InputError
from metaloom.models.tasks.registry import TASKS, open_task
from metaloom.tools.cli import app


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("pretrain", "freeze=vision.layers.9", "freeze: no parameter is named 'vision.layers.9'"),
        ("motion", "optimizer.groups.t5.decodr.lr_scale=2", "Did you mean 't5.decoder'"),
        ("colorization", "freeze=encoder,decoder", "nothing is left to train"),
        ("retrieval", "model.text.min_count=9999", "nothing occurs 9999 times"),
        ("retrieval", "model.init={model} model.width=4", "does not fit the model"),
        (
            "retrieval",
            "model.vision=null train.a.data=retrieval/dev_caps.en.txt val=null compile=true",
            "nothing to",
        ),
        ("colorization", "val.a.data={torn}", "torn.jpg"),
        ("joint", "share=vison", "no two tasks have a module 'vison'"),
        ("retrieval", "output=retrieval.yaml", "cannot write to"),
        ("retrieval", "output={model}", "would overwrite or hide it"),
        ("retrieval", "output={model}/.. seed=1", "this config cannot continue"),
    ],
)
def test_both_refuse(every_task, model_of, monkeypatch, tmp_path, task, settings, message):
    monkeypatch.chdir(every_task)
    (tmp_path / "torn.jpg").write_bytes(b"\xff\xd8")
    arguments = [f"{task}.yaml", *settings.format(model=model_of("retrieval"), torn=tmp_path).split()]
    for command in ("plan", "train"):
        with pytest.raises(InputError, match=message):
            CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(every_task):
    settings = ["model.width=16384", "model.layers=200"]
    with pytest.raises(InputError, match=r"model: its weights take 3,902 GB"):
        open_task(every_task / "segmentation.yaml", settings, ranks=1)


@pytest.mark.parametrize("task", TASKS)
def test_a_resolved_config_is_the_same_run_and_warns_of_nothing(every_task, tmp_path, task):
    first = open_task(every_task / f"{task}.yaml", [], ranks=1)
    (tmp_path / "config.yaml").write_text(resolved_text(first.config))
    again = open_task(tmp_path / "config.yaml", [], ranks=1)
    assert (again.identity(), again.warnings) == (first.identity(), [])
    assert again.config.model_dump() == first.config.model_dump()


def test_a_plan_only_warns_of_what_another_machine_could_do(every_task):
    config, pool = every_task / "retrieval.yaml", ["train.a.micro_batch=2"]
    [warning] = open_task(config, pool, ranks=None).warnings
    assert "train.a: on one rank, the contrastive pool of 4 is more than" in warning
    assert open_task(config, pool, ranks=2).warnings == []
