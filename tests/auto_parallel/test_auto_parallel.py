"""Both interfaces for one mesh match one process, in outputs and in gradients."""

import copy
import functools
import logging
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import stageplan as sp
from tests.support.compare import assert_near
from tests.support.marks import long, matrix
from tests.support.models import Calling, Layer, gpt2, llama, mlp, randn, roughened, tokens

S0, S1, S2, R = Shard(0), Shard(1), Shard(2), Replicate()


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)


def shard(tensor, mesh, placements):
    return spread(tensor, mesh, placements).to_local().detach().requires_grad_(tensor.requires_grad)


def share(module):
    parameters = list(module.parameters())
    return sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)


def assert_same_gradients(module, reference):
    assert list(module.state_dict()) == list(reference.state_dict())
    floor = 1e-3 * max(float(p.grad.abs().max()) for p in reference.parameters() if p.grad is not None)
    for (name, parameter), expected in zip(module.named_parameters(), reference.parameters(), strict=True):
        assert isinstance(parameter, DTensor) and (parameter.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert parameter.grad.placements == parameter.placements, name
            assert_near(parameter.grad.full_tensor(), expected.grad, name, floor)


def compare(module, reference, mesh, inputs, given, wanted):
    """Each output gets a random gradient, of which a rank passes its own shard."""
    own = [shard(tensor, mesh, placements) for tensor, placements in zip(inputs, given)]
    found, expected = ((out,) if isinstance(out, torch.Tensor) else out for out in (module(*own), reference(*inputs)))
    seeds = [randn(*output.shape, seed=at).to(output.device) for at, output in enumerate(expected)]
    for local, whole, placements in zip(found, expected, wanted, strict=True):
        assert_near(local, shard(whole, mesh, placements), "an output")
    torch.autograd.backward(found, [shard(seed, mesh, placements) for seed, placements in zip(seeds, wanted)])
    torch.autograd.backward(expected, seeds)
    assert_same_gradients(module, reference)
    for local, whole, placements in zip(own, inputs, given):
        if whole.requires_grad:
            assert_near(local.grad, shard(whole.grad, mesh, placements), "an input's gradient")
            whole.grad = None


def by_function(model, mesh, inputs, given, wanted, budget=None, **options):
    samples = tuple(spread(t, mesh, p).requires_grad_(t.requires_grad) for t, p in zip(inputs, given))
    return sp.auto_parallel(model, mesh, samples, tuple(wanted), parameter_memory_budget=budget, **options)


def by_class(model, mesh, inputs, given, wanted, budget=(None, None)):
    with sp.AutoParallel(model, lambda: inputs, mesh) as autop:
        autop.add_input_constraints(given)
        autop.add_output_constraints(wanted)
        autop.add_parameter_memory_constraint(*budget)
        return autop.apply_placement(autop.optimize_placement())


# The mesh's shape, the input's placements and the output's.
PLACEMENTS = [
    *(((4,), *pair) for pair in [((S0,), (S0,)), ((R,), (R,)), ((S1,), (S2,)), ((S0,), (R,))]),
    *(((2, 2), *pair) for pair in [((S0, R), (S0, R)), ((R, S0), (S2, S0)), ((S0, S0), (S0, S0))]),
    *(((2, 2), *pair) for pair in [((R, R), (S2, S2)), ((S0, S1), (S0, S0))]),
]
QUICK = [(by_class, PLACEMENTS[2]), (by_function, PLACEMENTS[5])]


@pytest.mark.parametrize(
    ("interface", "placements"),
    matrix([by_function, by_class], PLACEMENTS, quick=QUICK),
    ids=lambda item: getattr(item, "__name__", str(item)),
)
def test_matches_one_process_and_holds_a_quarter(ranks, interface, placements):
    def case():
        torch.manual_seed(0)
        shape, given, wanted = placements
        mesh, model, x = init_device_mesh("cpu", shape), mlp(2), randn(8, 4, 8).requires_grad_()
        module = interface(model, mesh, (x,), [given], [wanted])
        assert share(module) == 0.25
        for _ in range(2):  # gradients add up
            compare(module, model, mesh, (x,), [given], [wanted])

    ranks(4).run(case)


@pytest.mark.long
@pytest.mark.parametrize(("build", "shape"), [long(llama, (4,)), (functools.partial(gpt2, vocab_size=101), (2, 2))])
def test_a_meta_transformer_is_loaded_and_gives_the_whole_batchs_loss(ranks, build, shape):
    def case():
        torch.manual_seed(0)
        mesh, reference, batch = init_device_mesh("cpu", shape), build(2), tokens()
        with torch.device("meta"):
            model = type(reference)(reference.config)
        rows, whole = (S0, R)[: mesh.ndim], (R,) * mesh.ndim
        samples = {name: spread(tensor, mesh, rows) for name, tensor in batch.items()}
        module = sp.auto_parallel(model, mesh, samples, {"loss": whole, "logits": (S0, S2)[: mesh.ndim]})
        own = {name: tensor.to_local() for name, tensor in samples.items()}
        assert all(parameter.is_meta for parameter in module.parameters()) and share(module) < 0.251
        with pytest.raises(sp.InputError, match="to_empty"):
            module(**own)
        module.to_empty(device="cpu")
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(module, copy.deepcopy(reference.state_dict()), options=options)
        torch.testing.assert_close(get_model_state_dict(module, options=options), reference.state_dict())
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (module, reference)]
        for _ in range(2):
            found, expected = module(**own), reference(**batch)
            assert_near(found.loss, expected.loss, "the loss")
            assert_near(found.logits, shard(expected.logits, mesh, (S0, S2)[: mesh.ndim]), "the logits")
            found.loss.backward()
            expected.loss.backward()
            assert_same_gradients(module, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    ranks(4).run(case)


def odd_model():
    def forward(m, x, table):
        hidden = m.second(m.first(x) + table) @ m.odd * m.scale
        return hidden, hidden.transpose(0, 1).flatten(0, 1), hidden.mean(), m.odd.square().sum()

    members = {"odd": nn.Parameter(torch.randn(8, 7)), "scale": nn.Parameter(torch.tensor(2.0)), "unused": Layer()}
    model = roughened(Calling(forward, first=Layer(), second=Layer(), **members))
    model.first.up.requires_grad_(False)
    return model


@pytest.mark.parametrize("rows", [(S0, R), long((S0, S0)), long((R, R))], ids=str)
def test_odd_sizes_shared_inputs_and_outputs_without_rows(ranks, rows):
    def case():
        torch.manual_seed(0)
        mesh, model = DeviceMesh("cpu", [[0, 1], [2, 3]]), odd_model()
        given, wanted = [rows, (R, R)], [(rows[0], S2), (rows[0], R), (R, R), (R, R)]
        table = randn(3, 8).requires_grad_()
        module = by_function(model, mesh, (randn(8, 3, 8), table), given, wanted)
        for count in (8, 7, 8):
            compare(module, model, mesh, (randn(count, 3, 8), table), given, wanted)

    ranks(4).run(case)


@pytest.mark.long
def test_the_memory_constraint_has_two_sides(ranks):
    def case():
        for shape, given in (((4,), (S0,)), ((4,), (R,)), ((2, 2), (S0, R))):
            mesh = init_device_mesh("cpu", shape)
            for low, high in ((0.5, 0.7), (1, 1)):
                torch.manual_seed(0)
                model, inputs = mlp(2), (randn(8, 4, 8),)
                module = by_class(model, mesh, inputs, [given], [given], (low, high))
                assert low <= share(module) <= high, (shape, given)
                compare(module, model, mesh, inputs, [given], [given])

    ranks(4).run(case)


def test_modes_precision_and_what_stays_gathered(ranks):
    def case():
        torch.manual_seed(dist.get_rank())
        mesh, x = init_device_mesh("cpu", (2,)), torch.ones(4, 64)
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Dropout(0.5))
        module = by_function(model, mesh, (x,), [(S0,)], [(R,)], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        first, second = module(x[:2]), module(x[:2])
        assert first.dtype == torch.bfloat16 and not torch.equal(first, second)
        assert not torch.equal(first[:2], first[2:])
        with torch.profiler.profile() as profile:
            first.sum().backward()
        assert sum("all_gather_into_tensor" in event.name for event in profile.events()), "a weight stayed gathered"
        assert all(parameter.grad.dtype == torch.float32 for parameter in module.parameters())
        with torch.no_grad():
            output = module.eval()(x[:2])
        if dist.get_rank() == 0:  # its weights count
            torch.testing.assert_close(output.float(), model.eval()(x), atol=0.03, rtol=0)

        reference, x = nn.BatchNorm1d(8), randn(5, 8)
        norm, own = (
            by_function(nn.BatchNorm1d(8), mesh, (x,), [(S0,)], [(S0,)]),
            slice(3 * dist.get_rank(), 3 + 2 * dist.get_rank()),
        )
        (found := norm(x[own])).sin().sum().backward(), (expected := reference(x)).sin().sum().backward()
        assert_near(found.detach(), expected.detach()[own], "the output")
        assert_near(norm.weight.grad.full_tensor(), reference.weight.grad, "the gradient")
        for name, buffer in reference.named_buffers():
            assert_near(norm.get_buffer(name), buffer, name)

    ranks(2).run(case)


def test_bad_input_raises_on_every_rank(ranks):
    def case():
        torch.manual_seed(0)
        mesh, model, x = init_device_mesh("cpu", (2,)), mlp(1), randn(4, 8)
        for given, wanted, budget, message in (
            ([(S0, R)], [(S0,)], (), "each of the mesh's 1 dimensions"),
            ([(S0,), (S0,)], [(S0,)], (), "1 input tensors"),
            ([(S0,)], [(S2,)], (), "has 2 dimensions"),
            ([(S0,)], [(Partial(),)], (), "only if it sums"),
            ([(S0,)], [(S0,), (S0,)], (), "gives 1 tensors"),
            ([(S0,)], [(S0,)], (0, 0.1), "between 0.5 and 1"),
        ):
            with pytest.raises(sp.LayoutError, match=message):
                by_class(model, mesh, (x,), given, wanted, budget)
        module = by_class(model, mesh, (x,), [(S0,)], [(S0,)])
        compare(module, model, mesh, (x,), [(S0,)], [(S0,)])
        with pytest.raises(sp.InputError, match="Cut it as"):
            module(x[: 2 + dist.get_rank()])
        with pytest.raises(sp.InputError, match="as the sample inputs"):
            module(input=x[:2])
        output = by_class(nn.Sequential(Layer(), nn.Tanh()), mesh, (x,), [(S0,)], [(S0,)])(x[:2])
        with pytest.raises(sp.InputError, match="changed in place"):
            output.mul_(2).sum().backward()
        with pytest.raises(sp.InputError, match="meta device"):
            module(x[:2].to("meta" if dist.get_rank() else "cpu"))
        with pytest.raises(sp.InputError, match="is a set"):
            module({1} if dist.get_rank() else x[:2])
        with pytest.raises(sp.InputError, match="no second derivatives"):
            torch.autograd.grad(module(x[:2]).sum(), list(module.parameters()), create_graph=True)
        table = by_class(nn.Embedding(4, 4), mesh, (torch.zeros(4).long(),), [(S0,)], [(S0,)])
        with pytest.raises(sp.InputError, match="the index 4"):
            table(torch.full([2], 4 * dist.get_rank()))
        compare(module, model, mesh, (x,), [(S0,)], [(S0,)])

    ranks(2).run(case)


def test_verbose_goes_through_logging_and_a_lost_buffer_is_named(ranks):
    def case():
        mesh, records = init_device_mesh("cpu", (1,)), []
        handler, logger = logging.Handler(), logging.getLogger("stageplan")
        handler.emit = records.append
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        with torch.device("meta"):
            model = Calling(lambda m, x: m.layer(x) * m.table, layer=Layer())
            model.register_buffer("table", torch.ones(8), persistent=False)
        module = by_class(model, mesh, (randn(4, 8),), [(S0,)], [(S0,)])
        logger.removeHandler(handler)
        assert "holds 100.0% of the parameters" in records[0].getMessage()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module.to_empty(device="cpu")
        assert "The buffer table is empty" in str(caught[0].message)

    ranks(1).run(case)


def test_it_behaves_as_a_module_does(ranks):
    def case():
        torch.manual_seed(0)
        mesh, x = init_device_mesh("cpu", (2,)), torch.ones(4, 64)
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5))
        module = by_function(model, mesh, (x,), [(S0,)], [(S0,)]).to_empty(device="cpu")
        module.init_weights()
        halves = module[0].weight.full_tensor().chunk(2)
        assert not torch.equal(*halves) and 0.1 < halves[0].abs().max() <= 1 / 8

        twin, outputs = copy.deepcopy(module), []
        assert twin[0].weight is not module[0].weight
        for each in (module, twin):
            torch.manual_seed(1)
            outputs.append(each(spread(x, mesh, (S0,))))
        assert torch.equal(*outputs) and not torch.equal(twin(x[:2]), outputs[0])
        output = checkpoint(module, x[:2].requires_grad_(), use_reentrant=True)
        output.sum().backward()
        kept = DTensor.from_local(2.0 * (output != 0).sum(0), mesh, [Partial()])
        assert torch.equal(module[0].bias.grad.full_tensor(), kept.full_tensor())

        module[1].p = 0.0
        plain = module(x[:2])
        module[0].register_forward_hook(lambda module, inputs, output: -output)
        assert plain.all() and torch.equal(module(x[:2]), -plain)

    ranks(2).run(case)


