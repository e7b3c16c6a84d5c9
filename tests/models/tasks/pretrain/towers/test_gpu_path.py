"""What a GPU would run, on the meta device: there, anything that would wait for a value fails."""

from dataclasses import replace

import pytest
import torch
from tests.tiny_towers import save_towers
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from metaloom.datasets.loader.plan import Origin
from metaloom.engine.distributed.ranks import Ranks
from metaloom.engine.evaluation.evaluator import Evaluator
from metaloom.engine.machine import Machine
from metaloom.models.tasks.registry import open_task
from metaloom.torch_internals import map_tensors


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
@torch._dynamo.config.patch(recompile_limit=64)
def test_towers_and_their_teacher_compile_without_breaks_and_read_nothing_back(
    tiny_data, tmp_path, monkeypatch, family
):
    counter, compile_as_given = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **more: compile_as_given(*a, backend=counter, **more))
    torch.compiler.reset()
    counters.clear()
    towers = save_towers(tmp_path / "towers", family)
    settings = ["val=null", "train.images=null", "model=null", f"model.pretrained={towers}", "compile=true"]
    settings += ["model.temporal.layers=1", "contrastive.drop_patches=0.5", "contrastive.drop_until=1"]
    settings += [
        "train.videos.objectives=vtc,mvm_feature",
        "targets=null",
        f"targets.feature.teacher={towers}",
    ]
    task = open_task(tiny_data / "config.yaml", settings, ranks=1)
    machine = Machine(task.config)
    machine.device = torch.device("meta")
    model = task.build_model(None).to("meta")
    task.prepare(model.eval(), Evaluator(machine, Ranks()))
    task.compile(model.train())
    teachers = [block for target in task._teachers.values() for block in target.teacher.blocks()]
    assert teachers and all(block._compiled_call_impl for block in teachers)

    graphs = []
    for step in task.loader(Origin()).steps(0, 3):
        [batch] = step.micro_batches
        sums = task.losses(model, replace(batch, data=map_tensors(lambda each: each.to("meta"), batch.data)))
        sum(figures["loss"] for figures in sums.values()).backward()
        graphs.append(counter.frame_count)
    assert not counters["graph_break"]
    assert 0 < graphs[0] == graphs[-1]
