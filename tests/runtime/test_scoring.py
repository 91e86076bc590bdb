"""`predict` with `fn` and `local` gives what one process does, and a scalar input needs no `batch_dims`."""

from unittest import mock

import pytest
import torch

import stageplan as sp
from stageplan import Layout
from stageplan.runtime import runtime
from tests.support.compare import Pair, assert_near, no_warnings
from tests.support.marks import long
from tests.support.models import llama, mlp, randn, tokens

X = randn(8, 4, 8)


def log_probabilities(output, ids):
    return output.logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


def squares(output, _):
    return output.square().mean()


@pytest.mark.long
@pytest.mark.parametrize(
    "layout",
    [Layout(pp=2, dp=2, microbatches=2), Layout(pp=1, dp=2, tp=2, split_weights=True), Layout(pp=1, dp=2, cp=2)],
    ids=str,
)
def test_log_probabilities_for_all_rows_and_for_a_ranks_own(ranks, layout):
    def case():
        pair, ids = Pair(llama, tokens(), layout), tokens(7)["input_ids"]
        expected = log_probabilities(pair.reference(ids), ids).detach()
        assert_near(pair.parallel.predict({"input_ids": ids}, ids, fn=log_probabilities), expected, "all rows")
        for first in (5, 7):
            own = [slice(first), slice(first, None)][pair.parallel.data_rank]
            found = pair.parallel.predict({"input_ids": ids[own]}, ids[own], fn=log_probabilities, local=True)
            assert_near(found, expected[own], "its own rows")
        pair.step(tokens())

    ranks(4).run(case)


@pytest.mark.parametrize("layout", [Layout(pp=1, dp=2, microbatches=2), long(Layout(pp=2))], ids=str)
def test_each_function_is_captured_once_and_again_when_what_it_reads_changes(ranks, layout):
    def case():
        pair = Pair(lambda: mlp(2), X, layout, loss_fn=squares)
        parallel, output = pair.parallel, pair.reference(X).detach()
        own = parallel.rows(8)
        with no_warnings(), mock.patch.object(runtime, "capture", wraps=runtime.capture) as capture:
            for factor in (2.0, 2.0, 3.0):
                found = parallel.predict(X[own], fn=lambda y, _: (y.sum(1) * factor, y.sum()), local=True)  # noqa: B023
                assert_near(found[0], output.sum(1)[own] * factor, "its own rows")
                assert_near(found[1], output.sum(), "the sum")
                assert_near(parallel.predict(X), output, "the output")
                pair.step(X)
        assert capture.call_count == 3

    ranks(2).run(case)


@pytest.mark.long
def test_what_cannot_be_scored_is_refused_and_training_goes_on(ranks):
    def case():
        pair = Pair(lambda: mlp(2), X, Layout(pp=1, dp=2), loss_fn=squares)
        for options, cause in [
            ({"fn": "mean"}, "fn must be a function"),
            ({"target": X}, "there is no fn"),
            ({"fn": lambda y, _: y[:, 0] @ y[:, 0].T, "local": True}, "rows interact"),
        ]:
            with pytest.raises(sp.InputError, match=cause):
                pair.parallel.predict(X, **options)
        pair.step(X)

    ranks(2).run(case)


@pytest.mark.long
def test_a_scalar_input_is_not_split_and_may_change(ranks):
    def case():
        pair = Pair(llama, tokens() | {"num_items_in_batch": torch.tensor(100)}, Layout(pp=1, dp=2, microbatches=2))
        with mock.patch.object(runtime, "capture", wraps=runtime.capture) as capture:
            for count in (100, 37):
                pair.step(tokens() | {"num_items_in_batch": torch.tensor(count)})
        assert not capture.called

    ranks(2).run(case)
