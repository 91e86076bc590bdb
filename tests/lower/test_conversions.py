"""Each conversion of the table, on real ranks, keeps the value and gives the gradient its type."""

import itertools

import torch
import torch.distributed as dist

from stageplan.ir.values import ROWS, Sizes, Value
from stageplan.sharding import check
from stageplan.sharding.collectives import Axis, Conversion
from stageplan.sharding.types import SplitDim, conversion


def test_every_conversion_with_even_uneven_and_row_wise_splits(ranks):
    def case():
        axis = Axis(4, dist.get_rank(), dist.group.WORLD)
        value, sizes = Value((7 * ROWS, 8, 10), torch.float64), Sizes({ROWS: 3})
        tried = 0
        for source, target in itertools.permutations(["I", "R", "P", "S0", "S1", "S2"], 2):
            if (moves := conversion(source, target)) is None:
                assert (source[0], target) == ("S", "P")
                continue
            torch.manual_seed(tried := tried + 1)
            whole, gradient = torch.randn(2, 21, 8, 10, dtype=torch.float64)
            local = check._distribute(whole, value, source, 4, sizes)[axis.rank].clone().requires_grad_()
            seed = check._distribute(gradient, value, check._gradient_type(target), 4, sizes)[axis.rank]
            cuts = (SplitDim.of(value, shard_type, sizes) for shard_type in (source, target))
            converted = Conversion.of(moves, axis, *cuts)(local)
            assert converted.is_contiguous()
            converted.backward(seed)
            for mine, expected, shard_type in (
                (converted, whole, target),
                (local.grad, gradient, check._gradient_type(source)),
            ):
                everyones = [None] * 4
                dist.all_gather_object(everyones, mine.detach())
                check._compare(everyones, expected, value, shard_type, sizes, f"{source} to {target}")
        return tried

    assert ranks(4).run(case) == [27] * 4


def test_compiled_code_can_make_a_conversion_for_its_length():
    def first_half(length, x):
        return Conversion.of(conversion("R", "S0"), Axis(2, 0), None, SplitDim(0, 1, length))(x)

    compiled = torch.compile(first_half, backend="eager", fullgraph=True)
    for length in (4, 6):
        x = torch.ones(length, requires_grad=True)
        compiled(length, x).sum().backward()
        assert x.grad.tolist() == [1] * (length // 2) + [0] * (length // 2)
