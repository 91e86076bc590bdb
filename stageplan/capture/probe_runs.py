"""Runs one operator on whole batches, on parts of them and with some rows changed, and compares the results."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from stageplan.ir import ROWS, Graph, Operator, Sizes, Value
from stageplan.ir.values import sum_dtype
from stageplan.passes.batch.rows import Probed
from stageplan.sharding.places import Place
from stageplan.torch_internals import seeded_generator

_CPU = torch.device("cpu")
_LEAST_TOLERANCE, _ROUNDING_STEPS = 1e-4, 4

Tensors = Sequence[torch.Tensor | None]


@dataclass
class Runs:
    """Lists of tensors have one for each operand, and then one for each result.

    Going in, those are the operands' values and the results' gradients. Coming out, it is the other way round.
    """

    graph: Graph
    operator: Operator
    places: Mapping[Value, Place]
    sizes: Sizes
    device: torch.device
    is_widened: bool

    def __post_init__(self) -> None:
        self._trained = self.graph.differentiable
        self._coarsest_step = 0.0
        """Of the rounding within the operator, if that is known."""
        self._generator = torch.Generator().manual_seed(0)

    @property
    def _values(self) -> tuple[Value, ...]:
        return (*self.operator.inputs, *self.operator.outputs)

    def on_made_up(self, is_positive: bool) -> Probed | None:
        """The two kinds also have very small and very large gradients, for a backward that clips."""
        rows, count = self.sizes(ROWS), len(self.operator.inputs)

        def drawn() -> list[torch.Tensor]:
            tensors = [self._made_up(value, rows, is_positive) for value in self._values]
            return [*tensors[:count], *(t * (1e3 if is_positive else 1e-3) for t in tensors[count:])]

        given = drawn()
        whole = self._run(given, rows)
        if not self._ignores_other_rows(given, drawn(), whole, rows):
            return None
        if not agree(whole, self._run(given, rows, seed=1)):
            return Probed.RANDOM
        return Probed.PLAIN if self._adds_up(given, whole, rows) else None

    def hold_for_real(self, inputs: Sequence[torch.Tensor]) -> bool:
        """A lone row gets a made-up one beside it."""
        rows = self.sizes(ROWS)
        given: Tensors = [*inputs, *(self._made_up(value, rows, False) for value in self.operator.outputs)]
        if rows == 1:
            given, rows = self._joined(given, 1, [self._made_up(value, 1, True) for value in self._values], 1), 2
        others = [self._made_up(value, rows, True) if value in self.places else None for value in self._values]
        return self._ignores_other_rows(given, others, self._run(given, rows), rows)

    def _ignores_other_rows(self, given: Tensors, others: Tensors, whole: Tensors, rows: int) -> bool:
        for kept, changed in ((slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))):
            mixed = [
                t.clone() if t is not None and value in self.places else t for value, t in zip(self._values, given)
            ]
            for ours, theirs in zip(self._by_row(mixed, rows), self._by_row(others, rows)):
                ours[changed] = theirs[changed]
            found, expected = (self._kept(each, rows, kept) for each in (self._run(mixed, rows), whole))
            if not agree(found, expected):
                return False
        return True

    def _kept(self, tensors: Tensors, rows: int, kept: slice) -> Tensors:
        """What must not depend on the other rows: these rows' entries, and the results that have no rows."""
        results = zip(self.operator.outputs, tensors[len(self.operator.inputs) :])
        return [*(t[kept] for t in self._by_row(tensors, rows)), *(t for v, t in results if v not in self.places)]

    def _adds_up(self, given: Tensors, whole: Tensors, rows: int) -> bool:
        first, rest = (self._run(self._some_rows(given, rows, *part), part[1]) for part in ((0, 1), (1, rows - 1)))
        parts = zip(self._values, self._joined(first, 1, rest, rows - 1), rest)
        summed = set(self.operator.inputs) - self.places.keys()
        pairs = [
            (v, t + u if t is not None and u is not None and v in summed else t, w)
            for (v, t, u), w in zip(parts, whole)
        ]
        # A sum that is zero in theory, such as the gradient of a key's bias, is all rounding.
        floor = 1e-2 * max((_largest(w) for v, _, w in pairs if v in summed and w is not None), default=0)
        return all(agree([t], [w], floor if v in summed else 0, self._coarsest_step) for v, t, w in pairs)

    def _unfolded(self, value: Value, tensor: torch.Tensor, rows: int) -> torch.Tensor:
        """A view with the rows first."""
        return self.places[value].entries_first(tensor, self.sizes, rows)

    def _folded(self, value: Value, by_row: torch.Tensor) -> torch.Tensor:
        return self.places[value].folded(by_row).contiguous()

    def _by_row(self, tensors: Tensors, rows: int) -> list[torch.Tensor]:
        """Of those that have rows."""
        pairs = zip(self._values, tensors)
        return [self._unfolded(value, t, rows) for value, t in pairs if t is not None and value in self.places]

    def _some_rows(self, tensors: Tensors, rows: int, start: int, count: int) -> Tensors:
        return [
            t
            if t is None or v not in self.places
            else self._folded(v, self._unfolded(v, t, rows).narrow(0, start, count))
            for v, t in zip(self._values, tensors)
        ]

    def _joined(self, first: Tensors, first_rows: int, second: Tensors, second_rows: int) -> Tensors:
        """Of tensors without rows, the first's."""
        return [
            t
            if t is None or u is None or v not in self.places
            else self._folded(v, torch.cat([self._unfolded(v, t, first_rows), self._unfolded(v, u, second_rows)]))
            for v, t, u in zip(self._values, first, second)
        ]

    def _made_up(self, value: Value, rows: int, is_positive: bool) -> torch.Tensor:
        """Integers are 0 or 1, which serve as indices."""
        if value in self.graph.constants and not value.dtype.is_floating_point:
            return self.graph.constants[value].to(self.device)
        shape = self.sizes.with_rows(rows).shape(value)
        if not value.dtype.is_floating_point and not value.dtype.is_complex:
            return torch.randint(2, shape, generator=self._generator, device=_CPU).to(self.device, value.dtype)
        uniform = torch.rand(shape, generator=self._generator, device=_CPU)
        dtype = sum_dtype(value.dtype) if self.is_widened else value.dtype
        return (0.1 + 0.8 * uniform if is_positive else 4 * uniform - 2).to(self.device, dtype)

    def _run(self, given: Tensors, rows: int, seed: int = 0) -> Tensors:
        operator, trained, count = self.operator, self._trained, len(self.operator.inputs)
        tensors = [tensor.detach() for tensor in given if tensor is not None]
        has_backward = not trained.isdisjoint(operator.outputs) and not trained.isdisjoint(operator.inputs)
        inputs = [t.requires_grad_(has_backward and value in trained) for value, t in zip(operator.inputs, tensors)]
        autocast = functools.partial(torch.autocast, self.device.type, operator.autocast, cache_enabled=False)
        with seeded_generator(self.device) as generator, torch.enable_grad():
            generator.manual_seed(seed)
            with autocast(bool(operator.autocast) and not self.is_widened):
                outputs = operator.run(inputs, self.sizes.with_rows(rows), self.device)
            pairs = [(t, gradient.to(t.dtype)) for t, gradient in zip(outputs, tensors[count:]) if t.requires_grad]
            if has_backward and pairs:
                ends, gradients = zip(*pairs)
                torch.autograd.backward(ends, gradients, inputs=[t for t in inputs if t.requires_grad])
        return [*(t.grad for t in inputs), *(t.detach() for t in outputs)]


def agree(found: Tensors, expected: Tensors, floor: float = 0, step: float = 0) -> bool:
    return all(
        t is u or (t is not None and u is not None and _is_close(t, u, floor, step))
        for t, u in zip(found, expected, strict=True)
    )


def _is_close(found: torch.Tensor, expected: torch.Tensor, floor: float, step: float) -> bool:
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(found, expected)
    share = max(_ROUNDING_STEPS * max(torch.finfo(expected.dtype).eps, step), _LEAST_TOLERANCE)
    largest = max(_largest(expected), floor)
    return found.shape == expected.shape and torch.allclose(found, expected, 0, share * largest, equal_nan=True)


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0
