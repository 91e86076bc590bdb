"""Keeps what changes at every step from being captured at every step, where one graph holds for all its values.

That is so in three cases. A number may be used in arithmetic and comparisons alone. Each call then works out the
scalars that enter the graph, and the comparisons' results are part of the state. A list may only be appended to.
Anything else must never be fetched. A trace with stand-ins for these *variables* shows whether that is so.
"""

import collections
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from stageplan.capture.state.listing import Entry
from stageplan.capture.state.reads import Reads
from stageplan.capture.state.refs import Appended
from stageplan.capture.state.spies import spying
from stageplan.errors import CaptureError
from stageplan.ir import Graph, Operator
from stageplan.ir.values import leaves
from stageplan.torch_internals import pytree, untraced

_PYTHON_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OTHER_USES = (
    *("int", "float", "complex", "index", "hash", "repr", "str", "format", "round", "trunc", "floor", "ceil"),
    *("reduce_ex", "array_ufunc"),
)
_TENSOR_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "truediv", "pow", "clamp", "clamp_min", "clamp_max", "clip", "lerp"}
    | {*_COMPARISONS, "where", "masked_fill"}
)
"""In these, a tensor without dimensions does what a number does."""
_LISTS = (list, collections.deque)
_FILLED_WITH = {"tensor": 0, "as_tensor": 0, "full": 1}
"""The functions that make a tensor of a number, and its place among their arguments."""
_MOST_STEPS = 200
"""Of a formula. A longer one would overflow Python's stack."""
_NOT_COMPARED = ("to", "full", "scalar_tensor", "detach", "expand", "clone")


@dataclass(frozen=True)
class At:
    """Whatever is filed under this path."""

    path: str


@dataclass(frozen=True)
class Formula:
    function: Callable[..., Any]
    operands: tuple[Any, ...]


Source = At | Formula


def evaluate(source: Any, reads: Reads) -> Any:
    if isinstance(source, Formula):
        return source.function(*(evaluate(operand, reads) for operand in source.operands))
    return reads.entries[source.path].item if isinstance(source, At) else source


def holds(condition: Source, reads: Reads) -> bool | None:
    """None where it cannot be worked out. A graph that has it then does not get so far."""
    try:
        return bool(evaluate(condition, reads))
    except (ArithmeticError, LookupError, TypeError):
        return None


def paths_in(source: Any) -> list[str]:
    if isinstance(source, Formula):
        return [path for operand in source.operands for path in paths_in(operand)]
    return [source.path] if isinstance(source, At) else []


def is_number(item: object) -> bool:
    """Not a subclass, such as an enum's member, which may do anything."""
    return type(item) in (int, float) or issubclass(type(item), np.integer | np.floating)


class NoVariables(CaptureError):
    """The graph depends on the values under these paths."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = frozenset(paths)
        super().__init__(f"The model depends on {', '.join(sorted(self.paths))}.")


class Number:
    """Stands for a number. It records arithmetic and comparisons, tells its type to `isinstance`, and no more."""

    __slots__ = ("source", "stand_ins", "steps", "value")

    def __init__(self, source: Source, value: Any, stand_ins: "StandIns", steps: int = 0) -> None:
        self.source, self.value, self.stand_ins, self.steps = source, value, stand_ins, steps

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(self.value, name):
            self.refuse()
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Inside torch's own Python functions, whose calls the trace's watcher does not see."""
        own = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if type(leaf) is Number)
        func, args, kwargs = own.stand_ins.other_form(func, args, kwargs or {}, may_pass=False)
        return func(*args, **kwargs)

    def as_scalar(self) -> torch.Tensor:
        """As wide as Python's own numbers. A Function reads it back in each call, which waits for the device."""
        return self.stand_ins.scalar(self, torch.int64 if isinstance(self.value, int | np.integer) else torch.float64)

    def compare(self, function: Callable[..., Any], other: Any) -> Any:
        if (result := self.apply(function, self, other)) is NotImplemented:
            return result
        self.stand_ins.conditions[result.source] = None
        return bool(result.value)

    def __bool__(self) -> bool:
        return bool(self.compare(operator.ne, 0))

    def refuse(self, *_: object) -> NoReturn:
        self.stand_ins.refuse(paths_in(self.source))

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(type(each) is Number or is_number(each) for each in operands):
            return NotImplemented if any(map(torch.is_tensor, operands)) else self.refuse()
        values = [each.value if type(each) is Number else each for each in operands]
        if function is operator.pow and type(operands[1]) is Number and all(type(each) is int for each in values):
            self.refuse()  # the exponent's sign decides the result's type
        sources = tuple(each.source if type(each) is Number else each for each in operands)
        if (steps := 1 + sum(each.steps for each in operands if type(each) is Number)) > _MOST_STEPS:
            self.refuse()
        return Number(Formula(function, sources), function(*values), self.stand_ins, steps)

    def __neg__(self) -> Any:
        return self.apply(operator.neg, self)

    def __abs__(self) -> Any:
        return self.apply(abs, self)


