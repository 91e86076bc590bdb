"""A batch as the user gives it: named tensors, their batch dimensions, and the structure around them."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import nn

from stageplan.errors import CaptureError, InputError
from stageplan.integrations.kernels import document_numbers_for
from stageplan.integrations.pictures import shared_positions, spans_of_pictures
from stageplan.integrations.tracing import withheld_keys
from stageplan.limits import MOST_COMPARED_BYTES

BatchDims = Mapping[str, int | None]


@dataclass(frozen=True)
class _Withheld:
    """Stands for an input that says again what `position_ids` do, and fails if the model uses it."""

    name: str

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CaptureError(
            f"The model uses {self.name}, which cannot be split with the batch's rows. Have it tell documents apart by "
            "position_ids."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # as when it is pickled
            raise AttributeError(name)
        self._refuse()

    __bool__ = __index__ = __len__ = __getitem__ = _refuse


_NUMBERS = (int, float)
_CONSTANTS = (type(None), bool, *_NUMBERS, str, torch.dtype, torch.device, _Withheld)


@dataclass(frozen=True)
class _TensorNamed:
    """Where a tensor stood."""

    name: str


@dataclass(frozen=True)
class Batch:
    tensors: dict[str, torch.Tensor]
    """By dotted path: `input_ids`, `0`, `target`, `target.boxes`."""
    dims: dict[str, int | None]
    rows: int
    inputs: Any
    target: Any
    pictures: tuple[str, ...] = ()
    """The inputs that list pictures or sounds for all rows. Each has another, with the span of each row's entries."""
    sample: "Batch | None" = None
    """Where the tensors have no values: a few of the rows, to rehearse eager regions on."""

    @classmethod
    def of(
        cls,
        inputs: object,
        target: object = None,
        batch_dims: BatchDims | None = None,
        needs_rows: bool = True,
        model: nn.Module | None = None,
    ) -> "Batch":
        """Given the `model`, it finds the inputs that list pictures, and those that all rows share."""
        batch_dims, spans = dict(batch_dims or {}), {}
        if isinstance(inputs, Mapping) and model is not None:
            spans = spans_of_pictures(model, {key: x for key, x in inputs.items() if batch_dims.get(key) is None})
            batch_dims = dict.fromkeys(shared_positions(model, inputs)) | batch_dims | dict.fromkeys(spans)
            inputs = {**inputs, **({} if "cu_seq_lens_q" in batch_dims else document_numbers_for(model, inputs))}
        if isinstance(inputs, Mapping):
            withheld = withheld_keys(inputs, batch_dims)
            inputs = {key: _Withheld(key) if key in withheld and x is not None else x for key, x in inputs.items()}
        tensors, skeleton, target = take_tensors(_sorted(inputs), target)
        inputs = {key: skeleton[key] for key in inputs} if isinstance(inputs, Mapping) else skeleton
        pictures = {name: each for name, each in sorted(spans.items()) if each is not None}
        tensors |= {spans_name(name): each for name, each in pictures.items()}
        dims = {name: _batch_dim(name, tensor, batch_dims) for name, tensor in tensors.items()}
        if needs_rows and all(dim is None for dim in dims.values()):
            raise InputError("The batch has no tensor with a batch dimension.")
        return cls(tensors, dims, _count_rows(tensors, dims), inputs, target, tuple(pictures))

    @property
    def structure(self) -> str:
        """Equal for batches that differ only in their tensors' sizes and contents, and in the order of keywords."""
        kinds = [(tensor.ndim, tensor.dtype, self.dims[name]) for name, tensor in self.tensors.items()]
        return repr((_sorted(self.inputs), self.target, kinds))

    @property
    def numbers(self) -> dict[str, Any]:
        """The inputs that are Python numbers, by name."""
        return {name: leaf for name, leaf in self._leaves().items() if type(leaf) in _NUMBERS}

    @property
    def form(self) -> str:
        """The `structure`, whatever the `numbers` are."""
        inputs, target = self._mapped(lambda _, leaf: type(leaf) if type(leaf) in _NUMBERS else leaf)
        return replace(self, inputs=inputs, target=target).structure

    def _mapped(self, function: Callable[[str, Any], Any]) -> tuple[Any, Any]:
        return _map(self.inputs, "", function), _map(self.target, "target", function)

    def _leaves(self) -> dict[str, Any]:
        leaves: dict[str, Any] = {}
        self._mapped(leaves.__setitem__)
        return leaves

    @property
    def keyword_order(self) -> int:
        """A model can see it. The same in every process."""
        return zlib.crc32(repr(list(self.inputs) if isinstance(self.inputs, Mapping) else ()).encode())

    def describe(self, shapes: Mapping[str, tuple[object, ...]]) -> dict[str, str]:
        """Each input in a few words, for a message."""
        said = {name: repr(leaf) for name, leaf in self._leaves().items()}
        dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in self.tensors.items()}
        return said | {name: f"{dtype} of shape {shapes[name]}" for name, dtype in dtypes.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Pictures count as single entries, since no graph depends on their sizes."""
        shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        return shapes | {name: (1,) * len(shapes[name]) for name in self.pictures}

    def shapes_with_rows(self, rows: int) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(rows if dim == self.dims[name] else size for dim, size in enumerate(shape))
            for name, shape in self.shapes.items()
        }

    def check_names(self, names: Iterable[str]) -> None:
        """A misspelt name in `batch_dims` would leave its input split on dimension 0."""
        known = {path for name in self._leaves() for path in _paths_to(name)}
        for name in names:
            if name not in known:
                raise InputError(f"batch_dims names {name!r}, but the inputs are {', '.join(map(repr, self.tensors))}.")

    def first_row(self) -> "Batch":
        """A copy of the first row, on the CPU."""
        rows = self.tensors | {n: self.tensors[n].narrow(dim, 0, 1) for n, dim in self.dims.items() if dim is not None}
        return replace(self, tensors={name: row.detach().to("cpu", copy=True) for name, row in rows.items()}, rows=1)

    def with_values(self) -> "Batch":
        """A copy on the CPU, with ones in place of meta tensors."""
        copies = {name: t.detach().to("cpu", copy=True) for name, t in self.tensors.items() if not t.is_meta}
        return replace(self, tensors=self.of_ones().tensors | copies)

    def of_ones(self) -> "Batch":
        """Ones are a valid id, label and mask."""
        return replace(self, tensors={name: torch.ones_like(t, device="cpu") for name, t in self.tensors.items()})

    def on_meta(self) -> "Batch":
        """All that a capture needs of it."""
        empty = {name: t.detach().to("meta").requires_grad_(t.requires_grad) for name, t in self.tensors.items()}
        return replace(self, tensors=empty, sample=self.sample or self.sampled())

    @property
    def has_unsplit(self) -> bool:
        """Whether an input has entries that may belong to any row."""
        return any(self.dims[name] is None and t.ndim and name not in self.pictures for name, t in self.tensors.items())

    @property
    def picture_bytes(self) -> int:
        """Of a sample's first row, which has most."""
        return sum(entries_at(self.tensors[n], self.tensors[spans_name(n)][:1]).nbytes for n in self.pictures)

    def sampled(self) -> "Batch":
        """On the CPU: the two rows with most pictures and that with fewest, or else all, if no part will do."""
        spans = [self.tensors[spans_name(name)].cpu() for name in self.pictures]
        entries = sum((each[:, 1] - each[:, 0] for each in spans), torch.zeros(self.rows, device="cpu"))
        order = entries.argsort(descending=True, stable=True).tolist() if spans else list(range(self.rows))
        taken = self if self.has_unsplit else self.at_rows(list(dict.fromkeys([*order[:2], *order[-1:]])))
        return replace(taken, tensors={name: _small_copy(tensor.detach()) for name, tensor in taken.tensors.items()})

    def at_rows(self, rows: Sequence[int]) -> "Batch":
        """With these rows, and their pictures."""
        tensors = dict(self.tensors)
        for name, dim in self.dims.items():
            if dim is not None:
                tensors[name] = tensors[name].index_select(dim, tensors[name].new_tensor(rows, dtype=torch.long))
        return replace(self, tensors=tensors | own_pictures(tensors, self.pictures), rows=len(rows))

    def resized(self, shapes: Mapping[str, Sequence[int]], rows: Sequence[int]) -> dict[str, torch.Tensor]:
        """A sample's tensors in these shapes, with these rows over and over. Zeros fill up other dimensions."""
        tensors = {name: self.tensors[name] for name in shapes}
        for name, tensor in tensors.items():
            if (dim := self.dims[name]) is not None:
                chosen = [rows[at % len(rows)] for at in range(shapes[name][dim])]
                tensor = tensor.index_select(dim, torch.tensor(chosen, device=tensor.device))
            if name not in self.pictures and tensor.shape != tuple(shapes[name]):
                tensor = nn.functional.pad(
                    tensor, [n for new, old in zip(shapes[name][::-1], tensor.shape[::-1]) for n in (0, new - old)]
                )
            tensors[name] = tensor
        return tensors

    def with_pictures(self, empty: Mapping[str, torch.Tensor], keywords: Sequence[str]) -> "Batch":
        """With the inputs that it lacks, since its rows have no such pictures. `empty` has each, without entries.

        Its `keywords` come in this order, so that it needs no graph of its own.
        """
        inputs, target = self.arguments
        inputs |= {name: tensor for name, tensor in empty.items() if name not in self.pictures}
        tensors, skeleton, target = take_tensors(_sorted(inputs), target)
        none = torch.zeros(self.rows, 2, dtype=torch.long, device="cpu")
        spans = {name: self.tensors.get(name, none) for name in map(spans_name, sorted(empty))}
        dims = {name: self.dims.get(name) for name in tensors} | dict.fromkeys(spans, 0)
        ordered = {key: skeleton[key] for key in (*keywords, *inputs) if key in inputs}
        return Batch(tensors | spans, dims, self.rows, ordered, target, tuple(sorted(empty)))

    def of_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> "Batch":
        """One row of meta tensors."""
        empty = {name: tensor.new_empty(shapes[name], device="meta") for name, tensor in self.tensors.items()}
        empty = {name: each.requires_grad_(self.tensors[name].requires_grad) for name, each in empty.items()}
        return replace(self, tensors=empty, rows=1)

    @property
    def arguments(self) -> tuple[Any, Any]:
        return self.rebuild(self.tensors)

    def rebuild(self, tensors: Mapping[str, torch.Tensor], numbers: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
        """The inputs and the target, with `tensors` and any `numbers` in place of the batch's own."""

        def put(name: str, leaf: Any) -> Any:
            if isinstance(leaf, _TensorNamed):
                return tensors[leaf.name]
            return (numbers or {}).get(name, leaf) if type(leaf) in _NUMBERS else leaf

        return self._mapped(put)


def as_inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Beside keywords, a positional argument goes by its number."""
    return {**dict(enumerate(args)), **kwargs} if kwargs else tuple(args)


def as_arguments(inputs: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    if not isinstance(inputs, Mapping):
        return inputs, {}
    keywords = {key: item for key, item in inputs.items() if not isinstance(key, int)}
    return [inputs[at] for at in range(len(inputs) - len(keywords))], keywords


def spans_name(pictures: str) -> str:
    return f"<spans of {pictures}>"


def entries_at(pictures: torch.Tensor, spans: torch.Tensor) -> torch.Tensor:
    """Those of the rows with these spans. If the spans are on the device, this waits for it."""
    return torch.cat([pictures[start:stop] for start, stop in spans.tolist()])


def own_pictures(tensors: Mapping[str, torch.Tensor], pictures: Iterable[str]) -> dict[str, torch.Tensor]:
    """For some of a batch's rows: only their pictures, and their spans among those."""
    own = {}
    for name in pictures:
        spans = tensors[spans_name(name)].cpu()
        counts = spans[:, 1] - spans[:, 0]
        own[name] = entries_at(tensors[name], spans)
        own[spans_name(name)] = torch.stack([counts.cumsum(0) - counts, counts.cumsum(0)], 1)
    return own


def _small_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Of large floats it keeps one number for each picture, which still tells padding from the rest."""
    if tensor.is_meta:
        return tensor
    if not tensor.is_floating_point() or tensor.nbytes <= MOST_COMPARED_BYTES:
        return tensor.to("cpu", copy=True)
    inner = list(range(max(tensor.ndim - 3, min(tensor.ndim - 1, 1)), tensor.ndim))
    return tensor.amax(inner, keepdim=True).nan_to_num(1, 1, 1).cpu().expand(tensor.shape)


def _sorted(inputs: object) -> object:
    return {key: inputs[key] for key in sorted(inputs, key=str)} if isinstance(inputs, Mapping) else inputs


def take_tensors(inputs: object, target: object = None) -> tuple[dict[str, torch.Tensor], Any, Any]:
    """The tensors by name, in the order given, and the inputs and the target with those names in their place."""
    tensors: dict[str, torch.Tensor] = {}

    def take(name: str, leaf: Any) -> Any:
        if isinstance(leaf, _CONSTANTS):
            return leaf
        if not isinstance(leaf, torch.Tensor):
            raise InputError(
                f"Input {name!r} is a {type(leaf).__name__}. Pass tensors, numbers, strings or None, "
                "in mappings, tuples or lists."
            )
        if name in tensors:
            raise InputError(f"Two inputs are both named {name!r}. Rename one, or pass it by position.")
        tensors[name] = leaf
        return _TensorNamed(name)

    if not isinstance(inputs, Mapping):
        inputs = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
    return tensors, _map(inputs, "", take), _map(target, "target", take)


def without_rows(inputs: Any, batch_dims: BatchDims) -> Any:
    """Pictures go too, since they lie along dimension 0."""

    def emptied(name: str, leaf: Any) -> Any:
        dim = _batch_dim(name, leaf, batch_dims) if isinstance(leaf, torch.Tensor) else None
        return leaf if dim is None else leaf.narrow(dim, 0, 0)

    return _map(inputs, "", emptied)


def _map(tree: Any, path: str, function: Callable[[str, Any], Any]) -> Any:
    def child(key: Any, item: Any) -> Any:
        return _map(item, f"{path}.{key}" if path else str(key), function)

    if isinstance(tree, Mapping):
        return {key: child(key, item) for key, item in tree.items()}
    if isinstance(tree, tuple) and (fields := getattr(tree, "_fields", None)):
        return type(tree)(*map(child, fields, tree))
    if isinstance(tree, list | tuple):
        return type(tree)(child(index, item) for index, item in enumerate(tree))
    return function(path, tree)


def _paths_to(name: str) -> list[str]:
    """The input's own path, and then those of the containers around it."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _batch_dim(name: str, tensor: torch.Tensor, batch_dims: BatchDims) -> int | None:
    dim = next((batch_dims[path] for path in _paths_to(name) if path in batch_dims), 0)
    if dim is None or (tensor.ndim == 0 and name not in batch_dims):
        return None
    if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
        raise InputError(
            f"Input {name!r} of shape {tuple(tensor.shape)} has no dimension {dim!r} to split into rows. "
            f"If it is not split, pass batch_dims={{{name!r}: None}}."
        )
    return dim % tensor.ndim


def _count_rows(tensors: Mapping[str, torch.Tensor], dims: Mapping[str, int | None]) -> int:
    counts = {name: tensors[name].shape[dim] for name, dim in dims.items() if dim is not None}
    rows = next(iter(counts.values()), 1)
    if set(counts.values()) - {rows}:
        listed = ", ".join(f"{name!r} has {count} rows" for name, count in counts.items())
        raise InputError(
            f"The inputs differ in their batch size: {listed}. If one is split on another dimension than 0, or not at "
            "all, say so: batch_dims={name: dimension or None}."
        )
    return rows
