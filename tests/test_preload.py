import sys

from tests.ranks import run_ranks


def test_the_server_of_the_ranks_has_loaded_everything():
    """multiprocessing hides an ImportError there, and all tests would only be slower."""
    assert run_ranks(lambda rank: "tests.preload" in sys.modules, 1, backend=None) == [True]
