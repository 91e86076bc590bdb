"""What a forward pass does besides computing: it has the effect that it has in one process, or is refused."""

import collections
import copy
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, assert_same_gradients, counting_captures, no_warnings
from tests.support.marks import few_by_default, long
from tests.support.models import Calling, Layer, randn

pytestmark = pytest.mark.own_captures
X = randn(4, 8)
DATA = Layout(dp=2, microbatches=2)


def holding(forward, **attributes):
    def build():
        model = Calling(forward, layer=Layer())
        vars(model).update(copy.deepcopy(attributes))
        return model

    return build


class WarmUp:
    calls = 0

    def __call__(self, output, _):
        self.calls += 1
        return output.square().mean() * self.calls


class Lengthening:
    def __init__(self):
        self.seen = []

    def __call__(self, output, _):
        self.seen.append(None)
        return output.square().mean() / len(self.seen)


@pytest.mark.parametrize(("kind", "captures"), [(WarmUp, 3), long(Lengthening, 5)])
def test_a_loss_that_counts_its_calls_matches(ranks, kind, captures):
    def case():
        ours, theirs = kind(), kind()
        sp.Planner(Layer(), X, loss_fn=ours)
        pair = Pair(Layer, X, DATA, loss_fn=ours)
        pair.loss_fn = theirs
        with counting_captures() as counted:
            for _ in range(6):
                pair.step(X)
        assert vars(ours) == vars(theirs) and counted.call_count == captures

    ranks(2).run(case)


@pytest.mark.long
def test_a_first_call_may_differ_from_the_later_ones(ranks):
    def forward(m, x):
        gain, m.is_new = 3 if m.is_new else 1, False
        return m.layer(x).square().mean() * gain

    def case():
        pair = Pair(holding(forward, is_new=True), X, DATA, trials=2)
        assert [float(pair.step(X) / pair.step(X)) for _ in range(2)] == pytest.approx([3, 1])

    ranks(2).run(case)


@pytest.mark.parametrize("replaces", [long(False), True])
def test_a_hook_may_collect_tensors_for_the_loss_in_a_list_that_the_loop_empties(ranks, replaces):
    def forward(m, x):
        m.terms.append(m.layer(x).square().mean())
        return sum(m.terms)

    def case():
        pair = Pair(holding(forward, terms=[]), X, DATA)
        with counting_captures() as captures, no_warnings():
            for _ in range(3):
                pair.step(X)
                (stored,) = pair.model.terms
                pair.change(lambda model: setattr(model, "terms", []) if replaces else model.terms.clear())
        assert captures.call_count == 0
        with pytest.raises(sp.CaptureError, match=r"stored a tensor in model\.terms.*as a metric"):
            stored.item()
        pair.step(X)
        with pytest.raises(sp.CaptureError, match="keeps no values after its call"):
            pair.parallel.step(X)

    ranks(2).run(case)


def test_a_weight_that_a_hook_computes_anew_in_each_call_matches(ranks):
    def case():
        model, reference = (nn.utils.weight_norm(nn.Linear(8, 8)) for _ in range(2))
        reference.load_state_dict(model.state_dict())
        parallel = sp.parallelize(model, X, loss_fn=lambda y, _: y.to(model.weight.dtype).square().mean())
        with counting_captures() as captures:
            for _ in range(3):
                parallel.step(X), reference(X).square().mean().backward()
        assert_same_gradients(parallel, reference)
        assert captures.call_count == 1

    ranks(1).run(case)


def cached_for_a_length(m, x):
    if x.shape[1] != m.length:
        m.length, m.table = x.shape[1], torch.arange(x.shape[1]).type_as(x).cos()[:, None]
    return m.layer(x * m.table).square().mean()


def cached_in_a_buffer(m, x):
    if getattr(m, "table", None) is None or len(m.table) < x.shape[1]:
        m.register_buffer("table", x.new_ones(x.shape[1], 8).tril_(), persistent=False)
    return m.layer(x * m.table[: x.shape[1]]).square().mean()


