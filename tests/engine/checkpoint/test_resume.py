"""Loading a checkpoint into a model whose tensors are named otherwise, or are more."""

import logging

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from metaloom.engine.checkpoint import tensor_store
from metaloom.engine.checkpoint.exports import DESCRIPTION, WEIGHTS, export_model
from metaloom.engine.checkpoint.format import model_tensors
from metaloom.engine.checkpoint.names import for_model
from metaloom.engine.checkpoint.resume import load_model, load_optimizer
from metaloom.engine.distributed.ranks import Ranks
from metaloom.errors import InputError


class Tower(nn.ModuleDict):
    """Its library has called one layer `query` and `q_proj`."""

    def stored_name(self, name):
        return name.replace("q_proj.", "q.").replace("query.", "q.")


def model_of(*layers, kind=nn.ModuleDict):
    return nn.ModuleDict({"tower": kind({name: nn.Linear(2, 2, bias=False) for name in layers})})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("checkpoint"), model_of("query")
    tensors = model_tensors(model) | {"optimizer/tower.query.weight/exp_avg": torch.full([2, 2], 7.0)}
    tensor_store.start_writing(tensors, folder, Ranks(), copy=False)()
    return folder, model.tower.query.weight


@pytest.mark.parametrize("new_parts", [None, (), ["tower.q"]])
def test_a_renamed_tensor_is_never_drawn_afresh(saved, new_parts):
    with pytest.raises(InputError, match=r"lacks model/tower.q_proj.weight, .* has model/tower.query.weight"):
        load_model(model_of("q_proj"), saved[0], new_parts)


def test_only_what_the_task_calls_new_may_be_missing(saved, monkeypatch):
    levels = []
    monkeypatch.setattr(logging.getLogger("metaloom"), "log", lambda level, *words: levels.append(level))
    with pytest.raises(InputError, match=r"lacks model/tower.head.weight, which this config does not add"):
        load_model(model_of("query", "head"), saved[0], ())
    for new_parts in (["tower.head"], None):
        load_model(model := model_of("query", "head"), saved[0], new_parts)
        assert torch.equal(model.tower.query.weight, saved[1])
    assert levels == [logging.INFO, logging.WARNING]


def test_a_module_that_maps_its_names_gets_its_weights_and_moments(saved, tmp_path):
    model, moment = model_of("q_proj", kind=Tower), torch.zeros(2, 2)
    load_model(model, saved[0], ())
    load_optimizer({"optimizer/tower.q_proj.weight/exp_avg": moment}, model, saved[0])
    assert torch.equal(model.tower.q_proj.weight, saved[1])
    assert moment.tolist() == [[7, 7], [7, 7]]

    export_model(model, lambda folder: (folder / DESCRIPTION).touch(), tmp_path / "model")
    exported = load_file(tmp_path / "model" / WEIGHTS)
    assert list(exported) == ["tower.q.weight"]
    assert list(for_model(model_of("query", kind=Tower), exported)) == ["tower.query.weight"]
