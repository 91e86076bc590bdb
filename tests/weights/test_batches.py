"""`sp.Batches` gives the same whole batches under any plan, also across a checkpoint."""

import itertools

import pytest
import torch

import stageplan as sp
from tests.support.compare import Pair
from tests.support.models import mlp, randn

ROWS = randn(13, 8)


def loss_fn(output, _):
    return output.square().mean()


def test_each_pass_has_every_row_once_in_an_order_of_its_own():
    batches = sp.Batches(range(13), 4, seed=3)
    example = next(iter(batches))
    first, second = (torch.cat(list(batches)).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(13)) and first != second and len(batches) == 4
    assert first[:4] == example.tolist() and first != torch.cat(list(sp.Batches(range(13), 4, seed=4))).tolist()
    with pytest.raises(sp.InputError, match="seed=3, and this one 0"):
        sp.Batches(range(13), 4).load_state_dict(batches.state_dict())


def test_a_pass_that_is_left_early_goes_on_and_a_load_counts_at_any_time():
    unbroken, batches = sp.Batches(range(12), 2), sp.Batches(range(12), 2)
    wanted = [batch.tolist() for _ in range(2) for batch in unbroken]
    assert [batch.tolist() for _ in range(4) for batch in itertools.islice(batches, 2)] == wanted[:8]
    saved, running = batches.state_dict(), iter(unbroken)
    next(running)
    unbroken.load_state_dict(saved)
    batches.load_state_dict(saved)
    assert next(iter(batches)).tolist() == wanted[8]
    assert [batch.tolist() for batch in batches] == [batch.tolist() for batch in running] == wanted[8:]


def test_a_run_goes_on_with_the_same_rows_under_another_data_size(ranks, tmp_path):
    def case():
        unbroken = sp.Batches(ROWS, 4)
        wholes, losses = [batch for _ in range(2) for batch in unbroken], []
        for at, (layout, stop) in enumerate([(sp.Layout(pp=2, microbatches=1), 2), (sp.Layout(dp=2, zero=0), 6)]):
            pair = Pair(lambda: mlp(2), wholes[0], layout, loss_fn=loss_fn)
            batches = sp.Batches(ROWS, 4).follow(pair.parallel)
            if at:
                pair.parallel.load_checkpoint(tmp_path, loader=batches)
            endless = (part for _ in range(2) for part in batches)
            while len(losses) < stop:  # the fourth batch has one row, so one rank has none
                losses.append(float(pair.parallel.evaluate(next(endless), local=True)))
            pair.parallel.save_checkpoint(tmp_path, loader=batches)
        assert losses == pytest.approx([loss_fn(pair.reference(batch), None).item() for batch in wholes[:6]], rel=1e-5)

    ranks(2).run(case)
