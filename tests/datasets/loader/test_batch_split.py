import itertools

import pytest

from metaloom.datasets.loader.metaloader import BatchSplit


def test_every_accepted_layout_covers_the_batch_and_splits_no_group_or_pool():
    accepted = 0
    choices = range(1, 26), (None, 1, 3, 4, 6, 8), (1, 2, 4), (None, 4, 6, 8, 24), (1, 2, 3, 7)
    for batch, micro_batch, group, pool, ranks in itertools.product(*choices):
        split = BatchSplit(batch, micro_batch, group, pool)
        if split.problems(ranks):
            continue
        accepted += 1
        rounds = list(zip(*(split.rank_slices(rank, ranks) for rank in range(ranks)), strict=True))
        assert [
            slot for rank_slices in rounds for rank_slice in rank_slices for slot in rank_slice.slots
        ] == list(range(batch))
        for rank_slices in rounds:
            held = [slot for rank_slice in rank_slices for slot in rank_slice.slots]
            assert held[0] % (pool or 1) == 0
            for rank_slice in rank_slices:
                assert list(rank_slice.held) == held
                assert held[rank_slice.offset :][: len(rank_slice.slots)] == list(rank_slice.slots)
                assert split.planned_slots(rank_slice) == (list(rank_slice.slots) or held[:group])
                assert split.planned_slots(rank_slice)[0] % group == 0
                assert len(rank_slice.slots) <= (micro_batch or batch)
    assert accepted > 4000


@pytest.mark.parametrize("micro_batch", [None, 4, 8])
def test_a_node_keeps_to_its_partition_under_accumulation(micro_batch):
    split = BatchSplit(96, micro_batch, group=4, partitions=3)
    for node in range(3):
        rank_slices = [
            rank_slice
            for rank in (2 * node, 2 * node + 1)
            for rank_slice in split.rank_slices(rank, 6)
            if rank_slice.slots
        ]
        slots = sorted(slot for rank_slice in rank_slices for slot in split.planned_slots(rank_slice))
        assert slots == list(range(32 * node, 32 * (node + 1)))


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 4), (2, 8), (5, 4), (7, None)])
def test_partitions_give_the_same_groups_on_any_layout(ranks, micro_batch):
    split = BatchSplit(48, micro_batch, group=4, partitions=3)
    rank_slices = [
        rank_slice
        for rank in range(ranks)
        for rank_slice in split.rank_slices(rank, ranks)
        if rank_slice.slots
    ]
    slots = [slot for rank_slice in rank_slices for slot in split.planned_slots(rank_slice)]
    groups = sorted(slots[start : start + 4] for start in range(0, 48, 4))
    assert groups == [list(range(start, start + 4)) for start in range(0, 48, 4)]


@pytest.mark.parametrize(
    ("split", "fix"),
    [
        (BatchSplit(32, 4, 4, 32), "Set contrastive_pool to 8 or less"),
        (BatchSplit(32, 3, 4), "Raise micro_batch to 4"),
        (BatchSplit(32, None, 4, 6), "multiple of negative_group"),
        (BatchSplit(20, None, 4, partitions=2), "make batch a multiple of 8"),
    ],
)
def test_a_refusal_names_the_fix(split, fix):
    (problem,) = split.problems(2)
    assert fix in problem
