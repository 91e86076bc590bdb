import gc

import pytest
import torch

from tests.support.ranks import Ranks
from tests.support.shared_captures import sharing_captures


def pytest_addoption(parser):
    parser.addoption("--backend", default="gloo", choices=["gloo", "nccl"], help="under nccl, all ranks share one GPU")


def pytest_collection_finish():
    torch.set_num_threads(1)
    gc.freeze()  # or every full collection would walk all of torch and transformers


@pytest.fixture(scope="session")
def pools():
    running = {}
    yield running
    for pool in running.values():
        pool.close()


@pytest.fixture(scope="session")
def captures(tmp_path_factory, request):
    """A folder for this run alone, which its workers share."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(request.config, "workerinput") else base) / "captures"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def shared_captures(captures, request):
    """The folder, if this test shares its captures."""
    folder = None if request.node.get_closest_marker("own_captures") else captures
    with sharing_captures(folder):
        yield folder


@pytest.fixture
def ranks(pools, shared_captures, request):
    """`ranks(4)` gives four running ranks."""

    def running(count):
        pool = pools.setdefault(count, Ranks(count, request.config.getoption("backend")))
        pool.captures = shared_captures
        return pool

    return running
