"""Compares a parallel model with the same model in one process, on the whole batch."""

import contextlib
import copy
import warnings
from collections.abc import Mapping
from unittest import mock

import torch

import stageplan as sp
from stageplan.modules import restoring_modes
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.torch_internals import local, pytree
from tests.support.models import tokens

TOLERANCE = 1e-4


def reference_loss(model, inputs, target=None, loss_fn=None):
    if isinstance(inputs, Mapping):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    loss = loss_fn(output, target) if loss_fn else getattr(output, "loss", output)
    return loss[0] if isinstance(loss, tuple) else loss


def assert_near(found, expected, what, floor=0.0):
    """Within `TOLERANCE` of the expected tensor's largest entry."""
    assert found.shape == expected.shape, what
    found, expected = found.cpu(), expected.cpu()
    if expected.numel():
        error, size = (found.double() - expected.double()).abs().max(), expected.double().abs().max()
        assert error <= TOLERANCE * max(size, floor), f"{what} is off by {error:.3g} of {size:.3g}"


def whole_gradients(parallel):
    """The raw gradients of the parameters that this rank holds, in the model's own order."""
    gradients = {}
    for name, held in parallel._runtime.parameters.held.items():
        gradients[name] = None if held.parameter.grad is None else held.whole(held.parameter.grad)
        if gradients[name] is not None:  # gathering reads one copy of a replicated gradient, so check this rank's too
            own, expected = local(held.parameter.grad).cpu(), held.shard_of(gradients[name]).cpu()
            assert torch.allclose(own, expected, rtol=0, atol=0, equal_nan=True), name
    return gradients


def assert_same_gradients(parallel, reference):
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    # A gradient that is zero in exact arithmetic, such as a key bias's, is rounding noise on both sides.
    floor = 1e-3 * max(float(gradient.abs().max()) for gradient in expected.values() if gradient is not None)
    for name, gradient in whole_gradients(parallel).items():
        assert (gradient is None) == (expected[name] is None), f"only one side has a gradient for {name}"
        if gradient is not None:
            assert_near(gradient, expected[name], f"the gradient of {name}", floor)
    held = {name for stage in parallel.plan.stages for name in stage.parameters}
    assert held == expected.keys()


@contextlib.contextmanager
def evaluating(model):
    """A model that the user has put in eval mode keeps its parts' modes."""
    with restoring_modes(model):
        yield model.eval() if model.training else model


class Pair:
    """A parallel model and its one-process twin, stepped together."""

    def __init__(self, build, inputs, layout=None, *, target=None, loss_fn=None, **options):
        torch.manual_seed(0)
        self.model = build()
        self.reference, self.loss_fn = copy.deepcopy(self.model), loss_fn
        if not any(module.training for module in self.reference.modules()):
            self.reference.train()
        self.parallel = sp.parallelize(self.model, inputs, target=target, loss_fn=loss_fn, layout=layout, **options)

    def change(self, change):
        """Do the same to both models."""
        change(self.model)
        change(self.reference)

    def step(self, inputs, target=None, scale=1.0):
        """Step both, and assert that the losses and the accumulated gradients match."""
        loss = self.parallel.step(inputs, target, scale)
        expected = reference_loss(self.reference, inputs, target, self.loss_fn)
        (scale * expected).backward()
        assert_near(loss, expected.detach(), "the loss")
        assert_same_gradients(self.parallel, self.reference)
        return loss

    @torch.no_grad()
    def evaluate(self, inputs, target=None):
        with evaluating(self.reference):
            expected = reference_loss(self.reference, inputs, target, self.loss_fn)
        assert_near(loss := self.parallel.evaluate(inputs, target), expected, "the loss")
        return loss

    def assert_same_buffers(self):
        ours, theirs = (model.named_buffers(remove_duplicate=False) for model in (self.model, self.reference))
        for (name, found), (_, expected) in zip(ours, theirs, strict=True):
            assert_near(found, expected.detach(), name)

    def assert_same_weights(self):
        for name, found in whole_parameters(self.parallel).items():
            assert_near(found.detach(), self.reference.get_parameter(name).detach(), name)


def matches(build, inputs, layout=None, *, target=None, **options):
    """Assert that one step matches, and return the plan."""
    pair = Pair(build, inputs, layout, target=target, **options)
    pair.step(inputs, target)
    return pair.parallel.plan


def pieces_of(pair, batch):
    plan = pair.parallel.plan
    count = plan.microbatches * plan.stages[0].dp
    return [pytree.tree_map_only(torch.Tensor, lambda t, at=at: t.chunk(count)[at], batch) for at in range(count)]


def step_in_pieces(pair, inputs, target=None):
    """Where rows interact, the reference is the mean loss over the same pieces of the batch."""
    pieces = pieces_of(pair, (inputs, target))
    expected = sum(reference_loss(pair.reference, *piece, pair.loss_fn) for piece in pieces) / len(pieces)
    expected.backward()
    assert_near(pair.parallel.step(inputs, target), expected.detach(), "the loss")
    assert_same_gradients(pair.parallel, pair.reference)


def whole_parameters(parallel):
    """The values of the parameters that this rank holds."""
    return {name: held.whole(held.parameter) for name, held in parallel._runtime.parameters.held.items()}


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def counting_captures():
    """A context that yields a mock, whose `call_count` is the number of times that the model was captured."""
    return mock.patch.object(ReadTracker, "capture", autospec=True, side_effect=ReadTracker.capture)


def train_through_checkpoints(build, layouts, folder):
    """An update under each layout in turn, each from the checkpoint of the one before."""
    reference = None
    for at, layout in enumerate(layouts):
        pair = Pair(build, tokens(), layout)
        optimizer = torch.optim.SGD(pair.parallel.parameters(), 0.1, momentum=0.9)
        if reference:
            pair.parallel.load_checkpoint(folder / str(at - 1), optimizer)
        else:
            reference = pair.reference, torch.optim.SGD(pair.reference.parameters(), 0.1, momentum=0.9)
        pair.reference = reference[0]
        pair.step(tokens(seed=at))
        for each in (optimizer, reference[1]):
            each.step()
            each.zero_grad()
        pair.assert_same_weights()
        pair.parallel.save_checkpoint(folder / str(at), optimizer)


def latest_stages(parallel):
    """This rank's, as they were lowered for the latest step."""
    *_, executable = parallel._runtime.programs._lowered.by_key.values()
    return executable.lowered.stages.values()
