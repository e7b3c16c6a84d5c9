import itertools

import pytest

from metaloom.datasets.loader.metaloader import Layout


def test_every_accepted_layout_covers_the_batch_and_splits_no_group_or_pool():
    accepted = 0
    choices = range(1, 26), (None, 1, 3, 4, 6, 8), (1, 2, 4), (None, 4, 6, 8, 24), (1, 2, 3, 7)
    for batch, micro_batch, group, pool, ranks in itertools.product(*choices):
        layout = Layout(batch, micro_batch, group, pool)
        if layout.problems(ranks):
            continue
        accepted += 1
        rounds = list(zip(*(layout.shares(rank, ranks) for rank in range(ranks)), strict=True))
        assert [slot for shares in rounds for share in shares for slot in share.slots] == list(range(batch))
        for shares in rounds:
            held = [slot for share in shares for slot in share.slots]
            assert held[0] % (pool or 1) == 0
            for share in shares:
                assert list(share.held) == held
                assert held[share.offset :][: len(share.slots)] == list(share.slots)
                assert layout.planned_slots(share) == (list(share.slots) or held[:group])
                assert layout.planned_slots(share)[0] % group == 0
                assert len(share.slots) <= (micro_batch or batch)
    assert accepted > 4000


@pytest.mark.parametrize("micro_batch", [None, 4, 8])
def test_a_node_keeps_to_its_partition_under_accumulation(micro_batch):
    layout = Layout(96, micro_batch, group=4, partitions=3)
    for node in range(3):
        shares = [
            share for rank in (2 * node, 2 * node + 1) for share in layout.shares(rank, 6) if share.slots
        ]
        slots = sorted(slot for share in shares for slot in layout.planned_slots(share))
        assert slots == list(range(32 * node, 32 * (node + 1)))


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 4), (2, 8), (5, 4), (7, None)])
def test_partitions_give_the_same_groups_on_any_layout(ranks, micro_batch):
    layout = Layout(48, micro_batch, group=4, partitions=3)
    shares = [share for rank in range(ranks) for share in layout.shares(rank, ranks) if share.slots]
    slots = [slot for share in shares for slot in layout.planned_slots(share)]
    groups = sorted(slots[start : start + 4] for start in range(0, 48, 4))
    assert groups == [list(range(start, start + 4)) for start in range(0, 48, 4)]


@pytest.mark.parametrize(
    ("layout", "fix"),
    [
        (Layout(32, 4, 4, 32), "Set contrastive_pool to 8 or less"),
        (Layout(32, 3, 4), "Raise micro_batch to 4"),
        (Layout(32, None, 4, 6), "multiple of negative_group"),
        (Layout(20, None, 4, partitions=2), "make batch a multiple of 8"),
    ],
)
def test_a_refusal_names_the_fix(layout, fix):
    (problem,) = layout.problems(2)
    assert fix in problem
