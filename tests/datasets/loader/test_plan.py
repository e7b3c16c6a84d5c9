from collections import defaultdict

import numpy as np
import pytest

from metaloom.datasets.loader.plan import Origin, StepPlan, Stream
from metaloom.errors import InputError


def streams_of(plan, steps):
    samples = defaultdict(list)
    for planned in map(plan.batch_at, steps):
        samples[planned.dataset] += plan.indices(planned).tolist()
    return samples


def random_streams(rng, names):
    return {
        name: Stream(int(rng.integers(12, 40)), int(rng.integers(1, 50)), 0.3 + rng.random())
        for name in names
    }


@pytest.mark.parametrize("order", ["weighted", "sequential"])
@pytest.mark.parametrize("seed", range(5))
def test_each_pass_holds_every_sample_once_in_a_new_order(order, seed):
    streams = random_streams(np.random.default_rng(seed), "abc")
    for name, samples in streams_of(StepPlan(streams, seed, order), range(150)).items():
        length = streams[name].length
        passes = [tuple(samples[n * length : (n + 1) * length]) for n in range(len(samples) // length)]
        assert passes
        assert all(sorted(one) == list(range(length)) for one in passes)
        assert len(set(passes)) == len(passes)


@pytest.mark.parametrize("seed", range(10))
def test_no_change_of_mix_disturbs_a_datasets_stream(seed):
    rng, origin, drawn = np.random.default_rng(seed), Origin(), defaultdict(list)
    for _ in range(6):
        chosen = random_streams(rng, rng.choice(list("abcd"), rng.integers(1, 5), replace=False).tolist())
        streams = {name: Stream(23, stream.batch, stream.weight) for name, stream in chosen.items()}
        plan = StepPlan(streams, seed, ["weighted", "sequential"][rng.integers(2)], origin=origin)
        stop = origin.step + int(rng.integers(12))
        for name, samples in streams_of(plan, range(origin.step, stop)).items():
            drawn[name] += samples
        origin = Origin(stop, plan.positions(stop))
    assert drawn
    for name, samples in drawn.items():
        assert origin.positions[name] == len(samples)
        assert streams_of(StepPlan({name: Stream(23, len(samples))}, seed), [0])[name] == samples


def test_the_plan_depends_on_seed_and_names_but_not_on_their_order():
    def first_steps(names, seed):
        return streams_of(StepPlan({name: Stream(50, 5) for name in names}, seed), range(9))

    assert first_steps("abc", 1) == first_steps("cab", 1) != first_steps("abc", 2)
    assert first_steps("abc", 1)["a"] != first_steps("abc", 1)["b"]


def test_default_weights_are_steps_per_epoch():
    plan = StepPlan({"long": Stream(600, 10), "short": Stream(100, 5)}, 0)
    assert (plan.steps_for(1), plan.steps_for(0.1)) == (80, 8)
    assert plan.positions(80) == {"long": 600, "short": 100}


def test_weights_and_temperature_follow_their_schedules():
    streams = {"a": Stream(9, 1, {0: 9, 200: 0}), "b": Stream(9, 1, 1)}
    plan = StepPlan(streams, 0, temperature={0: 1, 100: 2})
    assert [plan.positions(step)["a"] for step in (100, 200, 300)] == [90, 165, 165]
    resumed = StepPlan(streams, 0, temperature={0: 1, 100: 2}, origin=Origin(160, {"a": 1000}))
    assert resumed.positions(300) == {"a": 1030, "b": 110}


def test_a_stage_without_any_weight_is_refused():
    with pytest.raises(InputError, match="weight 0 from step 7"):
        StepPlan({"a": Stream(9, 1, {0: 1, 7: 0})}, 0)


def test_each_partition_walks_its_own_rows_once_per_pass():
    plan = StepPlan({"a": Stream(31, 6, partitions=3)}, 0)
    batches = np.array([plan.indices(plan.batch_at(step)) for step in range(11)])
    for part, rows in zip(np.hsplit(batches, 3), [range(10), range(10, 20), range(20, 31)], strict=True):
        for one_pass in part.ravel()[: 2 * len(rows)].reshape(2, -1):
            assert sorted(one_pass) == list(rows)


def test_any_slots_of_any_step_are_answered_directly():
    plan = StepPlan({"a": Stream(10**12, 4096, partitions=8)}, 0)
    planned = plan.batch_at(10**10)
    assert planned.first == 4096 * 10**10
    assert plan.indices(planned, range(500, 530)).tolist() == plan.indices(planned)[500:530].tolist()