def test_parts_of_a_mesh_and_a_replicated_input_with_rows(ranks):
    def case():
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model, inputs = Calling(lambda m, x, y: m.a(x) + y, a=Layer()), (randn(4, 8), randn(4, 8).requires_grad_())
        for part in ["tp"] * (dist.get_rank() < 2) + ["dp"]:
            model.zero_grad()
            module = by_function(model, mesh[part], inputs, [(S0,), (R,)], [(S0,)])
            compare(module, model, mesh[part], inputs, [(S0,), (R,)], [(S0,)])

    ranks(4).run(case)


@pytest.mark.own_captures
def test_a_call_has_its_own_grad_mode_and_repeats_what_the_forward_pass_writes(ranks):
    def forward(model, x):
        model.calls += 1
        return model.layer(x) * (1 if torch.is_grad_enabled() else 2) * model.calls

    def case():
        mesh, x, model = init_device_mesh("cpu", (2,)), randn(4, 8), Calling(forward, layer=roughened(Layer()))
        model.calls, own = 0, slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
        module = sp.auto_parallel(model, mesh, (spread(x, mesh, (S0,)),), (S0,))
        model.load_state_dict({name: tensor.full_tensor() for name, tensor in module.state_dict().items()})
        for region in (torch.enable_grad, torch.no_grad, torch.enable_grad, torch.inference_mode):
            with region():
                assert_near(module(x[own]).detach(), model(x).detach()[own], "the output")

    ranks(2).run(case)
