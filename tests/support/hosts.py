"""Two hosts, each a network namespace, joined by a link that can be slowed. It needs root and iproute2."""

import contextlib
import os
import shutil
import subprocess

from tests.support.processes import output_of, python

ADDRESSES = ("192.168.231.1", "192.168.231.2")
ARE_AVAILABLE = os.geteuid() == 0 and bool(shutil.which("ip"))


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def slowing(mbit):
    """A command for a host. A message within the burst passes at once. With under 2 ms of it, tbf falls short."""
    return f"tc qdisc replace dev wire root tbf rate {mbit}mbit burst {250 * mbit} latency 400ms"


@contextlib.contextmanager
def two_hosts(mbit=None):
    """Yields their names."""
    names = [f"stageplan-{os.getpid()}-{at}" for at in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            ip(f"netns add {name}")
            undo.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES):
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
            if mbit:
                ip(f"netns exec {name} {slowing(mbit)}")
        yield names


def torchrun_on(hosts, at, *arguments, environment=None, **options):
    """A context that yields the agent's process."""
    environment = {"GLOO_SOCKET_IFNAME": "wire"} | (environment or {})
    agent = "-m", "torch.distributed.run", "--local-addr", ADDRESSES[at]
    return python(*agent, *arguments, within=["ip", "netns", "exec", hosts[at]], environment=environment, **options)


def run_on_both(hosts, ranks_on_each, *arguments, folders=(None, None), **options):
    """Returns what each has printed."""
    job = "--nnodes", 2, "--nproc-per-node", ranks_on_each, "--master-addr", ADDRESSES[0]
    with contextlib.ExitStack() as stack:
        agents = [
            stack.enter_context(torchrun_on(hosts, at, *job, "--node-rank", at, *arguments, cwd=folder, **options))
            for at, folder in enumerate(folders)
        ]
        return list(map(output_of, agents))