@pytest.mark.parametrize("forward", [cached_for_a_length, long(cached_in_a_buffer)])
def test_a_cache_of_what_follows_from_sizes_leaves_one_graph_for_every_length(ranks, forward):
    def case():
        pair = Pair(holding(forward, length=0), randn(4, 6, 8))
        with counting_captures() as captures, no_warnings():
            for length in (6, 3, 5):
                pair.step(randn(4, length, 8))
        assert captures.call_count == 0

    ranks(1).run(case)


def test_a_cache_whose_source_has_changed_is_refused(ranks):
    def forward(m, x):
        m.first = m.centre.clone() if m.first is None else m.first
        return m.layer(x - m.first).square().mean()

    def case():
        model = Calling(forward, layer=Layer(), centre=torch.ones(8))
        model.first = None
        pair = Pair(lambda: model, X)
        pair.step(X), pair.change(lambda each: each.centre.fill_(1)), pair.step(X)
        model.centre.fill_(2)
        with pytest.raises(sp.CaptureError, match=r"model\.first for later calls, and what it made that from has"):
            pair.parallel.step(X)

    ranks(1).run(case)


def test_a_cache_of_weights_serves_evaluations_but_no_snapshot_serves_steps(ranks):
    def forward(m, x):
        m.kept = m.layer.up.weight.detach().T.clone() if m.kept is None else m.kept
        return m.layer(x).mean() + (x @ m.kept).square().mean()

    def case():
        pair = Pair(holding(forward, kept=None), X)
        pair.evaluate(X), pair.evaluate(X), pair.step(X)
        with pytest.raises(sp.CaptureError, match=r"stored a tensor in model\.kept"):
            pair.parallel.step(X)

    ranks(1).run(case)


@dataclasses.dataclass(slots=True)
class Tally:
    calls: int = 0
    gain: float = 1.0


def flag_beside_a_constant(m, x):
    gain, m.aux, m.seen = 1 if m.seen else 3, torch.zeros(()), True
    return m.layer(x).square().mean() * gain + m.aux


def new_object(m, x):
    m.seen = m.seen or Tally()
    m.seen.calls, m.seen.gain = m.seen.calls + 1, m.gain
    return m.layer(x).square().mean() * m.seen.calls * m.seen.gain


def one_list_in_two_places(m, x):
    if not m.seen:
        m.seen = m.alias = []
    m.alias.append(1)
    return m.layer(x).square().mean() * len(m.seen)


def array_in_place(m, x):
    m.seen = np.zeros(2) if m.seen is None else m.seen
    m.seen[0] += 1
    return m.layer(x).square().mean() * float(m.seen[0])


def token_counter(m, x):
    m.seen = (m.seen or 0) + x.numel()
    return m.layer(x).square().mean()


def last_loss(m, x):
    m.logs["loss"] = (loss := m.layer(x).square().mean()).detach()
    m.seen = x.shape
    return loss


def cast_for_good(m, x):
    m.weights = m.weights.type_as(x)
    return (m.layer(x) * m.weights).square().mean()


EFFECTS = [flag_beside_a_constant, new_object, one_list_in_two_places, array_in_place, token_counter, last_loss]
EFFECTS += [cast_for_good]


@pytest.mark.parametrize("forward", few_by_default(EFFECTS, flag_beside_a_constant, token_counter))
def test_python_state_is_that_of_one_process_also_where_the_loop_resets_it(ranks, forward):
    def case():
        pair = Pair(holding(forward, seen=None, gain=1.0, logs={"loss": 0.0}, weights=randn(8).double()), X)
        for step in range(6):
            pair.change(
                lambda model, step=step: vars(model).update(gain=1 + step / 4, seen=model.seen if step % 3 else None)
            )
            pair.step(X[: 4 - step % 2])
            assert np.all(pair.model.seen == pair.reference.seen)

    ranks(1).run(case)


def test_a_log_that_is_only_appended_to_needs_no_more_captures(ranks):
    def forward(m, x):
        m.history.append((loss := m.layer(x).square().mean()).detach())
        m.rows.append(x.shape[0])
        return loss

    def case():
        pair = Pair(holding(forward, history=[], rows=collections.deque(maxlen=5)), X)
        with counting_captures() as captures:
            for step in range(8):
                pair.step(X[: 2 + step % 3])
        assert (captures.call_count, len(pair.model.history), pair.model.rows) == (2, 8, pair.reference.rows)

    ranks(1).run(case)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.ones(()))

    def forward(self, output, _):
        self.average = 0.9 * self.average + 0.1 * output.detach().mean()
        return output.mean() * self.average