def _define_methods_of_numbers() -> None:
    for name in _OTHER_USES:
        setattr(Number, f"__{name}__", Number.refuse)
    for name, function in ((name, getattr(operator, name)) for name in _COMPARISONS):
        setattr(Number, f"__{name}__", lambda self, other, function=function: self.compare(function, other))
    for name, function in ((name, getattr(operator, name)) for name in _PYTHON_ARITHMETIC):
        setattr(Number, f"__{name}__", lambda self, other, function=function: self.apply(function, self, other))
        setattr(Number, f"__r{name}__", lambda self, other, function=function: self.apply(function, other, self))


_define_methods_of_numbers()


class _Unreadable:
    """It fails at any use but of the `allowed` attributes."""

    def __init__(self, refuse: Callable[[], NoReturn], allowed: Mapping[str, Any]) -> None:
        object.__setattr__(self, "given", (refuse, allowed))

    def __getattribute__(self, name: str) -> Any:
        refuse, allowed = object.__getattribute__(self, "given")
        return allowed[name] if name in allowed else refuse()

    def _refuse(self, *_: object) -> Any:
        object.__getattribute__(self, "given")[0]()

    __bool__ = __eq__ = __hash__ = __repr__ = __len__ = __iter__ = __getitem__ = _refuse


class StandIns:
    """Those of one trace."""

    def __init__(self, paths: Iterable[str], reads: Reads) -> None:
        self._variables = {path: reads.entries[path] for path in paths if path in reads.entries}
        self._used = {path for path, entry in self._variables.items() if not _can_stand_in(entry)}
        self.conditions: dict[Source, None] = {}
        """The comparisons that the trace has made, in order."""
        self.appended: dict[str, Appended] = {}
        self._scalars: dict[tuple[Source, torch.dtype], torch.Tensor] = {}

    def refuse(self, paths: Iterable[str]) -> NoReturn:
        self._used.update(paths)  # the model may catch the error
        raise NoVariables(self._used)

    @contextlib.contextmanager
    def for_numbers_and_lists(self) -> Iterator[None]:
        """Around a traced forward pass. It also raises for what `for_others` has found."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._check)
            self._check()
            for path, entry in self._variables.items():
                if entry.ref and _may_be_fetched(entry.item):
                    stack.callback(entry.ref.put, entry.item)
                    entry.ref.put(self._stand_in(path, entry.item))
            yield

    def _stand_in(self, path: str, item: Any) -> Number | _Unreadable:
        if is_number(item):
            return Number(At(path), item, self)

        def extend(items: Iterable[Any]) -> None:
            self.appended.setdefault(path, Appended()).extend(items)

        allowed = {"__class__": type(item), "extend": extend, "append": lambda item: extend([item])}
        return _Unreadable(lambda: self.refuse([path]), allowed)

    @contextlib.contextmanager
    def for_others(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, entry in self._variables.items():
                if entry.ref and entry.ref.table is not None and not _may_be_fetched(entry.item):
                    unreadable = _Unreadable(lambda path=path: self.refuse([path]), {})  # type: ignore[misc]
                    note = functools.partial(self._note_use, path)
                    stack.enter_context(spying(entry.ref.table, entry.ref.key, note, unreadable))
            yield

    def _note_use(self, path: str) -> None:
        self._used.add(path)

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Around stageplan's own looks at the variables."""
        used = set(self._used)
        yield
        self._used = used

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """For an eager region, which reads the variables themselves in each call."""
        with self.unnoticed(), contextlib.ExitStack() as stack:
            for entry in self._variables.values():
                if entry.ref and type(current := entry.ref.get()) in (Number, _Unreadable):
                    stack.callback(entry.ref.put, current)
                    entry.ref.put(current.value if type(current) is Number else entry.item)
            yield

    def _check(self) -> None:
        if self._used:
            raise NoVariables(self._used)

    def other_form(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], may_pass: bool = True
    ) -> tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]:
        """A call of torch's, with tensors in the place of any `Number`. One in Python `may_pass` that on as it is."""
        name = getattr(func, "__name__", "")
        given = [*args, *kwargs.values()] if self._variables else []
        numbers = [each for each in given if type(each) is Number]
        for each in given:
            for inner in each if type(each) in (list, tuple) else ():
                if type(inner) is Number:
                    inner.refuse()
        if not numbers:
            return func, args, kwargs
        if name in _FILLED_WITH and len(args) == _FILLED_WITH[name] + 1 and args[-1] is numbers[0]:
            usual = _usual_dtype(name, numbers[0].value)
            scalar = self.scalar(numbers[0], kwargs.get("dtype") or usual)
            return _filled, (scalar, args[0] if name == "full" else (), kwargs.get("device")), {}
        operands = given[1:] if name == "where" else given  # its condition has no say in the result's dtype
        tensors = [each for each in operands if type(each) is not Number and torch.is_tensor(each)]
        as_factor = any(type(kwargs.get(key)) is Number for key in ("alpha", "p"))
        if _stem(name) not in _TENSOR_ARITHMETIC or not tensors or as_factor:
            if may_pass and inspect.isfunction(func):
                return func, args, kwargs
            self.refuse(path for number in numbers for path in paths_in(number.source))

        def operand(each: Any) -> Any:
            return self.scalar(each, _dtype_beside(tensors[0], each.value)) if type(each) is Number else each

        return func, tuple(map(operand, args)), {key: operand(each) for key, each in kwargs.items()}

    def scalar(self, number: Number, dtype: torch.dtype) -> torch.Tensor:
        if (key := (number.source, dtype)) not in self._scalars:
            with untraced():
                self._scalars[key] = torch.tensor(number.value, dtype=dtype, device="cpu")
        return self._scalars[key]

    @property
    def sources(self) -> dict[torch.Tensor, Source]:
        """Of the tensors that have entered the graph in the place of numbers."""
        return {scalar: source for (source, _), scalar in self._scalars.items()}


