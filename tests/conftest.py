import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """`ranks(4)` gives four running ranks."""
    pools = {}
    yield lambda count: pools.setdefault(count, Ranks(count))
    for pool in pools.values():
        pool.close()