def lazy_counter(m, x):
    m.count = torch.ones(()) if getattr(m, "count", None) is None else m.count + 1
    return m.layer(x).mean() * m.count


def counted_beside_a_cache(m, x):
    m.table, m.calls = m.table if hasattr(m, "table") else torch.ones(8), m.calls + 1
    return (m.layer(x) * m.table).mean() * m.calls


def flag_beside_a_cache(m, x):
    gain, m.calls = 1 if m.calls else 3, 1
    m.table = m.table if hasattr(m, "table") else torch.ones(8)
    return (m.layer(x) * m.table).mean() * gain


def counter_in_place(m, x):
    m.count = m.count if hasattr(m, "count") else torch.zeros(())
    return m.layer(x).mean() * m.count.add_(1)


def counter_in_a_late_buffer(m, x):
    m.register_buffer("count", torch.zeros(())) if not hasattr(m, "count") else None
    return m.layer(x).mean() * m.count.add_(1)


COUNT = itertools.count(1)


def lazy_buffer(m, x):
    m.register_buffer("first", x.mean(0)) if not hasattr(m, "first") else None
    return m.layer(x - m.first).mean()


def seeded(m, x):
    torch.manual_seed(0)
    return m.layer(x + torch.randn_like(x)).mean()


def seeded_for_a_while(m, x):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        noise = torch.randn(8)
    return m.layer(x + noise).mean()


def drawing_twice(m, x):
    state, first = torch.get_rng_state(), torch.randn(8)
    torch.set_rng_state(state)
    return m.layer(x + first - torch.randn(8)).mean()


def with_own_generator(m, x):
    return m.layer(x + torch.randn(8, generator=torch.Generator().manual_seed(0))).mean()


REFUSED = {
    lazy_counter: r"uses and replaces model\.count",
    counted_beside_a_cache: r"changes model\.calls in each",
    flag_beside_a_cache: r"keeps a tensor in model\.table for later calls, and computes something else",
    counter_in_place: "changes a tensor that is not a buffer in place",
    counter_in_a_late_buffer: r"changes model\.count in each",
    (lambda m, x: m.layer(x).mean() * next(COUNT)): "draws from .*COUNT",
    lazy_buffer: r"changes model\.first by what it computes",
    seeded: "seeds torch's random numbers",
    with_own_generator: "[gG]enerator",
}


@pytest.mark.parametrize("forward", REFUSED)
def test_what_no_call_could_repeat_is_refused_and_leaves_all_as_it_was(forward):
    model = holding(forward, calls=0)()
    attributes, state = dict(vars(model)), torch.get_rng_state()
    with pytest.raises(sp.CaptureError, match=REFUSED[forward]):
        sp.Planner(model, X)
    assert vars(model) == attributes and not list(model.buffers()) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("forward", [seeded_for_a_while, long(drawing_twice)])
def test_a_forward_pass_that_sets_the_generator_back_runs_eagerly(ranks, forward):
    assert ranks(2).run(lambda: Pair(holding(forward), X, Layout(dp=2)).step(X))


def test_a_loss_that_replaces_its_buffer_is_refused_and_keeps_it():
    with pytest.raises(sp.CaptureError, match=r"uses and replaces loss_fn\.average"):
        sp.Planner(Layer(), X, loss_fn=(loss := Averaging()))
    assert float(loss.average) == 1


def test_the_grad_mode_is_the_calls_own(ranks):
    def forward(m, x):
        y = m.layers(x)
        with torch.no_grad():
            same = functional.dropout(y, 0.5, training=False)
        return (y * same).mean() * (1 if torch.is_grad_enabled() else 2) * (1 if y.requires_grad else 3)

    def case():
        pair = Pair(lambda: Calling(forward, layers=nn.Sequential(Layer(), Layer(), Layer())), X, DATA)
        loss = pair.step(X)
        assert_near(pair.evaluate(X), 6 * loss, "the loss")
        assert_near(pair.parallel.predict(X), 6 * loss, "the output")

    ranks(2).run(case)
