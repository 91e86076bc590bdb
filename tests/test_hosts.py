"""Two hosts, each a network namespace with a folder of its own. `make test-hosts` needs root and iproute2."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.support.processes import numbers, output_of, python

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="It needs root and iproute2."),
]
ADDRESSES = ("192.168.231.1", "192.168.231.2")
SCRIPT = """
import torch
from tests.support.compare import Pair
from tests.support.models import llama, tokens
import stageplan as sp

pair = Pair(lambda: llama(2), tokens(), sp.Layout(pp=2, dp=2, zero=3), cache="plans")
if torch.distributed.get_rank() % 2 == 0:
    print("nodes", pair.parallel.plan.cluster.nodes)
optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (pair.parallel, pair.reference)]
for _ in range(3):
    loss = pair.step(tokens())  # which compares the gradients with one process
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    if torch.distributed.get_rank() % 2 == 0:
        print("loss", float(loss))
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"stageplan-{os.getpid()}-{at}" for at in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            ip(f"netns add {name}")
            undo.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES):
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


def test_two_hosts_train_as_one_job_without_a_shared_cache(hosts, tmp_path):
    agent = ["-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 2, "--master-addr", ADDRESSES[0]]
    with contextlib.ExitStack() as stack:
        processes = []
        for at, name in enumerate(hosts):
            (folder := tmp_path / name).mkdir()
            (folder / "train.py").write_text(SCRIPT)
            options = {"within": ["ip", "netns", "exec", name], "environment": {"GLOO_SOCKET_IFNAME": "wire"}}
            arguments = [*agent, "--node-rank", at, "--local-addr", ADDRESSES[at], "train.py"]
            processes.append(stack.enter_context(python(*arguments, cwd=folder, **options)))
        first, second = map(output_of, processes)
    assert first == second and numbers("nodes", first) == [2]
    assert numbers("loss", first)[2] < numbers("loss", first)[0]
    assert [len(list((tmp_path / name).glob("plans/*.json"))) for name in hosts] == [1, 0]
