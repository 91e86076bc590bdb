"""Convolutions, pooling and other operators on images and signals. Their spatial dimensions stay whole."""

from typing import Any

import torch

from stageplan.ir import Operator
from stageplan.sharding.relation import Kernel, Relation, RelationFunction, apart_but_for, factors, relate
from stageplan.sharding.types import ShardRange


def convolution(op: Operator) -> Relation | None:
    weight, groups = op.args["weight"], op.args["groups"]
    if op.output.ndim != weight.ndim:
        return None
    space = " _" * (weight.ndim - 2)
    if groups == 1:
        channels = "k n" if "transpose" in op.name else "n k"
        return relate(
            op,
            input=f"b k{space}",
            weight=channels + space,
            bias="n",
            out=f"b n{space}",
            added="bias",
            matrices=("weight",),
        )
    if weight.shape[:2] != (groups, 1):
        return relate(op, input=f"b _{space}", out=f"b _{space}")

    def depthwise(part: ShardRange, **args: Any) -> torch.Tensor:
        return op.target(**{**args, "groups": part.size})

    kernels = {"c": Kernel(depthwise)}
    return relate(op, input=f"b c{space}", weight=f"c _{space}", bias="c", out=f"b c{space}", kernels=kernels)


def per_channel(op: Operator) -> Relation:
    """Pooling and resizing. The operator's name says how many dimensions are spatial."""
    spatial = int(op.name[-2])
    return apart_but_for(op, *range(-spatial, 0))


def per_image(op: Operator) -> Relation | None:
    if op.inputs[0].ndim != 4:
        return None
    return relate(op, others="b _ _ _", out="b" + " _" * (op.output.ndim - 1))


def recurrent(op: Operator) -> Relation | None:
    if "batch_first" not in op.args or op.output.ndim != 3:
        return None
    sequence, state = "b _ _" if op.args["batch_first"] else "_ b _", "_ _ b _"  # torch 2.11 traces one more dimension
    inputs = tuple(factors({"input": sequence, "hx": state}.get(name), value) for name, value in op.operands)
    return Relation(inputs, (factors(sequence, op.output), *(factors(state, value) for value in op.outputs[1:])))


_POOLS = [f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_avg", "adaptive_max") for n in (1, 2, 3)]
_RESIZES = [f"upsample_{kind}d" for kind in ("nearest1", "nearest2", "nearest3", "linear1", "bilinear2", "bicubic2")]

RULES: dict[str, RelationFunction] = {
    **dict.fromkeys([f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)], convolution),
    **dict.fromkeys([*_POOLS, *_RESIZES], per_channel),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle", "im2col"], per_image),
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], recurrent),
}
