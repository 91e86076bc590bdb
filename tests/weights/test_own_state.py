"""State of the user's own that differs between ranks comes back right from a checkpoint, or is refused."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near
from tests.support.marks import long
from tests.support.models import Calling, Layer, fast_links, mlp, randn

X = randn(4, 8)
DATA, STAGES = Layout(dp=2, zero=3, microbatches=1), Layout(pp=2, microbatches=2)
SPLIT = Layout(tp=2, microbatches=1, split_weights=True)


def build():
    def forward(model, x):
        gate, up = model.fused(x).chunk(2, -1)
        return model.body(gate.sigmoid() * up).square().mean()

    return Calling(forward, fused=nn.Linear(8, 16), body=mlp(2))


def paired(layout, build=build):
    return Pair(build, X, layout, cluster=fast_links(2))


def copies(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    "layouts", [(STAGES, DATA, STAGES), long((SPLIT, STAGES, SPLIT, Layout(dp=2, zero=0), DATA))], ids=["three", "five"]
)
def test_a_moving_average_goes_on_under_other_plans(ranks, tmp_path, layouts):
    def case():
        reference = None
        for at, layout in enumerate(layouts):
            pair = paired(layout)
            if reference is None:
                reference, ours, theirs = pair.reference, copies(pair.parallel), copies(pair.reference)
            else:
                extra = pair.parallel.load_checkpoint(tmp_path)
                assert extra.keys() == {"step", "averages"} and extra["step"] == at - 1
                pair.reference, (ours,) = reference, extra["averages"]
            pair.step(X)
            for model, average in ((pair.parallel, ours), (reference, theirs)):
                torch.optim.SGD(model.parameters(), 0.1).step()
                model.zero_grad()
                assert list(average) == list(dict(model.named_parameters()))
                for name, parameter in model.named_parameters():
                    average[name].lerp_(parameter.detach(), 0.25)
            for name, shard in ours.items():
                assert_near(shard.full_tensor(), theirs[name], name)
            saving = pair.parallel.save_checkpoint(tmp_path, extra={"step": at, "averages": [ours]}, wait=at != 1)
            if saving:
                saving.result()

    ranks(2).run(case)


@pytest.mark.parametrize("layout", [DATA, STAGES], ids=["FSDP", "a pipeline"])
def test_what_would_come_back_as_rank_zeros_is_refused(ranks, tmp_path, layout):
    def case():
        parallel = paired(layout).parallel
        optimizer, shards = torch.optim.AdamW(parallel.parameters()), copies(parallel)
        parallel.step(X)
        optimizer.step()
        faults = [
            ("only this rank's part", list(shards.values())),
            ("only this rank's part", optimizer.state_dict()),
            ("lacks them here", shards if dist.get_rank() == 0 else None),
            ("is not what rank 0 has", {name: shard.to_local() for name, shard in shards.items()}),
            ("is not what rank 0 has", torch.tensor(dist.get_rank())),
        ]
        for message, own in faults:
            with pytest.raises(sp.InputError, match=rf"extra\['own'\].* {message}"):
                parallel.save_checkpoint(tmp_path, extra={"own": own})

        parallel.save_checkpoint(tmp_path, optimizer, {"seen": torch.ones(2)} if dist.get_rank() == 0 else None)
        loaded = torch.optim.AdamW(parallel.parameters())
        assert parallel.load_checkpoint(tmp_path, loaded)["seen"].sum() == 2
        for state in (optimizer.state_dict(), loaded.state_dict(), shards):
            with pytest.raises(sp.InputError, match=r"torch\.save .* parallel\.save_checkpoint"):
                torch.save(state, io.BytesIO())

    ranks(2).run(case)


def test_an_optimizers_plain_state_is_kept_if_the_ranks_agree_on_it(ranks, tmp_path):
    def case():
        parallel = paired(DATA).parallel
        optimizer, loaded = (torch.optim.SGD(parallel.parameters()) for _ in range(2))
        optimizer.state["count"] = torch.tensor(3)
        parallel.save_checkpoint(tmp_path, optimizer)
        parallel.load_checkpoint(tmp_path, loaded)
        assert loaded.state["count"] == 3
        for parameter in parallel.parameters():
            optimizer.state[parameter]["average"] = parameter.detach().to_local().clone()
        with pytest.raises(sp.InputError, match="SGD keeps a state in plain tensors that differ"):
            parallel.save_checkpoint(tmp_path, optimizer)

    ranks(2).run(case)


def test_a_modules_state_that_cannot_be_kept_is_an_error_but_the_weights_are_saved(ranks, tmp_path):
    class Noted(nn.Linear):
        def get_extra_state(self):
            return io.BytesIO()

    def case():
        pair = paired(DATA, lambda: Calling(lambda model, x: model.noted(x).sum(), noted=Noted(8, 8)))
        with pytest.raises(sp.InputError, match=r"has all else, but the extra state of noted .*BytesIO"):
            pair.parallel.save_checkpoint(tmp_path, extra=1)
        assert pair.parallel.load_checkpoint(tmp_path) == 1

    ranks(2).run(case)


def test_a_model_that_is_parallelized_again_waits_for_its_weights(ranks, tmp_path):
    def partly_frozen():
        model = build()
        model.fused.requires_grad_(False)
        return model

    def case():
        pair = paired(DATA, partly_frozen)
        pair.parallel.save_checkpoint(tmp_path / "whole")
        pair.parallel.save_checkpoint(tmp_path / "trained", frozen=False)
        pair.parallel = again = sp.parallelize(pair.model, X, layout=STAGES)
        for folder, lacking in (("trained", "body"), ("whole", "fused")):
            saves = again.full_state_dict, lambda: again.save_checkpoint(tmp_path / "whole")
            for call in (lambda: again.step(X), lambda: again.evaluate(X), *saves):
                with pytest.raises(sp.InputError, match=rf"{lacking}\S+ has no values.*Load a checkpoint"):
                    call()
            again.load_checkpoint(tmp_path / folder)
        pair.step(X)

    ranks(2).run(case)


def test_no_export_begins_while_a_buffer_has_another_shape_on_one_rank(ranks, tmp_path):
    def case():
        model = Calling(lambda model, x: model.layer(x).square().mean(), layer=Layer(), table=torch.zeros(3))
        parallel = sp.parallelize(model, torch.ones(8, 8), layout=sp.Layout(dp=2))
        model.table = torch.zeros(3 + 500 * dist.get_rank())
        for export in (parallel.full_state_dict, parallel.stream_weights, lambda: parallel.save_pretrained(tmp_path)):
            with pytest.raises(
                sp.InputError, match=r"buffer table is \(\(3,\).* on rank 0, and \(\(503,\).* on rank 1"
            ):
                export()
        model.table = torch.ones(4)
        assert dict(parallel.stream_weights())["table"].tolist() == [1] * 4

    ranks(2).run(case)
