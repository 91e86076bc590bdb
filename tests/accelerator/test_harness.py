"""Each check of the pretend accelerator and of the replay can fail."""

import pytest
import torch
import torch.distributed as dist

from tests.accelerator.device import NAME, host_waits
from tests.accelerator.job import as_rank
from tests.accelerator.replay import Deadlock, Mismatch, communicators, replay


def ones(*shape, **options):
    return torch.ones(*shape, device=NAME, **options)


def test_operators_may_not_mix_devices(accelerator):
    def case():
        mixing = [
            lambda: ones(2) + torch.ones(2),
            lambda: torch.cat([ones(2), torch.ones(2)]),
            lambda: torch.zeros(()).add_(ones(())),
            lambda: torch.ones(2)[ones(1, dtype=torch.int64)],
            lambda: torch.nn.functional.embedding(torch.tensor([0]), ones(2, 2)),
        ]
        with as_rank():
            for call in mixing:
                with pytest.raises(RuntimeError, match="same device"):
                    call()
            return (torch.arange(3, device=NAME) * torch.tensor(2)).tolist()

    assert accelerator(case) == [0, 2, 4]


def test_waits_on_the_host_are_counted(accelerator):
    waiting = {
        "item": lambda: ones(1).item(),
        "bool": lambda: bool(ones(1)),
        "tolist": lambda: ones(2).tolist(),
        "cpu": lambda: ones(2).cpu(),
        "copy to the host": lambda: torch.ones(2).copy_(ones(2)),
        "to": lambda: torch.ones(2).to(NAME),
        "copy to the device": lambda: ones(2).copy_(torch.ones(2)),
        "tensor": lambda: torch.tensor([1.0], device=NAME),
        "nonzero": lambda: ones(2).nonzero(),
        "equal": lambda: torch.equal(ones(2), ones(2)),
        "mask": lambda: ones(2)[ones(2) > 0],
        "list as an index": lambda: ones(2)[[0, 1]],
        "in backward": lambda: torch.ones(2, requires_grad=True).to(NAME, non_blocking=True).sum().backward(),
        "event": lambda: torch.get_device_module(NAME).Event().synchronize(),
    }
    free = {
        "to, not blocking": lambda: torch.ones(2).to(NAME, non_blocking=True),
        "copy, not blocking": lambda: ones(2).copy_(torch.ones(2), non_blocking=True),
        "cast": lambda: ones(2).double(),
        "index": lambda: ones(2)[ones(1, dtype=torch.int64)],
        "repeat": lambda: ones(2).repeat_interleave(2),
        "query": lambda: torch.get_device_module(NAME).current_stream().query(),
    }

    def count(call):
        with host_waits() as waits:
            call()
        return len(waits)

    def case():
        with as_rank():
            return {name: count(call) for name, call in (waiting | free).items()}

    assert accelerator(case) == dict.fromkeys(waiting, 1) | dict.fromkeys(free, 0)


def test_collectives_need_contiguous_tensors_on_the_groups_device(accelerator):
    def case():
        with as_rank(0, 2) as calls:
            group, host = dist.new_group(), dist.new_group(backend="fake")
            for call in (dist.all_reduce, lambda tensor, group: dist.send(tensor, 1, group)):
                with pytest.raises(RuntimeError, match="on cpu"):
                    call(torch.ones(2), group=group)
                with pytest.raises(RuntimeError, match="not contiguous"):
                    call(ones(2, 2).T, group=group)
                with pytest.raises(RuntimeError, match=f"on {NAME}"):
                    call(ones(2), group=host)
                call(torch.ones(2, 2).T, group=host)
        return len(calls)

    assert accelerator(case) == 4


def recorded(program):
    calls_by_rank = []
    for rank in range(2):
        with as_rank(rank, 2) as calls:
            program(rank)
        calls_by_rank.append(calls)
    return calls_by_rank


def exchange(rank):
    dist.batch_isend_irecv([dist.P2POp(start, ones(2), 1 - rank) for start in (dist.isend, dist.irecv)])


def both_send_first(rank):
    dist.isend(ones(2), 1 - rank)
    dist.irecv(ones(2), 1 - rank)


def groups_in_another_order(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in reversed(groups) if rank else groups:
        dist.all_reduce(ones(2), group=group)


def one_end_batched(rank):
    dist.recv(ones(2), 0) if rank else dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(2), 1)])


FAULTS = {
    "both send first": (Deadlock, both_send_first),
    "groups used in another order": (Deadlock, groups_in_another_order),
    "one stays away": (Deadlock, lambda rank: rank or dist.all_reduce(ones(2))),
    "groups made in another order": (Mismatch, lambda rank: [dist.new_group([at]) for at in (rank, 1 - rank)]),
    "size": (Mismatch, lambda rank: dist.all_reduce(ones(2 + rank))),
    "size of a transfer": (Mismatch, lambda rank: dist.recv(ones(3), 0) if rank else dist.send(ones(2), 1)),
    "dtype": (Mismatch, lambda rank: dist.all_reduce(ones(2, dtype=torch.int32 if rank else torch.float32))),
    "kind": (Mismatch, lambda rank: dist.all_reduce(ones(2)) if rank else dist.broadcast(ones(2), 0)),
    "reduction": (Mismatch, lambda rank: dist.all_reduce(ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)),
    "root": (Mismatch, lambda rank: dist.broadcast(ones(2), rank)),
    "communicator": (Mismatch, one_end_batched),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_replay_finds(accelerator, fault):
    error, program = FAULTS[fault]
    calls_by_rank = accelerator(recorded, program)
    with pytest.raises(error):
        replay(calls_by_rank)


def test_a_batch_blocks_as_one_and_only_a_lone_transfer_needs_a_communicator_for_the_pair(accelerator):
    batched, alone = accelerator(recorded, exchange), accelerator(recorded, both_send_first)
    replay(batched)
    assert (communicators(batched[0]), communicators(alone[0])) == ({(0, "all", (0, 1))}, {(0, "pair", (0, 1))})
