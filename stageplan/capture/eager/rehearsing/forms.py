"""Works out from rehearsals at several sizes how the shapes that a region gives follow from those that it is given."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any

import torch

from stageplan.capture.eager.call import FOR_TRUNK, RESULT, STORED, VARIABLE, WRITTEN, PassedOn, may_be_left_out
from stageplan.capture.eager.callees import Unfit
from stageplan.capture.eager.invocation import STATEMENT
from stageplan.capture.eager.measured import Measured
from stageplan.capture.eager.rehearsing.rehearsal import Rehearsal, Rehearsed
from stageplan.capture.eager.rehearsing.samples import Form, Variant, number_for
from stageplan.capture.state.trees import Leaves, Path, leaves_of, spelt
from stageplan.capture.state.valueless import Valueless

_ROW_COUNTS = 2, 5
_PLAIN = (type(None), str, torch.dtype)
_SETTINGS = (*_PLAIN, bool, int, float, PassedOn)
_FIXED_TYPES = {FOR_TRUNK: _SETTINGS, VARIABLE: (*_SETTINGS, CodeType, torch.nn.Module)}
"""A number that a region returns most likely comes from values. One that it passes to its trunk is a setting."""


@dataclass
class Forms:
    """Of what a region gives, by path."""

    runs: Sequence[Rehearsed]
    """The first has had its backward too."""
    tensors: dict[Path, Form] = field(default_factory=dict)
    """Their shapes may be symbolic."""
    selections: dict[Path, Path] = field(default_factory=dict)
    """Those of them that are given only at the true entries of a mask, with that mask."""
    fixed: Leaves = field(default_factory=dict)
    varying: set[Path] = field(default_factory=set)
    """With which the paths begin of what has no form of its own. The trace cannot use that."""
    unchecked: set[Path] = field(default_factory=set)
    """The same for what the trace takes to be None, whatever it is."""
    fixed_lengths: set[int] = field(default_factory=set)
    """The example's lengths that the forms hold for, and for no others."""

    @cached_property
    def used_weights(self) -> set[str]:
        return {name for run in self.runs for name in run.usage.readers}

    def measured(self, rehearsal: Rehearsal) -> Measured:
        sized = [*(form for _, form in rehearsal.tensors), *self.tensors.values()]

        def with_bytes(run: Rehearsed) -> Measured:
            numbers = rehearsal.samples.numbers(run.variant)
            sizes = (math.prod(number_for(tuple(each.shape), numbers)) * each.dtype.itemsize for each in sized)
            return run.measured._replace(tensor_bytes=sum(sizes))

        return with_bytes(self.runs[0]).beside(with_bytes(self.runs[:2][-1]))

    def add_results_after_trunk(self, run: Rehearsed, may_gain: bool) -> None:
        """From a run that went on past the trunk. If it `may_gain`, a None among its results may later be more."""
        self.runs = [*self.runs, run]
        del self.fixed[RESULT,]
        for path, leaf in leaves_of({RESULT: run.given[RESULT]}).items():
            if isinstance(leaf, (*_PLAIN, Valueless, PassedOn)):
                self.fixed[path] = leaf
            elif len(path) > 1:
                self.varying.add(path[:2])
            else:
                raise Unfit("it does not return what its trunk does.")
        self.unchecked = {
            path[:2] for path, leaf in self.fixed.items() if may_gain and path[0] == RESULT and leaf is None
        }


def rehearsed_forms(rehearsal: Rehearsal) -> Forms:
    """A few rows will do, unless they raise, as where something without rows goes with all of them."""
    sample = rehearsal.samples.sample
    few, more = ([at % sample.rows for at in range(count)] for count in _ROW_COUNTS)
    try:
        runs = [rehearsal.run(Variant(few), with_backward=True), rehearsal.run(Variant(more))]
        if sample.pictures:  # the last has the fewest
            runs.append(rehearsal.run(Variant([sample.rows - 1] * len(few))))
    except Unfit:
        raise
    except Exception:
        whole = rehearsal.run(Variant(range(sample.rows)), with_backward=True)
        runs = [whole._replace(measured=whole.measured._replace(may_mix_rows=True))]
        if not sample.has_unsplit:
            runs.append(rehearsal.run(Variant([*range(sample.rows), *few])))

    forms, fixed_lengths = _common(runs, rehearsal), set[int]()
    for length in dict.fromkeys(size.node.hint for size in _lengths_given(rehearsal)):
        try:
            longer = _common([*forms.runs, rehearsal.run(runs[0].variant._replace(longer=length))], rehearsal)
        except Exception:  # as for a layer of that width
            longer = None
        if longer and longer.tensors.keys() == forms.tensors.keys():
            forms = longer
        else:
            fixed_lengths.add(length)
    if not forms.tensors:
        raise Unfit("it gives no tensor whose shape follows from its arguments'.")
    forms.fixed_lengths = fixed_lengths
    return forms


