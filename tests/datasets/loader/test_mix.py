import math

import numpy as np
import pytest

from metaloom.datasets.loader.mix import SequentialMix, WeightedMix


def walk(mix, datasets, steps):
    """[steps + 1, datasets]: the steps that each has had. Checks the direct answers on the way."""
    counts = np.zeros((steps + 1, datasets), int)
    for step in range(steps):
        dataset, before = mix.locate(step)
        assert before == counts[step, dataset]
        assert mix.steps_before(step, step % datasets) == counts[step, step % datasets]
        counts[step + 1] = counts[step]
        counts[step + 1, dataset] += 1
    return counts


@pytest.mark.parametrize("seed", range(20))
def test_the_mix_is_never_off_by_the_depth_of_its_tree(seed):
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(sigma=2, size=rng.integers(2, 20))
    weights[1:] *= rng.random(len(weights) - 1) > 0.2
    mix, shares = WeightedMix({0: weights.tolist()}, seed), weights / weights.sum()
    depth = math.ceil(math.log2(len(weights)))
    counts = walk(mix, len(weights), 600)
    assert np.abs(counts - np.arange(601)[:, None] * shares).max() < depth
    assert not counts[-1, weights == 0].any()
    for step in (10**6, 10**12):
        late = [mix.steps_before(step, dataset) for dataset in range(len(weights))]
        assert sum(late) == step
        assert np.abs(late - step * shares).max() < depth


@pytest.mark.parametrize("seed", range(3))
def test_a_weight_of_a_thousandth_gets_its_share_evenly(seed):
    mix = WeightedMix({0: [0.6, 0.001, 0.399]}, seed)
    steps = [step for step in range(5000) if mix.locate(step)[0] == 1]
    assert len(steps) == pytest.approx(5, abs=1)
    assert np.diff(steps) == pytest.approx(1000, abs=3)


@pytest.mark.parametrize("seed", range(10))
def test_each_stage_of_a_schedule_holds_its_weights(seed):
    rng = np.random.default_rng(seed)
    starts = [0, *sorted(rng.choice(np.arange(1, 500), 4, replace=False).tolist())]
    stages = {start: rng.permutation([0, *rng.random(3)]) for start in starts}
    counts = walk(WeightedMix({start: w.tolist() for start, w in stages.items()}, seed), 4, 500)
    for (start, weights), stop in zip(stages.items(), [*starts[1:], 500], strict=True):
        drawn = counts[start : stop + 1] - counts[start]
        assert np.abs(drawn - np.arange(len(drawn))[:, None] * weights / weights.sum()).max() < 2
        assert not drawn[-1, weights == 0].any()


@pytest.mark.parametrize("seed", range(20))
def test_sequential_turns_match_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    lengths, batches, positions = (rng.integers(1, top, 3).tolist() for top in (30, 12, 50))
    expected, drawn = [], [position % length for position, length in zip(positions, lengths, strict=True)]
    for passes in range(1, 200):
        for dataset in range(3):
            while drawn[dataset] < passes * lengths[dataset]:
                drawn[dataset] += batches[dataset]
                expected.append(dataset)
    counts = walk(SequentialMix(lengths, batches, positions), 3, 40)
    assert np.diff(counts, axis=0).argmax(1).tolist() == expected[:40]
    mix = SequentialMix(lengths, batches, positions)
    for step in rng.permutation(len(expected))[:100].tolist():
        assert mix.locate(step) == (expected[step], expected[:step].count(expected[step]))


def test_a_late_sequential_step_is_found_exactly():
    mix = SequentialMix(lengths=[7, 3], batches=[2, 1], positions=[0, 0])  # Two cycles take 13 steps.
    for cycles in (10**6, 10**13):
        assert mix.locate(13 * cycles + 5) == (1, 6 * cycles + 1)
