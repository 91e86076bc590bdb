"""Compares calls of a parallel model with one process that runs each rank's batch in turn, as DDP would."""

import copy

import torch
import torch.distributed as dist

import stageplan as sp
from stageplan.capture.batch import as_arguments
from stageplan.torch_internals import pytree
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.models import tokens


def own_tokens(rank, seed=0):
    """Each rank has another number of rows, of another length."""
    return tokens(rows=1 + (rank + seed) % 3, length=12 - 2 * ((rank + seed) % 4), seed=10 * seed + rank)


def of_logits(output):
    """It cannot be traced, and uses two outputs."""
    return output.loss + output.logits.square().mean() * float(output.logits.shape[1] > 9)


def called(model, inputs):
    args, kwargs = as_arguments(inputs)
    return model(*args, **kwargs)


class CalledPair:
    def __init__(self, build, inputs, layout=None, **options):
        torch.manual_seed(0)
        self.model = build()
        self.reference = copy.deepcopy(self.model)
        self.parallel = sp.parallelize(self.model, inputs, layout=layout, **{"called": True} | options)

    def expected(self, loss_of, ranks=None):
        """Adds the mean of the ranks' gradients to the reference's. `loss_of` takes a model and a rank."""
        losses = {rank: loss_of(self.reference, rank) for rank in ranks or range(dist.get_world_size())}
        (sum(losses.values()) / dist.get_world_size()).backward()
        return losses

    def step(self, loss_of):
        loss = loss_of(self.parallel, dist.get_rank())
        loss.backward()
        assert_near(loss.detach(), self.expected(loss_of)[dist.get_rank()].detach(), "the loss")
        assert_same_gradients(self.parallel, self.reference)

    @torch.no_grad()
    def assert_same_outputs(self, inputs):
        found, expected = (pytree.tree_leaves(called(model, inputs)) for model in (self.parallel, self.reference))
        found, expected = ([each for each in leaves if torch.is_tensor(each)] for leaves in (found, expected))
        for ours, theirs in zip(found, expected, strict=True):
            assert not ours.requires_grad
            assert_near(ours, theirs, "an output")
