"""A short run of tests/soak.py, whose ranks assert each result and the rank that each error names."""

import pytest

from tests.soak import kill_once, shrink_repeatedly, soak


@pytest.mark.parametrize(("hosts", "operations"), [(1, 7000), (3, 700)])
def test_random_traffic_gives_the_right_results(hosts, operations):
    soak(operations, seed=1, hosts=hosts)


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_every_survivor_names_a_rank_killed_at_a_random_moment(seed, hosts):
    assert kill_once(seed, hosts) > 0


@pytest.mark.parametrize(("seed", "hosts"), [(0, 1), (1, 3)])
def test_survivors_shrink_after_kills_at_random_moments(seed, hosts):
    assert len(shrink_repeatedly(seed, kills=4, hosts=hosts)) == 4
