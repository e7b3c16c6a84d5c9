import re
from pathlib import Path

import pytest
from pydantic import BaseModel
from typer.testing import CliRunner

from metaloom.engine.config.source import ConfigSource
from metaloom.models.tasks.pretrain.config import PretrainConfig
from metaloom.models.tasks.registry import task_class_in
from metaloom.tools.cli import app

ROOT = Path(__file__).resolve().parents[1]
RECIPES = sorted(set(ROOT.glob("yaml/**/*.yaml")) - set(ROOT.glob("yaml/datasets/*")))


def keys(value, prefix=""):
    if isinstance(value, BaseModel):
        for name, item in value:
            yield from keys(item, f"{prefix}{name}.")
    elif isinstance(value, dict) and "NAME" in value:
        yield from keys(value["NAME"], f"{prefix}NAME.")
    else:
        yield prefix.rstrip(".")


def test_the_configuration_page_lists_exactly_the_settings():
    named = {"train": {"NAME": {"data": "a", "batch": 1}}, "val": {"NAME": {"data": "a"}}}
    config = PretrainConfig(
        output="a",
        steps=1,
        wandb={},
        profile={},
        model={"lora": {}},
        optimizer={"groups": {"NAME": {}}},
        **named,
    )
    expected = [re.sub(r"^((train|val)\.NAME|model|optimizer|wandb)\.", "", key) for key in keys(config)]
    rows = re.findall(
        r"^\| `(\S+)` \|.*\|.*\|$", (ROOT / "docs/training/configuration.md").read_text(), re.MULTILINE
    )
    assert sorted(rows) == sorted(expected)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_every_recipe_is_a_valid_config(recipe, monkeypatch):
    for variable in re.findall(r"\$\{(\w+)\}", recipe.read_text()):
        monkeypatch.setenv(variable, "/data")
    source = ConfigSource(recipe.name)
    source.add_file(recipe)
    config_class = task_class_in(source).config_class
    assert config_class.model_validate(source.merged(config_class).values).train


def test_the_python_examples_run(tiny_data, tmp_path, monkeypatch, capsys):
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo/data").symlink_to(tiny_data / "data")
    (tmp_path / "demo/config.yaml").write_text((tiny_data / "config.yaml").read_text())
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/use/python.md").read_text(), re.DOTALL)
    script = "\n".join(["import metaloom", "metaloom.train('demo/config.yaml')", *blocks])
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    assert capsys.readouterr().out.count("torch.Size") == 6


@pytest.mark.parametrize(("group", "command"), [([], "train"), (["data"], "pack")])
def test_help_cuts_no_summary_short(group, command):
    listed = CliRunner().invoke(app, [*group, "--help"], terminal_width=78).stdout.partition("Commands:")[2]
    assert f"  {command} " in listed and "..." not in listed
