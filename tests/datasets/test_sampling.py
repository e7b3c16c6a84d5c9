import numpy as np
import pytest
from scipy.stats import chisquare

from metaloom.datasets.sampling import keyed_rng, keyed_seed, shuffled


def test_keys_that_look_alike_do_not_collide():
    keys = [(7, 1), (7, 1, 0), (71,), ("7", 1), (1, 7), ("7, 1",), ()]
    assert len({keyed_seed(*key) for key in keys}) == len(keys)


def test_the_numbers_never_change():
    """A checkpoint stores only positions, so any change here would make resumed runs repeat samples."""
    assert keyed_seed(88, "order") == 8068564145636994202
    assert keyed_rng(88, "order").integers(1000) == 198
    assert shuffled(np.arange(10), 10, 88).tolist() == [5, 1, 9, 2, 6, 8, 7, 4, 3, 0]


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 255, 256, 257, 1000, 4097])
def test_a_shuffle_is_a_permutation_with_random_access(length):
    whole = shuffled(np.arange(length), length, "key")
    assert sorted(whole) == list(range(length))
    places = np.array([length - 1, 0, length // 2])
    assert shuffled(places, length, "key").tolist() == whole[places].tolist()


def test_every_order_of_a_short_list_is_equally_likely():
    orders = np.array([shuffled(np.arange(4), 4, seed) for seed in range(1200)])
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert chisquare(counts).pvalue > 1e-3


def test_neighbours_scatter_over_a_billion_rows():
    rows = shuffled(np.arange(20_000), 10**9, "key")
    assert len(set(rows.tolist())) == len(rows)
    cells = rows[::2] * 10 // 10**9 * 10 + rows[1::2] * 10 // 10**9
    assert chisquare(np.bincount(cells, minlength=100)).pvalue > 1e-3
