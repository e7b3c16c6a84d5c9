"""The update against plain torch: AdamW, clip_grad_norm_ and GradScaler."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

from metaloom.engine.optim import optimizer as optimizers
from metaloom.engine.optim.optimizer import Optimizer, OptimizerConfig
from metaloom.errors import InputError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def twins(device):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    model = nn.ModuleDict({"body": body, "head": nn.Linear(8, 1), "rare": nn.Linear(8, 1)}).to(device)
    return model, copy.deepcopy(model)


def loss_of(model, step):
    rows = torch.randn(16, 4, generator=torch.Generator().manual_seed(step)).to(model.head.weight.device)
    return (model["rare" if step % 4 == 3 else "head"](model.body(rows)) - rows[:, :1]).square().mean()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clip", [0, 0.5, 1000])
def test_groups_decay_and_clipping_match_torch(device, clip):
    groups = {"body": {"lr_scale": 0.5}, "body.2": {"lr_scale": 2, "weight_decay": 0.3}}
    config = OptimizerConfig(lr=0.01, weight_decay=0.1, clip=clip, warmup=3, groups=groups)
    ours, theirs = twins(device)
    optimizer = Optimizer(ours, config, torch.device(device), fp16=False)
    first, norm, last = theirs.body
    members = [
        ([first.weight], 0.5, 0.1),
        ([first.bias, norm.weight, norm.bias], 0.5, 0),
        ([last.weight], 2, 0.3),
        ([last.bias], 2, 0),
        ([theirs.head.weight, theirs.rare.weight], 1, 0.1),
        ([theirs.head.bias, theirs.rare.bias], 1, 0),
    ]
    oracle = torch.optim.AdamW(
        [{"params": group, "lr": 0.01 * scale, "weight_decay": decay} for group, scale, decay in members],
        betas=(0.9, 0.98),
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(oracle, lambda step: min((step + 1) / 3, (12 - step) / 9))
    for step in range(12):
        optimizer.backward(loss_of(ours, step))
        norm, _ = optimizer.step(config.rate(step, 12))
        oracle.zero_grad()
        loss_of(theirs, step).backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), clip or math.inf))
        oracle.step()
        schedule.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_the_loss_scale_moves_as_torchs_does(device, monkeypatch):
    monkeypatch.setattr(optimizers, "_STEPS_TO_DOUBLE_SCALE", 3)
    ours, theirs = twins(device)
    optimizer = Optimizer(ours, OptimizerConfig(weight_decay=0, clip=0.5), torch.device(device), fp16=True)
    oracle = torch.optim.AdamW(theirs.parameters(), lr=1e-3, betas=(0.9, 0.98), weight_decay=0)
    scaler, scales = torch.amp.GradScaler(device, growth_interval=3), []
    for step in range(24):
        with torch.autocast(device, torch.float16):
            losses = loss_of(ours, step), loss_of(theirs, step)
        optimizer.backward(losses[0])
        optimizer.step(1e-3)
        oracle.zero_grad()
        scaler.scale(losses[1]).backward()
        scaler.unscale_(oracle)
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        scaler.step(oracle)
        scaler.update()
        scales.append(scaler.get_scale())
        assert optimizer.tensors()["loss_scale"] == scales[-1]
    assert {later / earlier for earlier, later in itertools.pairwise(scales)} == {0.5, 1, 2}
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645]), ("constant", [1, 1, 1, 1])],
)
@pytest.mark.parametrize("warmup", [4, 0.5])
def test_schedules(schedule, rates, warmup):
    config = OptimizerConfig(lr=1, warmup=warmup, schedule=schedule)
    assert [config.rate(step, 8) for step in range(8)] == pytest.approx(
        [0.25, 0.5, 0.75, 1, *rates], abs=1e-5
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["Adam", "Adamax", "SGD"])
def test_the_other_optimisers_match_torch_and_skip_a_broken_step(device, kind):
    decays = {"weight_decay": 0.1, "norm_weight_decay": 0.2, "bias_weight_decay": 0.3}
    groups = {"head": {"bias_lr_scale": 3, "bias_weight_decay": 0}, "rare.bias": {"weight_decay": 0.4}}
    config = OptimizerConfig(kind=kind, clip=0.5, bias_lr_scale=2, groups=groups, **decays)
    ours, theirs = twins(device)
    optimizer = Optimizer(ours, config, torch.device(device), fp16=False)
    special = {"body.1.weight": (1, 0.2), "head.bias": (3, 0), "rare.bias": (2, 0.4)}
    members = [
        (parameter, *special.get(name, (2, 0.3) if name.endswith("bias") else (1, 0.1)))
        for name, parameter in theirs.named_parameters()
    ]
    oracle = getattr(torch.optim, kind)(
        [{"params": [value], "lr": 0.01 * scale, "weight_decay": decay} for value, scale, decay in members],
        **({"momentum": 0.9} if kind == "SGD" else {"betas": (0.9, 0.98)}),
    )
    for step in range(9):
        if step in (0, 5):
            optimizer.backward(loss_of(ours, step) * math.nan)
            assert not optimizer.step(0.01)[0].isfinite()
        optimizer.backward(loss_of(ours, step))
        optimizer.step(0.01)
        oracle.zero_grad()
        loss_of(theirs, step).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        oracle.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "step", "drop_every": 3, "warmup": 2}, [4, 8, 8, 8, 8, 4, 4, 4]),
        ({"schedule": "multistep", "milestones": "3,0.75", "warmup": 0}, [8, 8, 8, 4, 4, 4, 2, 2]),
        ({"schedule": "constant", "warmup": 4, "warmup_from": 0.5}, [5, 6, 7, 8, 8, 8, 8, 8]),
    ],
)
def test_schedules_that_drop_or_start_high(settings, rates):
    config = OptimizerConfig(lr=8, gamma=0.5, **settings)
    assert [config.rate(step, 8) for step in range(8)] == pytest.approx(rates)


def test_a_group_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match=r"optimizer.groups.body.7: .* Did you mean 'body"):
        Optimizer(twins("cpu")[0], OptimizerConfig(groups={"body.7": {}}), torch.device("cpu"), fp16=False)
