import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.buffer.sum_tree import SumTree


@given(size=st.integers(1, 700), seed=st.integers(0, 1000))
def test_it_finds_what_a_running_sum_finds(size, seed):
    rng = np.random.default_rng(seed)
    tree, naive = SumTree(size), np.zeros(size)
    for _ in range(3):
        indices, values = rng.integers(size, size=40), rng.integers(1, 100, 40).astype(float)
        tree.set(indices, values)
        for index, value in zip(indices, values, strict=True):
            naive[index] = value
    masses = rng.integers(naive.sum(), size=100).astype(float)
    assert tree.find(masses).tolist() == np.searchsorted(naive.cumsum(), masses, side="right").tolist()
    assert (tree.total, tree.smallest) == (naive.sum(), naive[naive > 0].min())


def test_rounding_never_leads_to_an_empty_leaf():
    rng, tree = np.random.default_rng(0), SumTree(5000)
    for _ in range(1000):
        tree.set(rng.integers(700, 3001, 1000), 10.0 ** rng.uniform(-8, 6, 1000))
    assert tree.total == pytest.approx(math.fsum(tree.leaves), rel=1e-14)
    edges = [0.0, np.nextafter(tree.total, 0), tree.total, tree.total * (1 + 1e-9)]
    found = tree.find(np.concatenate([edges, tree.leaves.cumsum()]))
    assert (tree.leaves[found] > 0).all()
    assert found[0] == 700
