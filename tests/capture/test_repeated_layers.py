"""Tracing each distinct layer once gives the graph that tracing every layer gives."""

import contextlib
import inspect
import itertools

import peft
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan import CaptureError
from stageplan.capture import to_ir as convert
from stageplan.capture.batch import Batch
from stageplan.capture.capture import capture
from stageplan.capture.task import Task
from stageplan.ir.blocks import describe_call
from stageplan.modules import layers_of
from tests.support.families import FAMILIES, padded_tokens
from tests.support.graphs import CPU
from tests.support.marks import long
from tests.support.models import Calling, gpt2, llama, randn, tokens


def contents(captured):
    """Everything about a capture but the order of its constants."""
    graph = captured.graph
    named = {**graph.inputs, **graph.buffers, **graph.parameters}
    numbers = {value: number for number, value in enumerate([*named.values(), *graph.producers])}
    numbers |= {value: (tensor.dtype, tensor.tolist()) for value, tensor in graph.constants.items()}
    calls = [
        (describe_call(op, numbers), op.scope, [(v.shape, v.dtype, v in graph.differentiable) for v in op.outputs])
        for op in graph.operators
    ]
    results = {name: numbers[value] for name, value in {**graph.outputs, **graph.updates}.items()}
    return list(named), calls, results, set(captured.domain.guards)


@pytest.fixture
def copied(monkeypatch):
    """`copied(model, inputs)` asserts that the graphs are equal, and returns which layers were copied from which."""
    traces, original = [], convert.convert
    monkeypatch.setattr("stageplan.capture.capture.convert", lambda trace: traces.append(trace) or original(trace))

    def compare(model, inputs, loss_fn=None, mode="train", dtype=None):
        batch, task = Batch.of(inputs), Task(model, loss_fn, dtype and MixedPrecisionPolicy(param_dtype=dtype))
        attributes = [set(vars(layer)) for layer in layers_of(model).values()]
        quick = capture(task, batch, batch.rows, mode, CPU)
        calls = traces[-1].repeated_calls
        full = capture(task, batch, batch.rows, mode, CPU, every_layer=True)
        assert not traces[-1].repeated_calls
        assert contents(quick) == contents(full)
        assert quick.graph.constants or quick.fingerprint == full.fingerprint
        assert attributes == [set(vars(layer)) for layer in layers_of(model).values()]
        return {name.rpartition(".")[2]: traced.rpartition(".")[2] for traced, name in calls}

    return compare


@pytest.mark.parametrize("family", [pytest.param(name, marks=pytest.mark.long) for name in FAMILIES])
def test_every_family(copied, family):
    build, make_batch = FAMILIES[family]
    model = build(depth=2) if "depth" in inspect.signature(build).parameters else build()
    print(family, copied(model, make_batch()))


def test_equal_layers_are_traced_once(copied):
    assert copied(llama(3), tokens()) == {"1": "0", "2": "0"}


@pytest.mark.long
def test_layers_that_differ_by_a_constant_are_told_apart(copied):
    assert copied(gpt2(2), tokens()) == {"1": "0"}
    assert copied(gpt2(2, scale_attn_by_inverse_layer_idx=True), tokens()) == {}


@pytest.mark.parametrize(
    ("family", "mode", "dtype", "router_logits"),
    [
        long("Qwen3-MoE", "train", None, False),
        long("Mixtral", "train", torch.bfloat16, True),
        long("gpt-oss", "predict", None, True),
    ],
)
def test_layers_of_experts_are_traced_once(copied, family, mode, dtype, router_logits):
    model = FAMILIES[family][0](depth=2)
    model.config.output_router_logits = router_logits
    assert copied(model, tokens(), mode=mode, dtype=dtype) == {"1": "0", "2": "0", "3": "0"}
    # The hooks are installed by now. The first layer finds that the mask is as long as the tokens.
    assert copied(model, padded_tokens(), mode="evaluate", dtype=dtype) == {"2": "1", "3": "1"}


@pytest.mark.long
def test_lora_on_experts_is_traced_once(copied):
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets)
    model = peft.get_peft_model(FAMILIES["Mixtral"][0](depth=2), config)
    assert copied(model, tokens()) == {"2": "1", "3": "1"}  # the first one's input has no gradient


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def stack(*functions):
    layers = (Calling(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4)) for function in functions)
    return nn.Sequential(*layers)


