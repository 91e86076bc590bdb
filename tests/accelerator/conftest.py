import traceback

import pytest

from tests.support.ranks import Ranks


@pytest.fixture
def accelerator(pools, shared_captures):
    """`accelerator(function, *args)` calls the function in the one process that may register the pretend device."""
    process = pools.setdefault("accelerator", Ranks(1))
    process.captures = shared_captures

    def run(function, *args, **kwargs):
        def case():  # an error that got out would end the process, and a new one takes seconds to warm up
            try:
                return function(*args, **kwargs), None
            except (Exception, pytest.fail.Exception):
                return None, traceback.format_exc()

        ((result, failure),) = process.run(case)
        if failure:
            pytest.fail(failure, pytrace=False)
        return result

    return run