def _may_be_fetched(item: object) -> bool:
    return is_number(item) or type(item) in _LISTS


def _can_stand_in(entry: Entry) -> bool:
    ref = entry.ref
    return ref is not None and (_may_be_fetched(entry.item) or (ref.table is not None and type(ref.key) is str))


def _stem(name: str) -> str:
    """`mul` for `mul_`, `__imul__` and `__rmul__`."""
    stem = name.strip("_")
    return stem[1:] if name.startswith(("__i", "__r")) or name == "rsub" else stem


def _filled(scalar: torch.Tensor, shape: Sequence[int], device: Any) -> torch.Tensor:
    return scalar.to(device or scalar.device).expand(shape).clone(memory_format=torch.contiguous_format)


def _usual_dtype(name: str, number: Any) -> torch.dtype:
    with untraced():
        return (torch.full((), number) if name == "full" else torch.tensor(number)).dtype


def _dtype_beside(tensor: torch.Tensor, number: Any) -> torch.dtype:
    """In which a scalar gives the dtype that the number would. Beside 16 bits, torch holds a number in float32."""
    with untraced():
        result = torch.result_type(torch.empty(1, dtype=tensor.dtype, device="meta"), number)
    if not tensor.ndim or result != tensor.dtype:
        return result
    return torch.promote_types(result, torch.float32 if result.is_floating_point else torch.int64)


def compute_alike(plain: Graph, general: Graph) -> bool:
    """Whether the graph traced with stand-ins has the plain one's form. Under `type()` none can pass for a number."""
    return _floats(general) <= _floats(plain) and _outline(plain) == _outline(general)


def _compared(graph: Graph) -> list[Operator]:
    """Without the arithmetic between scalars, which may be folded where they are numbers."""
    return [operator for operator in graph.operators if operator.output.ndim or operator.output in graph.staged]


def _outline(graph: Graph) -> list[object]:
    return [
        (operator.name.replace("rsub", "sub"), [(value.shape, value.dtype) for value in operator.outputs])
        for operator in _compared(graph)
        if operator.name not in _NOT_COMPARED
    ]


def _floats(graph: Graph) -> collections.Counter[float]:
    arguments = (leaf for operator in _compared(graph) for leaf in leaves([*operator.args.values()]))
    return collections.Counter(leaf for leaf in arguments if isinstance(leaf, float))
