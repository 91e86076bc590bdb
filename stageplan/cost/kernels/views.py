"""Which operators share their input's memory. That a reshape does, or a `contiguous`, depends on the strides."""

import torch

from stageplan.ir import Block, Operator, Region, Sizes, Trait, Value
from stageplan.torch_internals import storage_id

_META = torch.device("meta")


def views(block: Block, sizes: Sizes) -> set[Operator]:
    """Elementwise operators and attention lay a result out as their input is. All else is taken to be contiguous."""
    found: set[Operator] = set()
    tensors: dict[Value, torch.Tensor] = {}

    def tensor(value: Value) -> torch.Tensor:
        return tensors[value] if value in tensors else torch.empty(sizes.shape(value), dtype=value.dtype, device=_META)

    for operator in block.operators:
        if operator.is_view or operator.name == "contiguous":
            inputs = list(map(tensor, operator.inputs))
            try:
                outputs = operator.run(inputs, sizes, _META)
            except RuntimeError:  # it demands other strides than these, as `view_as_complex` may, and never copies
                found.add(operator)
                continue
            tensors.update(zip(operator.outputs, outputs))
            if storage_id(outputs[0]) == storage_id(inputs[0]):
                found.add(operator)
        elif isinstance(operator.target, Region):
            if order := operator.target.dim_order:
                result = tensor(operator.output)
                tensors[operator.output] = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=_META)
        elif operator.is_a(Trait.ATTENTION, Trait.ELEMENTWISE):
            output = operator.output
            if like := next((value for value in operator.inputs if value.shape == output.shape), None):
                tensors[output] = torch.empty_like(tensor(like), dtype=output.dtype)
    return found