def _symbolic_sizes(rehearsal: Rehearsal) -> list[torch.SymInt]:
    shapes = [*(form.shape for _, form in rehearsal.tensors), rehearsal.numbers]
    sizes = (size for shape in shapes for size in shape if isinstance(size, torch.SymInt))
    return list({size.node.expr: size for size in sizes if size.node.expr.free_symbols}.values())


def _lengths_given(rehearsal: Rehearsal) -> list[torch.SymInt]:
    symbols = {symbol for size in _symbolic_sizes(rehearsal) for symbol in size.node.expr.free_symbols}
    return [size for size in rehearsal.samples.sizes(has_rows=False) if size.node.expr in symbols]


def _common(runs: Sequence[Rehearsed], rehearsal: Rehearsal) -> Forms:
    forms, by_run = Forms(runs), [leaves_of(run.given) for run in runs]
    for path in dict.fromkeys(itertools.chain(*by_run)):
        found: list[tuple[Variant, Any]] = [(run.variant, leaves.get(path)) for run, leaves in zip(runs, by_run)]
        if path[0] == WRITTEN or may_be_left_out(path, rehearsal.invocation):
            found = [(variant, leaf) for variant, leaf in found if leaf is not None] or found
        first, plain = found[0][1], _FIXED_TYPES.get(path[0], (*_PLAIN, Valueless))
        is_encoders = path[0] == VARIABLE and len(path) > 2 and rehearsal.invocation.pictures  # a part of its output
        are_tensors = all(isinstance(leaf, Form) for _, leaf in found) and not is_encoders
        is_steady = all(isinstance(leaf, (*_PLAIN, PassedOn)) and _is_same(leaf, first) for _, leaf in found)
        if path[0] == VARIABLE and not (
            path[1] == STATEMENT or rehearsal.invocation.pictures or are_tensors or is_steady
        ):
            raise Unfit(f"its variable {path[1]} may depend on values.")
        if are_tensors and path[0] == FOR_TRUNK and (mask := _selecting(path, by_run, forms)):
            forms.selections[path] = mask
            shape = (*forms.tensors[mask].shape, *first.shape[1:])
            forms.tensors[path] = Form(shape, first.dtype, any(leaf.requires_grad for _, leaf in found))
        elif are_tensors and (form := _following(found, rehearsal)):
            forms.tensors[path] = form
        elif path[0] != STORED and isinstance(first, plain) and all(_is_same(leaf, first) for _, leaf in found):
            forms.fixed[path] = first
        elif path[0] in (RESULT, STORED, VARIABLE) and len(path) > 1:
            forms.varying.add(path[:2])
        else:
            raise Unfit(f"the form of its {spelt(path)} depends on values.")
    for known in (forms.tensors, forms.fixed):
        for path in [path for path in known if path[:2] in forms.varying]:
            del known[path]
    return forms


def _selecting(path: Path, by_run: Sequence[Leaves], forms: Forms) -> Path | None:
    """An earlier mask that has always had as many true entries as this tensor has vectors, and not always as many."""
    pairs = {
        mask: [(run[mask], run[path]) for run in by_run if run.get(path) and run.get(mask)] for mask in forms.tensors
    }
    for mask, found in pairs.items():
        counts_agree = all(len(form.shape) == 2 and form.shape[0] == of_mask.trues for of_mask, form in found)
        if counts_agree and len({form.shape[0] for _, form in found}) > 1 and len({f.shape[1] for _, f in found}) == 1:
            return mask
    return None


def _is_same(leaf: object, other: object) -> bool:
    return leaf is other or (type(leaf) is type(other) and not isinstance(leaf, Valueless) and leaf == other)


def _following(found: Sequence[tuple[Variant, Any]], rehearsal: Rehearsal) -> Form | None:
    variants, forms = zip(*found)
    if len({(len(form.shape), form.dtype) for form in forms}) > 1:
        return None
    numbers = list(map(rehearsal.samples.numbers, variants))
    shape = tuple(next(_sizes_for(seen, numbers, rehearsal), None) for seen in zip(*(form.shape for form in forms)))
    return (
        None
        if any(size is None for size in shape)
        else Form(shape, forms[0].dtype, any(f.requires_grad for f in forms))
    )


def _sizes_for(seen: tuple[int, ...], numbers: Sequence[Any], rehearsal: Rehearsal) -> Iterator[Any]:
    """The sizes that have had these values, the likeliest first."""
    rows, lengths = rehearsal.samples.sizes(has_rows=True)[:1], _lengths_given(rehearsal)
    if len(set(seen)) == 1:
        has_one_count = len({number_for(size, each) for size in rows for each in numbers}) == 1
        yield from (size for size in rows if has_one_count and number_for(size, numbers[0]) == seen[0] > 1)
        yield seen[0]
    shifted = [length + shift for shift in (0, -1, 1) for length in lengths]
    sizes = [*_symbolic_sizes(rehearsal), *rows, *shifted, *(a * b for a in rows for b in shifted)]
    values = [(size, tuple(number_for(size, each) for each in numbers)) for size in sizes]
    yield from (size for size, own in values if own == seen)
    for size, own in values:
        if (times := seen[0] // max(own[0], 1)) and tuple(times * number for number in own) == seen:
            yield times * size