def plain(m, x):
    return m.a(x) - m.b(x)


def scaled(m, x):
    x = m.a(x)
    x[..., :2] *= torch.tensor(3.0)
    return m.b(x)


def gated(m, x):
    with torch.no_grad():
        gate = m.a(x).sigmoid()
    return m.b(x) * gate


class Gate(torch.autograd.Function):
    """Its calls are those of `gated`."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        with torch.no_grad():
            return nn.functional.linear(x, weight, bias).sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, None


def transposes_a_weight(m, x):
    with torch.no_grad():
        m.a.weight.t_()
    return plain(m, x)


def remembered(notes):
    return lambda m, x: notes.append(m.a(x)) or m.b(x)


@pytest.mark.parametrize(
    ("functions", "expected"),
    [
        ([plain, plain, plain], {"2": "1"}),  # the first one's input has no gradient
        ([plain, plain, scaled, plain, scaled], {"3": "1", "4": "2"}),
        ([plain, plain, lambda m, x: m.b(x) - m.a(x)], {}),
        ([plain, plain, lambda m, x: (lambda a, b: b - a)(m.a(x), m.b(x))], {}),
        ([plain, plain, lambda m, x: m.a(x) - m.b(x.detach())], {}),
        ([plain, plain, lambda m, x: Reversed.apply(m.a(x)) - m.b(x)], {}),
        ([plain, plain, lambda m, x: plain(m, Reversed.apply(x))], {}),
        ([plain, lambda m, x: plain(m, Reversed.apply(x)), plain], {}),
        ([plain, lambda m, x: m.a(x) / x.shape[1], lambda m, x: m.a(x) / 6], {}),
        ([plain, *(lambda m, x, n=n: plain(m, x) if x.shape[1] < n else x for n in (20, 9))], {"2": "1"}),
        ([plain, lambda m, x: m.a(x.mul_(2)), lambda m, x: m.a(x.mul_(2))], {}),
        ([plain, *[lambda m, x: m.a(x) + torch.ones(4, device=m.b(x).device)] * 2], {"2": "1"}),
        long([plain, gated, gated], {"2": "1"}),
        long([plain, gated, *[lambda m, x: (lambda gate: m.b(x) * gate)(Gate.apply(x, m.a.weight, m.a.bias))] * 2], {}),
        long([plain, transposes_a_weight, transposes_a_weight], {}),
    ],
    ids=[
        "equal",
        "alternating",
        "other parameters",
        "other wiring",
        "a detach",
        "a Function",
        "a Function on the input",
        "a Function in the first",
        "a size and an equal number",
        "a branch on the length",
        "a written input",
        "a result's device",
        "no_grad",
        "a Function that looks like no_grad",
        "a parameter given another form",
    ],
)
def test_layers_of_one_class_that_may_differ(copied, functions, expected):
    found = copied(stack(*functions), randn(2, 6, 4), lambda output, _: output.sum())
    assert found == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.a(x) * m.number.item(),
        lambda m, x: m.a(x) * float(m.number),
        lambda m, x: m.a(x).roll(m.number, 1),
        lambda m, x: m.a(x) * m.numbers[0].item(),
    ],
    ids=["item", "float", "as an argument", "an element"],
)
def test_a_number_from_a_layers_own_tensor_is_not_taken_from_another_layer(copied, function):
    model = stack(*[function] * 3)
    for at, layer in enumerate(model):
        layer.number, layer.numbers = torch.tensor(at + 1), torch.tensor([at + 1, 0])

    def loss_fn(output, _):
        return output.sum()

    try:  # which of these export can read depends on its release, so a layer alone shows what is expected
        copied(model[:1], randn(2, 4), loss_fn)
    except CaptureError:
        with pytest.raises(CaptureError, match=r"depends on a tensor.s contents|branches on a tensor.s value"):
            copied(model, randn(2, 4), loss_fn)
    else:
        assert copied(model, randn(2, 4), loss_fn) == {}


def without_gradient(note):
    with torch.no_grad():
        return note * 2


@pytest.mark.parametrize(
    ("keep", "use", "is_copied"),
    [
        (lambda x, a, b: a, lambda note: note.to(note.device) * note, True),
        long(lambda x, a, b: b, torch.sin, True),
        long(lambda x, a, b: a.detach(), torch.sin, True),
        long(lambda x, a, b: a.argmax(1), torch.sin, True),
        long(lambda x, a, b: a.mul_(2), torch.sin, True),
        long(lambda x, a, b: a, lambda note: note.mul_(2), False),
        long(lambda x, a, b: a.detach(), lambda note: note.requires_grad_() * 2, False),
        long(lambda x, a, b: b[:, :2], torch.sin, False),
        long(lambda x, a, b: x[:, :2], torch.sin, False),
        long(lambda x, a, b: a, Reversed.apply, False),
        long(lambda x, a, b: a, lambda note: note.sin() + Reversed.apply(note), False),
        long(lambda x, a, b: a, without_gradient, False),
    ],
    ids=[
        "read",
        "the output",
        "detached",
        "integers",
        "written inside",
        "written outside",
        "given a gradient",
        "a view of the output",
        "a view of the input",
        "a Function",
        "a Function after a read",
        "no_grad",
    ],
)
@pytest.mark.parametrize("first_used", [0, long(2)])
def test_a_tensor_that_leaves_a_layer_by_a_side_door(copied, keep, use, is_copied, first_used):
    def noting(m, x):
        output = m.b(x)
        notes.append(keep(x, m.a(x), output))
        return output

    def loss(output, _):
        found, notes[:] = sum(use(note).sum() for note in notes[first_used:]), []
        return output.sum() + found

    notes = []
    assert copied(stack(*[noting] * 4), randn(2, 4), loss) == ({"2": "1", "3": "1"} if is_copied else {})


@pytest.mark.long
def test_a_side_door_into_a_later_layer_makes_every_layer_traced(copied):
    notes = []
    model = stack(*[remembered(notes)] * 3, lambda m, x: m.a(x) + notes[-1])
    assert copied(model, randn(2, 4), lambda output, _: output.sum()) == {}


@pytest.mark.long
def test_a_layers_own_hooks_are_compared_with_it(copied):
    model = stack(*[plain] * 5)
    for layer, factor in zip(model[1:], (2, 3, 2, 3)):
        layer.register_forward_pre_hook(lambda _, args: args[0].sin())
        layer.register_forward_hook(lambda _, args, output, factor=factor: output * factor)
    assert copied(model, randn(2, 4), lambda output, _: output.sum()) == {"3": "1", "4": "2"}


@pytest.mark.parametrize(("use", "expected"), [(without_gradient, {}), long(torch.sin, {"2": "1", "3": "1"})])
def test_a_side_door_that_is_tried_and_caught(copied, use, expected):
    def noting(m, x):
        notes[m] = m.a(x).mean()
        return m.b(x)

    def loss(output, _):
        total = output.sum()
        for layer in model:
            with contextlib.suppress(Exception):
                total = total + use(notes.pop(layer))
        return total

    notes, model = {}, stack(*[noting] * 4)
    assert copied(model, randn(2, 4), loss) == expected


def test_each_layer_runs_once_a_pass_though_it_is_no_repeat(copied):
    divisors = itertools.cycle([1, 2, 3, 3, 2])
    model = stack(*[lambda m, x: plain(m, x) / next(divisors)] * 5)
    assert copied(model, randn(2, 4), lambda output, _: output.sum()) == {"3": "2", "4": "1"}
    assert next(divisors) == 1


def test_a_function_before_a_layer_that_is_no_repeat_keeps_its_backward(copied):
    model = stack(plain, plain, lambda m, x: Reversed.apply(x), lambda m, x: m.a(x) + m.b(x))
    assert copied(model, randn(2, 4), lambda output, _: output.sum()) == {}


def test_what_a_layer_sets_on_its_output_reaches_the_next(copied):
    def tagging(m, x):
        result = plain(m, x) * getattr(x, "factor", 1.0)
        result.factor = 2.0
        return result

    assert copied(stack(*[tagging] * 4), randn(2, 4), lambda output, _: output.sum()) == {"2": "1", "3": "1"}
